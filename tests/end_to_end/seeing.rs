//! Finding jobs, following them, and what `show` says of them.

use std::fs::File;

use serde_json::json;

use crate::cluster::{Cluster, Spawned, assert_fails, eventually, idle, ids, until_exists};
use crate::discovery::{join_with_driver, set_gpus};
use crate::site::Site;
use crate::terminal::Terminal;

#[test]
fn jobs_and_cancel_take_the_same_filters() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    for flags in ["--name lr-1", "--name lr-2", "--name lr-3 --user bob", "--name other", "--name lr-4 --array 1-2"] {
        cluster.neap(&format!("submit -g 1 {flags} -- sleep 600"));
    }
    cluster.expect("1", json!({"state": "running"}));
    for (filter, wanted) in [
        ("--name lr-* --state QUEUED", &[2, 3, 6, 7][..]),
        ("--user bob,carol --bank default", &[3]),
        ("--me --name other,lr-3", &[4]),
        ("--array 5", &[6, 7]),
        ("--last 2", &[6, 7]),
    ] {
        assert_eq!(ids(&cluster.json(&format!("jobs {filter}"))), wanted, "{filter}");
    }
    assert_eq!(ids(&cluster.json("cancel --name lr-* --state queued --dry-run")), [2, 6, 7]);
    assert_fails(cluster.attempt("cancel --dry-run 1 99"), 1, &["there is no job", "would cancel 1 job"]);
    assert_eq!(ids(&cluster.json("cancel --name lr-* --state queued")), [2, 6, 7]);
    assert_eq!(ids(&cluster.json("jobs --state cancelled")), [2, 6, 7]);
    let bob = cluster.neap("token create --user bob");
    let (status, _) = cluster.http_with_token(
        &bob,
        "POST /v1/cancel",
        &json!({"user": ["bob", cluster.json("show 1")["user"]]}).to_string(),
    );
    assert_eq!((status, ids(&cluster.json("jobs"))), (403, vec![1, 3, 4]));
    assert_fails(cluster.attempt("jobs --state runing"), 2, &["a similar value exists: 'running'"]);
    assert_fails(cluster.attempt("cancel"), 2, &["required"]);
    assert_fails(cluster.attempt("cancel 1 --state queued"), 2, &["cannot be used with"]);
}

#[test]
fn a_job_shows_its_nodes_its_time_left_and_why_it_ended() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    cluster.neap("submit -N 2 --time 2h --comment baseline --user bob -- sleep 600");
    cluster.neap("submit --after 1 -- true");
    let job = cluster.expect("1", json!({"state": "running", "nodes": ["sim-1", "sim-2"], "end_reason": null}));
    assert_eq!(job["request"]["comment"], "baseline");
    let table = cluster.neap("jobs");
    assert!(table.contains(" 1h59m") && table.contains(" sim-1+1"), "{table}");
    assert_fails(cluster.attempt("wait 1 --timeout 50ms"), 124, &["job 1 has not ended after 50ms"]);
    cluster.neap("cancel 1");
    let canceller = cluster.json("show 2")["user"].clone();
    cluster.expect("1", json!({"end_reason": "cancelled", "cancelled_by": canceller, "deadline": null}));
    cluster.expect("2", json!({"end_reason": "dependency", "cancelled_by": null, "nodes": []}));
    cluster.script("submit", "kill -USR1 $$");
    cluster.script("submit", "exit 138");
    cluster.neap("submit -- /no/such/program");
    cluster.expect("3", json!({"end_reason": "exited", "exit_code": 138, "exit_signal": 10}));
    cluster.expect("4", json!({"end_reason": "exited", "exit_code": 138, "exit_signal": null}));
    cluster.expect("5", json!({"end_reason": "launch-failed"}));
    assert_fails(cluster.attempt("wait 4 --timeout 0s"), 1, &["job 4 failed"]);
}

#[test]
fn logs_can_start_at_the_last_lines() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let script = format!("echo early >&2; seq 100000; {}; printf end", until_exists("go"));
    cluster.script("submit", &script);
    eventually(|| {
        Some(cluster.neap("logs 1 -n 1 --stream stdout")).filter(|last| last != "100000").map_or(Ok(()), Err)
    });
    assert_eq!(cluster.neap("logs 1 --tail 5 --stream stderr"), "early");
    let mut follower = cluster.command("logs 1 -f --tail 2 --stream stdout");
    let _follower = Spawned(follower.stdout(File::create(cluster.path("followed")).unwrap()).spawn().unwrap());
    cluster.await_text("followed", "100000");
    cluster.touch("go");
    cluster.await_text("followed", "end");
    assert_eq!(cluster.read("followed"), "99999\n100000\nend");
    let many = cluster.neap("logs 1 --tail 50000 --stream stdout");
    assert_eq!((many.lines().next(), many.lines().count()), (Some("50002"), 50_000));
    assert_eq!(cluster.neap("logs 1 --tail 0"), "");
}

#[test]
fn a_terminal_gets_colour_a_live_list_and_progress() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.script("submit -g 1", &until_exists("go"));
    cluster.neap("submit -g 1 --array 1-3 -- true");
    let (watch, mut wait) =
        (Terminal::open(&cluster.command("jobs --all --watch")), Terminal::open(&cluster.command("wait 2")));
    watch.see("\x1b[32mrunning\x1b[0m");
    wait.see("job 2 is queued: ");
    assert!(!Terminal::open(cluster.command("jobs").env("NO_COLOR", "1")).see("3 waiting").contains('\x1b'));
    assert!(!cluster.neap("jobs").contains('\x1b'));
    cluster.touch("go");
    watch.see("3 succeeded");
    wait.see("3/3");
    assert_eq!(wait.exit_code(), Some(0));
}

#[test]
fn show_has_the_history_and_marks_a_gpu_that_is_held_but_idle() {
    let mut site = Site::running(0, "idle_after = '1s'");
    join_with_driver(&mut site, "GPU-a\nGPU-b");
    site.script("submit -g 2 -c 1", &idle("pid"));
    set_gpus(&site, &format!("GPU-a compute={}\nGPU-b", site.pids("pid", 1)[0]));
    let shown = eventually(|| {
        let shown = site.neap("show 1");
        let has = |words: [&str; 3]| shown.lines().any(|line| line.split_whitespace().take(3).eq(words));
        if has(["n1:0", "busy", "97%"]) && has(["n1:1", "idle", "0%"]) { Ok(shown) } else { Err(shown) }
    });
    assert!(shown.contains("held, with no work for") && shown.contains("attempt 1, on n1"), "{shown}");
    assert!(site.neap("nodes --gpus").contains("idle"));
}
