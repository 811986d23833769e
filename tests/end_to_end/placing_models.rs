//! Where models' replicas go: taking turns, waking under a freeze, `--spread`, and replicas that span nodes.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{Cluster, await_death, eventually, idle, signal, until_exists};
use crate::gateway::replica_program;

/// A piece of script that becomes the stand-in server, which answers with this version.
fn server(version: &str) -> String {
    format!("exec '{}' {version}", replica_program().display())
}

/// Asks the model through the gateway, and checks that this version of the stand-in server answers.
#[track_caller]
fn assert_answers(cluster: &Cluster, model: &str, version: &str) {
    let reply = eventually(|| {
        let reply = cluster.gateway_client().get(&format!("/{model}/who"));
        // The gateway hears of a new model a moment after its owner does.
        if reply.status == 404 { Err(reply.body) } else { Ok(reply) }
    });
    assert!(reply.status == 200 && reply.body.contains(&format!(" of {version}\n")), "{reply:?}");
}

/// Waits until the model has this many tasks left, all ready and on this many nodes. Returns them.
#[track_caller]
fn expect_ready_tasks(cluster: &Cluster, model: &str, count: usize, nodes: usize) -> Vec<Value> {
    eventually(|| {
        let mut tasks = cluster.json(&format!("show {model}"))["tasks"].as_array().unwrap().clone();
        tasks.retain(|task| task["state"] != "ended");
        let used: BTreeSet<_> = tasks.iter().map(|task| task["node"].as_str()).collect();
        let are_ready = tasks.iter().all(|task| task["replica"]["state"] == "ready");
        if are_ready && (tasks.len(), used.len()) == (count, nodes) { Ok(tasks) } else { Err(format!("{tasks:?}")) }
    })
}

#[test]
fn models_take_turns_on_one_gpu() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let flags = "--min-gpu 0 --max-gpu 1 --ready /health --max-wait 2m";
    cluster.script(&format!("serve first {flags} --target-concurrency 4 --wait"), &server("one"));
    cluster.script(&format!("serve second {flags}"), &server("two"));
    for (model, version, other) in [("second", "two", "first"), ("first", "one", "second")] {
        assert_answers(&cluster, model, version);
        cluster.expect(other, json!({"state": "running", "gpus": 0}));
    }
}

#[test]
fn a_request_wakes_a_model_on_gpus_that_training_waits_for_and_training_takes_them_back() {
    let mut cluster = Cluster::unstarted();
    fs::write(cluster.path("policy.toml"), "[scheduling]\ngrow_delay = \"1h\"\n").unwrap();
    cluster.start(cluster.up_command("--simulate nodes=2,gpus=2"));
    let small = cluster.script("submit -g 1", &until_exists("done"));
    cluster.expect(&small, json!({"state": "running"}));
    let large = cluster.script("submit -N 2 -g 2", &idle("large"));
    cluster.script("serve m --min-gpu 0 --max-gpu 3 --ready /health --max-wait 2m", &server("one"));
    assert!(cluster.neap("why m").contains("a waiting training job could use"));

    assert_answers(&cluster, "m", "one");
    expect_ready_tasks(&cluster, "m", 1, 1);
    cluster.touch("done");
    cluster.expect(&large, json!({"state": "running", "gpus": 4}));
    cluster.expect("m", json!({"state": "running", "gpus": 0}));
}

#[test]
fn a_minimum_is_spread_from_a_job_file_and_again_by_an_update() {
    let cluster = Cluster::simulated("nodes=2,gpus=4");
    fs::write(cluster.path("m.toml"), "name = 'm'\nmin_gpu = 2\nspread = true\nready = '/health'\n").unwrap();
    cluster.script("serve -f m.toml", &server("one"));
    expect_ready_tasks(&cluster, "m", 2, 2);
    assert!(cluster.neap("show m").contains("its minimum, over as many nodes as have room"));

    cluster.neap("drain sim-2");
    expect_ready_tasks(&cluster, "m", 2, 1);
    assert!(cluster.neap("why m").contains("sim-1 has 2 replicas of its minimum"));
    cluster.neap("update m --no-spread");
    cluster.neap("undrain sim-2");
    assert_eq!(cluster.json("show m")["serving"].get("spread"), None);
    expect_ready_tasks(&cluster, "m", 2, 1);
    cluster.neap("update m --spread");
    expect_ready_tasks(&cluster, "m", 2, 2);
}

#[test]
fn a_replica_that_spans_nodes_is_started_restarted_and_squeezed_whole() {
    let cluster = Cluster::simulated("nodes=2,gpus=2");
    let script = format!(
        "echo $$ $NEAP_REPLICA $NODE_RANK $NEAP_NODES $MASTER_ADDR $MASTER_PORT >> rank$NEAP_RANK.$NEAP_ATTEMPT
         echo this is rank $NEAP_RANK
         if [ $NEAP_RANK = 0 ]; then {}; else exec sleep 600; fi",
        server("one")
    );
    cluster.script("serve m -N 2 -g 2 --min-gpu 0 --max-gpu 4 --ready /health --wait", &script);
    let started = |attempt: &Value| {
        let ranks = [0, 1].map(|rank| cluster.lines(&format!("rank{rank}.{attempt}"), 1).remove(0));
        let [first, second] = [0, 1].map(|rank| ranks[rank].split(' ').collect::<Vec<_>>());
        assert_eq!((&first[1..4], &second[1..4]), (&["0", "0", "2"][..], &["0", "1", "2"][..]));
        assert_eq!((first.len(), &first[4..]), (6, &second[4..]), "the ranks have different masters");
        [first[0], second[0]].map(|pid| pid.parse::<u32>().unwrap())
    };
    let tasks = expect_ready_tasks(&cluster, "m", 2, 2);
    let [first, second] = started(&tasks[0]["attempt"]);
    cluster.expect("m", json!({"replicas": 1, "gpus": 4}));
    assert!(cluster.neap("show m").contains("0 to 1 replica of 2 nodes with 2 GPUs"));
    cluster.await_output("logs m", "this is rank 1");
    assert_answers(&cluster, "m", "one");

    signal(second, Signal::SIGKILL);
    await_death(first);
    let tasks = expect_ready_tasks(&cluster, "m", 2, 2);
    let restarted = started(&tasks[0]["attempt"]);
    assert!(!restarted.contains(&first) && !restarted.contains(&second));
    assert_answers(&cluster, "m", "one");

    let training = cluster.script("submit -g 1", &idle("training"));
    cluster.expect(&training, json!({"state": "running"}));
    restarted.into_iter().for_each(await_death);
    cluster.expect("m", json!({"replicas": 0, "gpus": 0}));
}
