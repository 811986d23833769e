//! Disks that really are full.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::cluster::{assert_fails, current_nats_server, idle, is_alive, nats_server, not_run, until_exists};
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
    // It ends when the disk has been full for longer than the lease.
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
    // Later releases take no write to a stream that has failed one.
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
    let running = site.script("submit", &format!("echo >> started; {}; echo lost words; exit 5", until_exists("go")));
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
