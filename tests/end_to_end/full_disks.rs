//! The journal and tasks' output, on small file systems that really fill up.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::cluster::{assert_fails, current_nats_server, idle, is_alive, nats_server, not_run, text, until_exists};
use crate::site::Site;

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(path: PathBuf) -> Option<Self> {
        fs::create_dir_all(&path).unwrap();
        let mounted = Command::new("mount").args(["-t", "tmpfs", "-o", "size=32m", "tmpfs"]).arg(&path).output();
        if !mounted.is_ok_and(|output| output.status.success()) {
            not_run("needs to mount a tmpfs");
            return None;
        }
        Some(Self(path))
    }

    fn fill(&self) {
        let mut filler = File::create(self.0.join("filler")).unwrap();
        while filler.write_all(&[0; 4096]).is_ok() {}
    }

    fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
fn a_full_disk_under_nats_refuses_new_work_stops_nothing_and_recovers() {
    fill_the_disk_of(nats_server());
}

#[test]
fn so_does_one_under_a_current_nats_once_that_is_restarted() {
    fill_the_disk_of(current_nats_server());
}

fn fill_the_disk_of(nats_server: PathBuf) {
    let mut site = Site::new(1, "");
    site.kill("nats1");
    site.nats_server = nats_server;
    let Some(disk) = SmallDisk::mount(site.path("nats1")) else { return };
    ["nats1", "c1"].into_iter().for_each(|service| site.start(service));
    site.join("n1");
    site.set_scheduling("node_lost_after = '20s'");
    let leased = site.script("submit --requeue", &idle("pid"));
    // This job is a timer: it ends once the disk has been full for longer than the lease.
    let timer = site.script("submit", &format!("{}; sleep 21; echo >> rang; exit 4", until_exists("full")));
    let task = site.pids("pid", 1)[0];

    disk.fill();
    let refused = site.command("submit -- true").env("LARGE", "x".repeat(10_000)).output().unwrap();
    assert_fails(refused, 1, &["no room to store the journal", "Running jobs go on"]);
    site.touch("full");
    site.lines("rang", 1);
    assert!(is_alive(task));
    assert_eq!(site.json("jobs --all").as_array().unwrap().len(), 2);

    disk.free();
    // After a write to a stream has failed, nats-server releases after 2.10 refuse further writes until restarted.
    if !site.read("nats1.log").contains("Version:  2.10.") {
        site.kill("nats1");
        site.start("nats1");
    }
    site.expect(&timer, json!({"state": "failed", "exit_code": 4}));
    assert_eq!(site.neap("submit -- true"), "3");
    ["nats1", "c1"].into_iter().for_each(|service| site.kill(service));
    ["nats1", "c1"].into_iter().for_each(|service| site.start(service));
    site.expect("3", json!({"state": "succeeded"}));
    site.expect(&leased, json!({"state": "running", "attempt": 1}));
    site.neap(&format!("cancel {leased}"));
}

#[test]
fn a_full_disk_under_an_agent_takes_its_node_out_and_loses_no_exit_code() {
    let mut site = Site::running(0, "");
    let Some(disk) = SmallDisk::mount(site.path("n1")) else { return };
    site.join("n1");
    let running = site.script("submit", &format!("echo >> started; {}; echo last words; exit 5", until_exists("go")));
    site.lines("started", 1);
    disk.fill();
    site.expect_node("n1", "unfit", "is full");
    let waiting = site.neap("submit -- true");
    site.touch("go");
    site.expect(&running, json!({"state": "failed", "exit_code": 5}));
    assert_eq!(site.json(&format!("show {waiting}"))["state"], "queued");
    disk.free();
    site.expect(&waiting, json!({"state": "succeeded"}));
}

fn site_with_a_small_disk(settings: &str) -> Option<(Site, SmallDisk)> {
    let mut site = Site::running(0, "");
    let disk = SmallDisk::mount(site.path("n1"))?;
    site.configure("n1", settings);
    site.join("n1");
    Some((site, disk))
}

/// Runs a job that prints 5,002 lines, nearly all of 100 bytes and while the disk is full. Returns the ended job.
fn print_to_a_full_disk(site: &Site, disk: &SmallDisk) -> serde_json::Value {
    let script = format!("echo first; echo >> started; {}; seq -f %099g 5000; echo last", until_exists("go"));
    let job = site.script("submit", &script);
    site.lines("started", 1);
    disk.fill();
    site.touch("go");
    site.expect(&job, json!({"state": "succeeded"}))
}

#[test]
fn output_has_room_on_a_disk_that_something_else_has_filled() {
    let Some((site, disk)) = site_with_a_small_disk("") else { return };
    assert!(print_to_a_full_disk(&site, &disk)["message"].is_null());
    site.expect_node("n1", "unfit", "is full");
    assert_eq!(site.neap("logs 1").lines().count(), 5002);
    disk.free();
    site.neap("run -- true");
}

#[test]
fn output_that_is_lost_all_the_same_shows_in_the_result() {
    let Some((site, disk)) = site_with_a_small_disk("output_reserve = '0B'") else { return };
    let message = print_to_a_full_disk(&site, &disk)["message"].to_string();
    assert!(message.contains("of its output was not kept, since the node's disk was full"), "{message}");
    assert_fails(site.attempt("logs 1"), 0, &["was not kept"]);

    disk.free();
    let fill = "head -c 40M /dev/zero > n1/filler 2> /dev/null; seq 100000";
    assert_fails(site.with_script("run", fill).output().unwrap(), 1, &["succeeded, but not all of its output"]);
}

#[test]
fn output_fills_no_disk_for_good() {
    let Some((site, _disk)) = site_with_a_small_disk("") else { return };
    for _ in 0..4 {
        let job = site.script("submit", "echo first; head -c 40M /dev/zero; echo; echo last");
        assert_fails(site.attempt(&format!("wait {job}")), 0, &["the node's disk was full"]);
    }
    let printed = site.neap("logs 4");
    assert!(printed.starts_with("first\n") && printed.ends_with("\nlast"));
    // An attached reader gets all the output, even when it is more than the disk holds.
    let run = site.attempt("run -- head -c 40M /dev/zero");
    assert!(run.status.success() && run.stdout.len() == 40 << 20, "{}", text(&run.stderr));
    site.expect_node("n1", "ready", "");
}
