//! Starting and stopping a local cluster with `neap up`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Cluster, assert_fails, await_death, idle, is_alive};
use crate::programs::write_script;

#[test]
fn stopping_ends_every_job_and_the_next_up_finds_them_queued() {
    let mut cluster = Cluster::simulated("nodes=1,gpus=4");
    let training = cluster.script("submit -g 2 --grace 5m", &format!("trap '' TERM; {}", idle("pids")));
    let model = cluster.script("serve model -g 2", &idle("pids"));
    let mut pids = cluster.pids("pids", 2);
    pids.extend(["nats", "coordinator", "sim-1"].map(|service| cluster.service(service)));
    assert_eq!(cluster.stop(Signal::SIGINT), Some(0));
    assert!(!pids.into_iter().any(is_alive));
    assert_fails(cluster.attempt("jobs"), 3, &["no coordinator", "neap up"]);

    cluster.start(cluster.up_command("--simulate nodes=1,gpus=1"));
    [&training, &model].into_iter().for_each(|job| _ = cluster.expect(job, json!({"state": "queued"})));
    cluster.stop(Signal::SIGTERM);
    cluster.start(cluster.up_command("--simulate nodes=1,gpus=4"));
    [&training, &model].into_iter().for_each(|job| _ = cluster.expect(job, json!({"state": "running", "attempt": 2})));
}

#[test]
fn nothing_outlives_an_up_that_is_killed() {
    let mut cluster = Cluster::simulated("nodes=1");
    let job = cluster.script("submit", &idle("pids"));
    let mut pids = cluster.pids("pids", 1);
    pids.extend(["nats", "coordinator", "sim-1"].map(|service| cluster.service(service)));
    cluster.stop(Signal::SIGKILL);
    cluster.start(cluster.up_command("--simulate nodes=1"));
    pids.into_iter().for_each(await_death);
    cluster.expect(&job, json!({"state": "running", "attempt": 2}));
}

#[test]
fn the_nodes_of_an_earlier_up_do_not_pass_for_room() {
    let mut cluster = Cluster::simulated("nodes=2");
    cluster.neap("run -N 2 -- true");
    cluster.stop(Signal::SIGTERM);
    cluster.start(cluster.up_command("--simulate nodes=1"));
    assert_fails(cluster.attempt("submit -N 2 -- true"), 1, &["needs 2 nodes", "has 1"]);
    assert_eq!(cluster.json("nodes").as_array().unwrap().len(), 1);
}

#[test]
fn simulated_nodes_fill_in_the_order_of_their_numbers() {
    let cluster = Cluster::simulated("nodes=12,gpus=1");
    let job = cluster.json(&format!("show {}", cluster.neap("submit -N 12 -- true")));
    let nodes: Vec<&str> = job["tasks"].as_array().unwrap().iter().filter_map(|task| task["node"].as_str()).collect();
    assert_eq!(nodes, (1..=12).map(|number| format!("sim-{number}")).collect::<Vec<_>>());
}

#[test]
fn a_second_agent_with_the_same_name_is_refused() {
    let cluster = Cluster::simulated("nodes=1");
    fs::write(cluster.path("twin.toml"), cluster.read("state/sim-1.toml").replace("nodes/sim-1", "nodes/twin"))
        .unwrap();
    assert_fails(cluster.attempt("agent --config twin.toml"), 1, &["another agent is already called sim-1"]);
}

#[test]
fn the_folder_is_private_and_takes_one_up() {
    let mut cluster = Cluster::unstarted();
    fs::create_dir(cluster.path("state")).unwrap();
    fs::set_permissions(cluster.path("state"), Permissions::from_mode(0o755)).unwrap();
    cluster.touch("state/thesis.tex");
    assert_fails(cluster.up_command("").output().unwrap(), 1, &["holds other files"]);
    fs::remove_file(cluster.path("state/thesis.tex")).unwrap();

    cluster.start(cluster.up_command("--simulate nodes=1 --simulate nodes=1,gpus=2,model=A100"));
    assert_eq!(cluster.path("state").metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_fails(cluster.up_command("").output().unwrap(), 1, &["already running"]);
    assert_eq!(cluster.script("run -g 1 --gpu-model a100", "echo $NEAP_NODE"), "sim-2");
}

#[test]
fn an_absent_or_old_nats_server_is_named_with_the_remedy() {
    let cluster = Cluster::unstarted();
    let up_with = |server| cluster.up_command("").env("NEAP_NATS_SERVER", cluster.path(server)).output().unwrap();
    assert_fails(up_with("absent"), 1, &["absent", "No such file", "neap get-nats-server"]);
    write_script(&cluster.path("old"), "echo nats-server: v2.9.10");
    assert_fails(up_with("old"), 1, &["2.9.10 is too old", "2.10.23", "neap get-nats-server"]);
}

#[test]
fn bad_options_start_nothing() {
    let cluster = Cluster::unstarted();
    assert_fails(cluster.up_command("--simulate nodes=1,gpu=2").output().unwrap(), 2, &["did you mean `gpus`?"]);
    assert_fails(cluster.up_command("--simulate gpus=65").output().unwrap(), 2, &["from 0 to 64"]);
    fs::write(cluster.path("policy.toml"), "[defaults]\nmax_gpus = -1").unwrap();
    assert_fails(cluster.up_command("").output().unwrap(), 1, &["line 2"]);
    assert!(!cluster.path("state").exists());
}
