//! Arrays, dependencies, retries, reruns, and time limits that change.

use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, assert_fails, await_death, idle, is_alive, text, until_exists};
use crate::site::Site;

#[test]
fn an_array_is_one_request_and_one_line_and_its_elements_are_jobs() {
    let cluster = Cluster::simulated("nodes=1,gpus=8");
    let script = format!("echo $NEAP_ARRAY_ID/$NEAP_ARRAY_INDEX; {}; test $NEAP_ARRAY_INDEX != 20", until_exists("go"));
    assert_eq!(cluster.script("submit --name sweep -g 1 --array 1,10-30:10%2", &script), "1");
    cluster.expect("1_10", json!({"id": 3, "state": "running", "element": {"array": 1, "index": 10}}));
    cluster.expect("1_20", json!({"state": "held", "holds": ["array-limit"]}));
    let table = cluster.neap("jobs");
    assert!(table.lines().count() == 2 && table.contains("[1,10-30:10%2] 2 running, 2 waiting"), "{table}");
    assert_eq!((cluster.neap("jobs --each").lines().count(), cluster.json("jobs")[3]["id"].clone()), (5, json!(5)));
    assert_eq!(cluster.script("submit --after-failure 1", "echo tidied"), "6");

    cluster.crash("coordinator");
    cluster.touch("go");
    assert_fails(cluster.attempt("wait 1"), 1, &["4 of 4 finished", "1 of its 4 elements failed, starting with 1_20"]);
    assert_eq!((cluster.neap("logs 1"), cluster.neap("logs -f 6")), ("1/1\n1/10\n1/20\n1/30".into(), "tidied".into()));
    let again = cluster.json("rerun 1 --failed --time 2h");
    assert_eq!([&again["array"]["indices"], &again["request"]["time"]], ["20%2", "2h"]);
    assert_fails(cluster.attempt("show 1_2"), 1, &["there is no job 1_2"]);
    assert_fails(cluster.attempt("submit --array 9-1 -- true"), 2, &["backwards"]);
    assert_fails(
        cluster.with_script("run --array 1-2", "exit 5").output().unwrap(),
        5,
        &["2 of 2 finished (2 failed)"],
    );
}

#[test]
fn a_pipeline_waits_retries_and_is_cancelled_with_its_reason() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.script("submit --retries 2", &format!("{}; echo $NEAP_ATTEMPT >> tries; exit 9", until_exists("go")));
    let submitted = cluster.attempt("submit --after 1 -- true");
    assert!(text(&submitted.stderr).contains("job 2 is held: it waits for job 1 to succeed"));
    cluster.neap("submit --after-any 1,2 -- true");
    cluster.touch("go");
    assert_fails(
        cluster.attempt("wait 2"),
        1,
        &["job 2 was cancelled: it waited for job 1 to succeed, and that failed"],
    );
    cluster.neap("wait 3");
    assert_eq!(cluster.lines("tries", 3), ["1", "2", "3"]);
    assert_fails(cluster.attempt("submit --after 99 -- true"), 1, &["there is no job \"99\""]);
}

#[test]
fn archived_jobs_are_run_again_as_they_were_and_can_be_waited_for() {
    let site = Site::running(1, "archive_after = '0s'");
    fs::write(site.path("job.sh"), "echo $RATE $NEAP_ARRAY_INDEX $CUDA_VISIBLE_DEVICES; test $NEAP_ARRAY_INDEX = 1")
        .unwrap();
    site.neap("submit --array 1-2 -g 2 --env RATE=0.1 job.sh");
    fs::remove_file(site.path("job.sh")).unwrap();
    site.await_error("resume 1", "job 1 finished long ago");
    for (line, index) in [("rerun 1 --failed", 2), ("rerun 1_1", 1)] {
        assert_eq!(site.neap(&format!("logs -f {}_{index}", site.neap(line))), format!("0.1 {index} 0,1"));
    }
    assert_eq!(site.json("show 1_2")["command"], json!([site.path("job.sh")]));
    site.neap("run --after 1_1 --after-failure 1 -- true");
    assert_fails(site.attempt("run --after 1_2 -- true"), 1, &["it waited for job 3 to succeed, and that failed"]);
    assert_fails(site.attempt("rerun 1_1 --failed"), 1, &["job 1_1 succeeded"]);
    let running = site.script("submit", &idle("pid"));
    assert_fails(site.attempt(&format!("rerun {running}")), 1, &["would run twice"]);
}

#[test]
fn the_node_itself_keeps_a_changed_time_limit_and_warns_only_those_who_listen() {
    let mut site = Site::running(1, "");
    let trainer = "trap \"echo warned >> log\" USR1; echo began >> log; while :; do sleep 0.05 & wait; done";
    site.script("submit -t 2h --signal usr1@59m", &format!("sh -c '{trainer}'; echo outlived >> log"));
    site.await_text("log", "began");
    site.neap("update 1 --time 59m --nice 3");
    site.await_text("log", "warned");
    assert_eq!(site.json("show 1")["request"]["nice"], 3);
    assert_fails(site.attempt("update 1 --gpus 1"), 1, &["job 1 is placed", "pause it"]);

    site.script("submit -t 10s", &idle("longer"));
    site.neap("update 2 --time 1h");
    site.script("submit -t 1h", &idle("shorter"));
    site.neap("update 3 --time 11s");
    // A job that starts later proves that the node has received both changes.
    site.neap("run -- true");
    site.kill("c1");
    await_death(site.pids("shorter", 1)[0]);
    assert!(is_alive(site.pids("longer", 1)[0]));
    assert_eq!(site.read("log"), "began\nwarned\n");
    assert_fails(site.attempt("submit --signal KILL@1m -t 1h -- true"), 2, &["use one of"]);
}

#[test]
fn a_request_that_would_swamp_the_coordinator_is_refused() {
    let cluster = Cluster::simulated("nodes=1,gpus=1,label=ib");
    let scattered: Vec<String> = (0..10_000u64).map(|at| (at * at * 7).to_string()).collect();
    let long: Vec<String> = (0..60).map(|at| format!("ib|rack-{at}")).collect();
    for (line, cause) in [
        (format!("submit --array {} -- true", scattered.join(",")), "use ranges"),
        (format!("submit --array 1-100000 -C {} -- true", long.join(",")), "--constraint is too long"),
        (format!("submit --after {} -- true", ["1"; 1001].join(",")), "make those jobs an array"),
        (format!("cancel --name {}", ["*a*"; 33].join(",")), "give fewer"),
        (format!("jobs --user {}", ["a"; 33].join(",")), "give fewer"),
    ] {
        assert_fails(cluster.attempt(&line), 1, &[cause]);
    }
}

#[test]
fn an_array_that_is_paused_or_cancelled_says_that_it_is_stopping() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    for (verb, end) in [("pause", "paused"), ("cancel", "cancelled")] {
        let script = format!("trap '' TERM; echo >> {verb}.began; {}", until_exists(verb));
        let array = cluster.script("submit -g 1 --grace 5m --array 1-3%2", &script);
        cluster.lines(&format!("{verb}.began"), 2);
        assert_fails(cluster.attempt(&format!("{verb} {array}")), 0, &[&format!("job {array} is stopping")]);
        cluster.touch(verb);
        cluster.expect(&array, json!({"state": end}));
    }
}
