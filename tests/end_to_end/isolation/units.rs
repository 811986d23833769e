//! Tasks whose shims are transient units. These need a host that runs systemd; `run-booted`, beside this file, makes one.

mod limits;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::json;

use super::{id, join_with_driver, shared_site};
use crate::cluster::{NEAP, assert_fails, eventually, idle, is_alive, not_run, signal, succeed, until_exists};
use crate::programs::copy_program;
use crate::site::Site;

/// Perl that listens on any port, and prints its number.
const LISTEN: &str = "$s = IO::Socket::INET->new(Listen => 9); $| = 1; print $s->sockport, qq(\\n); sleep";

fn confining_site() -> Option<Site> {
    if !Path::new("/run/systemd/system").exists() {
        not_run("needs systemd; try `make test-systemd`");
        return None;
    }
    shared_site("")
}

fn enforces(site: &Site, what: &str) -> bool {
    let is_enforced = !site.json("nodes")[0]["unenforced"].as_array().unwrap().contains(&json!(what));
    if !is_enforced {
        assert!(site.read("n1.log").contains("systemd lacks the cgroup controllers"));
        not_run(&format!("needs a kernel that lets systemd enforce {what}"));
    }
    is_enforced
}

/// `kind` is a pattern for what follows `neap-job-` in the units' names.
fn systemctl(site: &Site, verb: &str, kind: &str) -> String {
    let mut command = Command::new("systemctl");
    command.args([
        verb,
        "--all",
        "--plain",
        "--no-legend",
        &format!("neap-job-{kind}-{}.service", &site.read("n1/folder")[..8]),
    ]);
    succeed(command)
}

#[track_caller]
fn await_unit(site: &Site, kind: &str) {
    eventually(|| systemctl(site, "list-units", kind).contains(" running ").then_some(()).ok_or(format!("no {kind}")));
}

/// Waits until no task has a unit or a cgroup, and no shim outlives the agent.
#[track_caller]
fn expect_no_unit(site: &mut Site) {
    let mut find = Command::new("find");
    find.args(["/sys/fs/cgroup", "-name", &format!("neap-job-*-task-*-{}*", &site.read("n1/folder")[..8])]);
    let none = |found: String| if found.is_empty() { Ok(()) } else { Err(found) };
    eventually(|| none(String::from_utf8_lossy(&find.output().unwrap().stdout).into()));
    site.kill("n1");
    eventually(|| none(systemctl(site, "list-units", "*")));
}

#[test]
fn a_task_can_open_only_its_own_gpus_and_counts_them_from_zero() {
    let Some(mut site) = confining_site() else { return };
    // No real GPU has these minor numbers. The folder is in /dev, since /tmp may be mounted `nodev`.
    let devices = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir_in("/dev").unwrap();
    for minor in [200, 201, 202] {
        let path = devices.path().join(minor.to_string());
        mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(195, minor)).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o666)).unwrap();
    }
    join_with_driver(&mut site, "GPU-a minor=202\nGPU-b minor=200\nGPU-c minor=201");
    if !enforces(&site, "GPUs") {
        return;
    }
    let refused = format!("cd {}; LC_ALL=C cat * 2>&1 | grep 'not permitted' | tr -dc 0-9", devices.path().display());
    let look = format!("echo $CUDA_VISIBLE_DEVICES $NEAP_GPU_UUIDS $({refused})");
    site.neap("drain n1:0");
    assert_eq!(site.script("run -g 2 -c 1 --user nobody", &look), "0,1 GPU-b,GPU-c 202");
    let job = site.script("submit -g 2 -c 1 --user nobody", &idle("pid"));
    let beside = format!("{look} $(id -un) && cmp /proc/self/cgroup /proc/{}/cgroup", site.pids("pid", 1)[0]);
    assert_eq!(site.script(&format!("exec {job} --pty"), &beside), "0,1 GPU-b,GPU-c 202 nobody");
    site.neap(&format!("exec {job} -- cat /dev/stdin"));
    site.neap(&format!("cancel {job}"));
    site.neap("drain n1:1");
    assert_eq!(site.script("run -g 1 --user nobody", &look), "0 GPU-c 200202");
    assert_eq!(site.script("run --user nobody", &look), "200201202");
    expect_no_unit(&mut site);
}

#[test]
fn a_unit_outlives_the_agent_and_its_binary_and_leaves_nothing() {
    let Some(mut site) = confining_site() else { return };
    let install = |site: &Site| copy_program(NEAP, &site.path("neap"));
    install(&site);
    let mut agent = Command::new(site.path("neap"));
    agent.arg("agent");
    site.start_as("n1", agent);
    site.expect_node("n1", "ready", "");
    install(&site);
    let daemon = "(env -i setsid sh -c 'trap \"\" TERM; echo $$ >> daemon; exec sleep 600' &)";
    let job = site.script("submit --user daemon", &format!("{daemon}; id > id; {}; exit 7", until_exists("go")));
    let daemon = site.pids("daemon", 1)[0];
    // The first agent has hardly had time to name the task.
    site.kill("n1");
    site.join("n1");
    await_unit(&site, "1-task-1");
    site.touch("go");
    site.expect(&job, json!({"state": "failed", "exit_code": 7, "attempt": 1}));
    assert_eq!((site.read("id").trim(), is_alive(daemon)), (id("daemon").as_str(), false));
    assert_fails(site.attempt("run --user no-such-one -- true"), 1, &["has no user no-such-one"]);
    assert_fails(site.attempt("run --user daemon -- /no/such/program"), 127, &["No such file or directory"]);
    expect_no_unit(&mut site);
}

#[test]
fn a_unit_that_is_stopped_gives_its_job_back_and_one_whose_shim_is_killed_fails() {
    let Some(mut site) = confining_site() else { return };
    site.join("n1");
    let script = format!("trap '' HUP; echo $PPID >> shims; exec env -i sh -c '{}'", idle("pids"));
    let job = site.script("submit --user nobody", &script);
    for (attempt, unit) in [(1, "1-task-1"), (2, "shim-*")] {
        let pid = site.pids("pids", attempt)[attempt - 1];
        await_unit(&site, unit);
        systemctl(&site, "stop", unit);
        assert!(!is_alive(pid));
    }
    let pids = site.pids("pids", 3);
    signal(site.pids("shims", 3)[2], Signal::SIGKILL);
    assert_fails(site.attempt(&format!("wait {job}")), 1, &["its shim was killed"]);
    assert!(!pids.into_iter().any(is_alive));
    expect_no_unit(&mut site);
}

#[test]
fn a_shim_serves_one_user_after_another_and_keeps_nothing_of_the_last() {
    let Some(mut site) = confining_site() else { return };
    site.join("n1");
    let mut last_users = std::collections::BTreeMap::new();
    // Until some shim has gone from one user to the other.
    for (turn, [user, other]) in [["nobody", "daemon"], ["daemon", "nobody"]].into_iter().cycle().enumerate() {
        assert!(turn < 40, "no shim is used again");
        let look =
            "echo $PPID $(ls -A /tmp /dev/shm | grep -c left) $(grep -c neap-job-$NEAP_JOB_ID-task /proc/self/cgroup)";
        let leave = format!(
            "touch /tmp/left /dev/shm/left; echo 19 > /proc/self/autogroup; exec perl -MIO::Socket::INET -e '{LISTEN}'"
        );
        let keyring =
            format!("perl -e 'print syscall({}, 0, -3, 1), qq(\\n)' >> keyrings-{user}", nix::libc::SYS_keyctl);
        let script =
            format!("{keyring}; ! grep -s 'nice 19' /proc/self/autogroup && {{ {look}; {leave}; }} > seen{turn}");
        let job = site.script(&format!("submit --user {user}"), &script);
        let seen = site.lines(&format!("seen{turn}"), 2);
        let (shim, found) = seen[0].split_once(' ').unwrap();
        assert_eq!(found, "0 1");
        let connects = |user: &str| {
            let connect = format!(": < /dev/tcp/127.0.0.1/{}", seen[1]);
            Command::new("runuser").args(["-u", user, "--", "bash", "-c", &connect]).output().unwrap().status.success()
        };
        assert_eq!([user, other].map(connects), [true, false]);
        site.neap(&format!("cancel {job}"));
        site.expect(&job, json!({"state": "cancelled"}));
        if last_users.insert(shim.to_owned(), user) == Some(other) {
            break;
        }
    }
    let keyrings = site.read("keyrings-nobody") + &site.read("keyrings-daemon");
    let distinct = std::collections::BTreeSet::from_iter(keyrings.lines());
    assert!(distinct.len() == keyrings.lines().count() || distinct == ["-1"].into(), "a keyring is shared: {keyrings}");
    expect_no_unit(&mut site);
}
