//! Memory and core limits. These also need cgroup controllers; `run-booted` uses a virtual machine if it must.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use super::{LISTEN, confining_site, enforces, expect_no_unit};
use crate::cluster::{assert_fails, eventually, idle, succeed};
use crate::scripts::set_script;

#[test]
fn running_out_of_memory_is_reported_as_such() {
    let Some(mut site) = confining_site() else { return };
    site.join("n1");
    if !enforces(&site, "memory") {
        return;
    }
    let take =
        |size| site.with_script("run -m 64M --user nobody", format!("head -c {size} /dev/zero | tail > /dev/null"));
    succeed(take("32M"));
    assert_fails(take("200M").output().unwrap(), 137, &["it ran out of memory, with a limit of 64M"]);
    assert_eq!(site.json("jobs --state failed --last 1")[0]["end_reason"], "out-of-memory");
    let killed = site.with_script("run -m 64M --user nobody", "kill -KILL $$").output().unwrap();
    assert_fails(killed, 137, &["killed by SIGKILL"]);
    expect_no_unit(&mut site);
}

#[test]
fn with_cgroup_v2_alone_nothing_is_unenforced_and_another_user_is_kept_from_a_port() {
    let Some(mut site) = confining_site() else { return };
    site.join("n1");
    if !enforces(&site, "cores") {
        return;
    }
    assert_eq!(site.json("nodes")[0]["unenforced"], serde_json::json!([]), "{}", site.read("n1.log"));
    site.script("submit -m 32M --user nobody", &format!("exec perl -MIO::Socket::INET -e '{LISTEN}' > port"));
    let connect = format!("bash -c ': < /dev/tcp/127.0.0.1/{}' && echo in || echo out", site.lines("port", 1)[0]);
    assert_eq!(["nobody", "daemon"].map(|user| site.script(&format!("run --user {user}"), &connect)), ["in", "out"]);
}

#[test]
fn a_task_cannot_widen_its_cores() {
    let Some(mut site) = confining_site() else { return };
    site.join("n1");
    if enforces(&site, "cores") {
        assert_eq!(site.script("run -c 1 --user nobody", "taskset -c 0-255 nproc"), "1");
    }
}

#[test]
fn a_borrowed_core_is_taken_back_for_a_task_that_reserves_it() {
    let Some(mut site) = confining_site() else { return };
    site.edit("n1.toml", "gpus = 2", "gpus = 1");
    site.join("n1");
    if !enforces(&site, "cores") {
        return;
    }
    let job = site.script("submit -g 1 --user nobody", &idle("pid"));
    site.pids("pid", 1);
    let widest = || site.neap(&format!("exec {job} -- taskset -c 0-255 nproc")).parse::<u32>().unwrap();
    let await_widest = |count| eventually(|| (widest() == count).then_some(()).ok_or(format!("not {count} CPUs")));
    let at_first = widest();
    let reserving = site.script("submit -c 1 --user nobody", "exec sleep 600");
    await_widest(at_first - 1);
    site.neap(&format!("cancel {reserving}"));
    await_widest(at_first);
}

#[test]
fn scripts_have_room_when_a_job_asks_for_little_memory_and_leaves_it_full() {
    let Some(mut site) = confining_site() else { return };
    for kind in ["prolog", "epilog"] {
        set_script(&site, kind, &format!("head -c 64M /dev/zero | tail > /dev/null && echo {kind} >> log"));
    }
    site.join("n1");
    if !enforces(&site, "memory") {
        return;
    }
    // As the job's working folder, this is the host's and not a private one, so it stays full after the job ends.
    let shared = tempfile::tempdir_in("/dev/shm").unwrap();
    std::fs::set_permissions(&shared, Permissions::from_mode(0o777)).unwrap();
    let run = format!("run -m 32M --user nobody --chdir {}", shared.path().display());
    assert_fails(
        site.with_script(&run, "exec head -c 200M /dev/zero > left").output().unwrap(),
        137,
        &["ran out of memory"],
    );
    assert_eq!(site.read("log"), "prolog\nepilog\n");
    site.expect_node("n1", "ready", "");
}
