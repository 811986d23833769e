//! Finding jobs, following them, and what `show` says of them.

use serde_json::{Value, json};

use crate::cluster::{Cluster, assert_fails, eventually, idle, until_exists};
use crate::discovery::{join_with_driver, set_gpus};
use crate::site::Site;
use crate::terminal::Terminal;

fn ids(jobs: &Value) -> Vec<u64> {
    jobs.as_array().unwrap().iter().filter_map(|job| job["id"].as_u64()).collect()
}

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
