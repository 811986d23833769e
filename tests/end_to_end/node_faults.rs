//! Nodes that fall silent, are unhealthy, or share a name.

use std::fs;

use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::json;

use crate::cluster::{assert_fails, await_death, eventually, idle, is_alive, not_run};
use crate::site::Site;

#[test]
fn a_silent_node_loses_its_replica_then_its_training_and_is_reconciled() {
    let mut site = Site::running(1, "");
    site.set_scheduling("node_lost_after = '12s'");
    let training = site.script("submit", &idle("training"));
    site.script("serve model", &idle("replicas"));
    // A second attempt that overlapped the first could not take the lock.
    let requeued =
        site.script("submit --requeue", "trap '' TERM; echo $NEAP_NODE >> attempts; exec flock -n lock sleep 600");
    let (task, replica) = (site.pids("training", 1)[0], site.pids("replicas", 1)[0]);
    site.lines("attempts", 1);
    site.join("n2");

    site.signal("n1", Signal::SIGSTOP);
    site.expect_node("n1", "silent", "");
    assert_eq!(site.script("run -g 1", "echo $NEAP_NODE"), "n2");
    site.pids("replicas", 2);
    let failed = site.expect(&training, json!({"state": "failed", "end_reason": "node-lost"}));
    assert!(failed["message"].as_str().unwrap().contains("node-lost"), "{failed}");
    assert_eq!(site.lines("attempts", 2), ["n1", "n2"]);
    assert!(is_alive(task) && is_alive(replica));

    site.signal("n1", Signal::SIGCONT);
    site.expect_node("n1", "ready", "");
    assert!(!is_alive(task) && !is_alive(replica));
    site.expect(&requeued, json!({"state": "running", "attempt": 2}));
}

#[test]
fn mass_silence_writes_nothing_off_until_a_node_is_removed() {
    let mut site = Site::running(2, "");
    site.set_scheduling("node_lost_after = '10s'");
    let jobs = [(); 2].map(|()| site.script("submit -g 2", &idle("pids")));
    let gang = site.script("submit -N 2 -g 1", "true");
    site.pids("pids", 2);
    for line in ["nodes remove n2", "nodes remove n2 --force"] {
        assert_fails(site.attempt(line), 1, &["still running job 2", "neap drain n2"]);
    }
    ["n1", "n2"].into_iter().for_each(|node| site.kill(node));
    eventually(|| {
        let node = site.expect_node("n2", "silent", "many nodes are silent");
        (node["reported_seconds_ago"].as_u64() > Some(13)).then_some(()).ok_or(node.to_string())
    });
    jobs.iter().for_each(|job| assert_eq!(site.json(&format!("show {job}"))["state"], "running"));

    site.neap("nodes remove n2");
    site.expect(&jobs[1], json!({"state": "failed"}));
    site.join("n1");
    site.expect(&jobs[0], json!({"state": "running"}));
    assert!(site.neap(&format!("why {gang}")).contains("it cannot run until nodes are added"));
    site.neap("run -- true");
    assert_fails(site.attempt("nodes remove n9"), 1, &["there is no node"]);
}

#[test]
fn an_agent_that_takes_a_frozen_ones_name_gets_no_commands() {
    let mut site = Site::running(1, "");
    let job = site.script("submit", &idle("pids"));
    site.pids("pids", 1);
    site.edit("n2.toml", "name = 'n2'", "name = 'n1'");
    site.signal("n1", Signal::SIGSTOP);
    eventually(|| {
        site.start("n2");
        site.expect_stop("n2", &["another agent is already called n1"]);
        Some(site.neap("nodes")).filter(|nodes| !nodes.contains("a second agent has this name")).map_or(Ok(()), Err)
    });
    site.kill("n1");
    site.join("n1");
    site.script("run", "echo >> runs");
    site.expect(&job, json!({"state": "running"}));
    assert_eq!((site.read("runs").len(), fs::read_dir(site.path("n2/tasks")).unwrap().count()), (1, 0));
}

#[test]
fn a_task_that_outlives_sigkill_has_stuck_gpus_and_its_successor_goes_elsewhere() {
    let mut site = Site::running(0, "");
    site.configure("n1", "stuck_after = '1s'");
    site.join("n1");
    let victim = site.script("submit -g 2 --preemptible --grace 0s", &idle("pid"));
    let task = Pid::from_raw(site.pids("pid", 1)[0] as i32);
    // A traced process cannot be reaped until its tracer detaches, which imitates one that is stuck in a driver.
    if let Err(error) = ptrace::seize(task, ptrace::Options::empty()) {
        return not_run(&format!("may not trace a process ({error})"));
    }
    let successor = site.script("submit -g 2", "echo $NEAP_NODE >> successor");
    assert_eq!(site.expect_node("n1", "ready", "outlived SIGKILL")["gpus"][1]["state"], "stuck");
    site.neap(&format!("cancel {victim}"));
    site.join("n2");
    site.neap(&format!("wait {successor}"));
    assert_eq!(site.lines("successor", 1), ["n2"]);

    while !matches!(nix::sys::wait::waitpid(task, None), Ok(nix::sys::wait::WaitStatus::Signaled(..)) | Err(_)) {}
    await_death(task.as_raw() as u32);
    site.neap("drain n2");
    assert_eq!(site.script("run -g 2", "echo $NEAP_NODE"), "n1");
}

#[test]
fn a_node_that_fails_two_users_launches_is_drained_and_their_jobs_run_elsewhere() {
    let mut site = Site::running(1, "");
    fs::write(site.path("n1/output"), "a file, where the agent needs a folder").unwrap();
    let first = site.script("submit -g 1 --user ada", "echo $NEAP_NODE >> runs");
    site.await_output(&format!("why {first}"), "it keeps off n1");
    site.expect_node("n1", "ready", "");
    let second = site.script("submit -g 1 --user bo", "echo $NEAP_NODE >> runs");
    let reason = site.expect_node("n1", "drained", "")["drain_reason"].to_string();
    assert!(reason.contains("4 launches in a row failed, for ada and bo"), "{reason}");
    assert!(site.neap("nodes").contains("4 launches"));
    site.join("n2");
    site.neap(&format!("wait {first} {second}"));
    assert_eq!(site.lines("runs", 2), ["n2", "n2"]);
}

#[test]
fn drained_nodes_that_are_switched_off_are_no_mass_silence() {
    let mut site = Site::running(3, "");
    site.set_scheduling("node_lost_after = '10s'");
    let job = site.script("submit", &idle("pid"));
    site.pids("pid", 1);
    ["drain n2", "drain n3"].into_iter().for_each(|line| _ = site.neap(line));
    ["n1", "n2", "n3"].into_iter().for_each(|node| site.kill(node));
    site.expect(&job, json!({"state": "failed"}));
}
