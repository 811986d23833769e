//! `run --pty` and `exec`, on a real pseudo-terminal.

use std::fs::{self, File};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Cluster, Spawned, assert_fails, await_death, idle, noise, signal, text};
use crate::terminal::Terminal;

const SHELL: &str = "-- env PS1=ready> bash --norc";

/// Checks the things that a person would try in a newly opened shell.
fn try_the_shell(terminal: &mut Terminal) {
    terminal.see("ready>");
    assert!(terminal.is_raw());
    terminal.press("echo gpus=$CUDA_VISIBLE_DEVICES $TERM $(stty size)\r");
    terminal.see("gpus=0 xterm 30 200");

    terminal.press("sh -c 'trap \"stty size\" WINCH; echo wai''ting; while :; do sleep 0.05; done'\r");
    terminal.see("waiting");
    terminal.resize(41, 101);
    terminal.see("41 101");
    terminal.press("\x03");
    terminal.see("ready>");
    terminal.press("echo code=$?; exit 7\r");
    terminal.see("code=130");
    assert_eq!(terminal.exit_code(), Some(7));
    assert!(!terminal.is_raw());
}

#[test]
fn a_job_and_a_command_inside_one_each_get_a_whole_terminal() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let first = cluster.script("submit -g 1", &idle("pid"));
    let mut waiting = Terminal::open(&cluster.command(&format!("run --pty -g 1 {SHELL}")));
    waiting.see("job 2 is queued");

    try_the_shell(&mut Terminal::open(&cluster.command(&format!("exec {first} {SHELL}"))));
    assert_eq!(cluster.json("show 1")["state"], "running");
    assert!(cluster.neap("events --job 1").contains("exec"));
    cluster.neap("cancel 1");
    try_the_shell(&mut waiting);
    cluster.expect("2", json!({"state": "failed", "exit_code": 7}));
    assert_eq!(cluster.neap("run --pty -- echo brief"), "brief");
    assert_fails(cluster.attempt("run --pty -- no-such-program"), 127, &["cannot start no-such-program"]);
    assert_fails(cluster.attempt("exec 2 -- true"), 1, &["job 2 is failed"]);
}

#[test]
fn exec_carries_any_bytes_both_ways_and_keeps_the_streams_apart() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    let job = cluster.script("submit -N 2 --env OWN=its", &idle("pid"));
    let bytes = noise(1_500_000);
    fs::write(cluster.path("in"), &bytes).unwrap();
    let mut exec = cluster.with_script(&format!("exec {job} --rank 1"), "cat; echo $OWN $NEAP_RANK >&2; exit 3");
    let output = exec.stdin(File::open(cluster.path("in")).unwrap()).output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(3), "its 1\n".to_owned()));
    assert!(output.stdout == bytes, "{} bytes came back", output.stdout.len());
    assert_fails(cluster.attempt("exec 1 -- no-such-program"), 127, &["cannot start no-such-program"]);
    assert_fails(cluster.attempt("exec 1 --rank 2 -- true"), 1, &["no such task"]);

    let interrupted = Spawned(cluster.with_script("exec 1", idle("inside")).spawn().unwrap());
    let inside = cluster.pids("inside", 1)[0];
    signal(interrupted.0.id(), Signal::SIGINT);
    await_death(inside);
    assert_eq!(cluster.json("show 1")["state"], "running");
}

#[test]
fn a_vanished_client_frees_its_gpus() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    for (job, how, state) in [("1", Signal::SIGKILL, "failed"), ("2", Signal::SIGHUP, "cancelled")] {
        // The grace period is longer than a test waits, so the test fails if the shell lasts until it is over.
        let terminal =
            Terminal::open(&cluster.command(&format!("run --pty --hang-up-after 5s --grace 5m -g 1 {SHELL}")));
        terminal.see("ready>");
        signal(terminal.child.0.id(), how);
        cluster.expect(job, json!({"state": state}));
    }
    assert!(cluster.neap("why 1").contains("its client had gone"));
    let terminal = Terminal::open(&cluster.command(&format!("run --pty --grace 5m -g 1 {SHELL}")));
    terminal.see("ready>");
    cluster.neap("cancel 3");
    terminal.see("this job is being stopped");
}

#[test]
fn a_session_outlives_the_services_and_does_not_delay_its_jobs_end() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.script("submit --grace 5m", &idle("pid"));
    let mut terminal = Terminal::open(&cluster.command(&format!("exec 1 {SHELL}")));
    terminal.see("ready>");
    terminal.press("kept=21; echo se''t\r");
    terminal.see("set");
    ["coordinator", "sim-1"].into_iter().for_each(|service| cluster.crash(service));
    terminal.press("echo $((kept * 2))nd\r");
    terminal.see("42nd");
    cluster.neap("cancel 1");
    cluster.expect("1", json!({"state": "cancelled"}));
    assert_ne!(terminal.exit_code(), Some(0));
}

#[test]
fn another_user_can_neither_enter_a_job_nor_take_its_terminal() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let [alice, bob] = ["alice", "bob"].map(|user| cluster.neap(&format!("token create --user {user}")));
    let as_user = |token: &str, line: &str| {
        Terminal::open(
            cluster.command(line).env("NEAP_URL", cluster.read("state/api.url").trim()).env("NEAP_TOKEN", token),
        )
    };
    let owner = as_user(&alice, &format!("run --pty {SHELL}"));
    owner.see("ready>");

    let mut other = as_user(&bob, "exec 1 -- touch entered");
    other.see("job 1 is alice's");
    assert_eq!(other.exit_code(), Some(1));
    let typing = json!({"write": {"offset": 0, "bytes": "touch entered\n", "is_last": false}});
    for step in [typing, json!({"read": {"offset": 0}}), json!("close")] {
        assert_eq!(cluster.http_with_token(&bob, "POST /v1/tasks/1/sessions/main", &step.to_string()).0, 403);
        assert_eq!(cluster.http("POST /v1/tasks/1/sessions/main", &step.to_string()).0, 403);
    }
    owner.press("echo sti''ll mine\r");
    owner.see("still mine");
    assert!(!cluster.path("entered").exists());
}
