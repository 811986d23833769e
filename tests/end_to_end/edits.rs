//! Totals, whole nodes, start conditions, requeues and updates of training, from the command line.

use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, assert_fails, idle, sorted};

#[test]
fn totals_and_whole_nodes_reach_the_tasks_and_survive_a_rerun() {
    let cluster = Cluster::simulated("nodes=3,gpus=4,cores=16");
    let tell = "echo $NEAP_RANK $NEAP_NODE $CUDA_VISIBLE_DEVICES";
    assert_eq!(sorted(&cluster.script("run -g 8 --exclude-nodes sim-1", tell)), ["0 sim-2 0,1,2,3", "1 sim-3 0,1,2,3"]);
    fs::write(cluster.path("job.toml"), "exclusive = true\non_nodes = ['sim-3']\nprocesses = 4\nbegin = '+0s'")
        .unwrap();
    assert_eq!(cluster.script("run -f job.toml", tell), "0 sim-3 0,1,2,3");
    assert_eq!(cluster.json("show 2")["tasks"][0]["whole_node"]["cores"], 16);
    for (job, again) in [("1", "3"), ("2", "4")] {
        assert_eq!(cluster.neap(&format!("rerun {job}")), again);
        assert_eq!(sorted(&cluster.neap(&format!("logs -f {again}"))), sorted(&cluster.neap(&format!("logs {job}"))));
    }
    assert_fails(cluster.attempt("submit --processes 49 -- true"), 1, &["over 3 nodes", "17 cores"]);
}

#[test]
fn a_waiting_job_is_edited_and_released_after_a_restart() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    cluster.script("submit --name link -t 1h", &idle("first"));
    cluster.script("submit --name link --singleton --begin 2999-01-01", "echo $CUDA_VISIBLE_DEVICES");
    cluster.expect("1", json!({"state": "running"}));
    cluster.expect("2", json!({"holds": ["begin-time"]}));
    assert_eq!(cluster.json("update 1 --time -15m")["request"]["time"], "45m");
    assert_fails(cluster.attempt("update 2 --gpus 5"), 1, &["could never run"]);
    cluster.neap("update 2 --gpus 2 --begin +1s");
    cluster.crash("coordinator");
    cluster.expect("2", json!({"holds": ["singleton"]}));
    cluster.neap("cancel 1");
    assert_eq!(cluster.neap("logs -f 2"), "0,1");
}

#[test]
fn a_job_runs_again_on_demand_at_its_limit_and_after_its_end() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster
        .script("submit -t 1h --requeue-at-limit", "echo $NEAP_ATTEMPT >> tries; [ $NEAP_ATTEMPT -gt 2 ] || sleep 600");
    cluster.lines("tries", 1);
    cluster.expect("1", json!({"state": "running"}));
    assert_eq!(cluster.json("pause --let-run 1")[0]["state"], "running");
    cluster.neap("requeue 1");
    cluster.expect("1", json!({"state": "paused", "attempt": 1}));
    cluster.neap("update 1 --time 2s");
    cluster.neap("resume 1");
    cluster.neap("wait 1");
    cluster.neap("requeue 1");
    cluster.neap("wait 1");
    assert_eq!(cluster.lines("tries", 4), ["1", "2", "3", "4"]);
}
