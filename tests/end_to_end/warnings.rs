//! The warning that `--signal` sends to a job before it is stopped.

use std::fs;

use serde_json::json;

use crate::cluster::Cluster;

/// A Python program that logs each signal. Given an argument, it exits on the first one.
const TRAINER: &str = "
import signal, sys, time
def note(text):
    with open('log', 'a') as log: print(text, file=log)
def handle(number, _):
    note(signal.Signals(number).name)
    if len(sys.argv) > 1 or number == signal.SIGTERM: sys.exit(0)
for each in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM): signal.signal(each, handle)
note('began')
time.sleep(600)
";

fn cluster_with_a_trainer() -> Cluster {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    fs::write(cluster.path("trainer.py"), TRAINER).unwrap();
    cluster
}

#[test]
fn the_shell_and_the_pipeline_around_a_trainer_outlive_its_warning() {
    let cluster = cluster_with_a_trainer();
    let cases =
        [("sh", "USR1", ""), ("sh", "INT", ""), ("bash", "USR1", ""), ("bash", "USR1", "trap 'rm -f scratch' EXIT\n")];
    for (shell, signal, start) in cases {
        fs::write(cluster.path("log"), "").unwrap();
        let script = format!("#!/usr/bin/env {shell}\n{start}python3 trainer.py once | cat\necho after >> log\n");
        fs::write(cluster.path("job.sh"), script).unwrap();
        let job = cluster.neap(&format!("submit -t 2h --signal {signal}@1h job.sh"));
        cluster.await_text("log", "began");
        cluster.neap(&format!("update {job} --time 1h"));
        cluster.neap(&format!("wait {job}"));
        assert_eq!(cluster.read("log"), format!("began\nSIG{signal}\nafter\n"), "{shell} {start}");
    }
}

#[test]
fn a_shell_that_traps_the_warning_gets_it_too() {
    let cluster = cluster_with_a_trainer();
    let script = "#!/bin/bash\ntrap true EXIT\ntrap 'echo shell >> log' USR1\npython3 trainer.py once & wait; wait\n";
    fs::write(cluster.path("job.sh"), script).unwrap();
    cluster.neap("submit -t 2h --signal USR1@1h job.sh");
    cluster.await_text("log", "began");
    cluster.neap("update 1 --time 1h");
    ["shell", "SIGUSR1"].iter().for_each(|line| cluster.await_text("log", line));
}

#[test]
fn a_preempted_job_is_warned_and_has_time_to_save_before_sigterm() {
    let cluster = cluster_with_a_trainer();
    // The worker dies of SIGTERM, as a data loader's does, and the trainer needs it in order to save.
    let script = "sleep 600 & python3 trainer.py once; kill -0 $! && echo saved >> log";
    let job = cluster.script("submit -g 1 --preemptible --signal USR1@5m --grace 5m", script);
    cluster.await_text("log", "began");
    cluster.script("submit -g 1", "echo urgent >> log; exec sleep 600");
    assert_eq!(cluster.lines("log", 4), ["began", "SIGUSR1", "saved", "urgent"]);
    cluster.expect(&job, json!({"state": "queued"}));
}

#[test]
fn sigterm_follows_a_pauses_warning_and_a_cancel_has_none() {
    let cluster = cluster_with_a_trainer();
    cluster.neap("submit --signal USR1@1s --grace 5m -- python3 trainer.py");
    cluster.lines("log", 1);
    cluster.neap("pause 1");
    cluster.expect("1", json!({"state": "paused"}));
    cluster.neap("resume 1");
    cluster.lines("log", 4);
    cluster.neap("cancel 1");
    assert_eq!(cluster.lines("log", 5), ["began", "SIGUSR1", "SIGTERM", "began", "SIGTERM"]);
}
