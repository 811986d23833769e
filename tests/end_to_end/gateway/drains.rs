//! Taking a GPU back from a replica that is serving.

use nix::sys::signal::Signal;
use serde_json::json;

use super::client::ClientLoad;
use super::live;
use crate::cluster::{Cluster, eventually, idle};
use crate::site::Site;

#[test]
fn squeezes_scale_downs_and_a_pause_drop_no_request() {
    let cluster = Cluster::simulated("nodes=2,gpus=2");
    cluster.serve("m", "--min-gpu 1 --max-gpu 4 --ready /health", 4);
    cluster.gateway_client().await_status("/m/who", 200);
    let load = ClientLoad::start(&cluster.gateway_client(), "m", 8);
    for flags in ["-g 2", "-N 2 -g 1"] {
        let training = cluster.script(&format!("submit {flags}"), "exec sleep 600");
        cluster.expect(&training, json!({"state": "running"}));
        cluster.neap(&format!("cancel {training}"));
        cluster.expect_ready("m", 4);
        load.await_more();
    }
    cluster.neap("scale m --max-gpu 1");
    cluster.expect("m", json!({"gpus": 1}));
    cluster.neap("pause m");
    cluster.expect("m", json!({"state": "paused"}));
    cluster.neap("resume m");
    load.assert_none_failed();
}

#[test]
fn a_busy_replica_keeps_its_gpu_until_its_requests_end_and_with_no_drain_they_fail() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let front = cluster.gateway_client();
    cluster.serve("m", "--min-gpu 0 --max-gpu 1 --drain 5m", 1);
    front.await_status("/m/who", 200);
    let (stream, _) = front.hold("m", "go");
    let training = cluster.script("submit -g 1", &idle("training"));
    cluster.expect_replicas("m", "/replica/state", &["draining"]);
    cluster.expect_replicas("m", "/replica/requests", &["1"]);
    assert_eq!(cluster.json(&format!("show {training}"))["state"], "starting");
    cluster.touch("go");
    assert!(stream.finish().is_whole_stream());
    cluster.pids("training", 1);

    for drain in ["0s", "1s"] {
        cluster.neap(&format!("update m --drain {drain}"));
        cluster.neap(&format!("cancel {}", cluster.json("jobs")[1]["id"]));
        let (stream, _) = front.hold("m", "never");
        cluster.script("submit -g 1", "exec sleep 600");
        assert!(!stream.finish().is_whole_stream(), "with --drain {drain}");
    }
}

#[test]
fn the_unready_and_the_idle_are_taken_first_and_add_no_delay() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    let front = cluster.gateway_client();
    cluster.serve("m", "--min-gpu 1 --max-gpu 3 --ready /health --drain 5m --unready-limit 1h", 3);
    cluster.touch("unready.1");
    front.await_replicas("m", &["0", "2"]);
    // The busy replica is the newest and is surplus, while the minimum replica is idle.
    let (stream, _) =
        eventually(|| Some(front.hold("m", "go")).filter(|(_, replica)| replica == "2").ok_or(String::new()));
    cluster.expect_that("m", |job| live(job).map(|task| &task["replica"]["requests"]).eq(&[0, 0, 1]));

    for (file, left) in [("first", &["0", "2"][..]), ("second", &["2"])] {
        cluster.script("submit -g 1", &idle(file));
        cluster.pids(file, 1);
        cluster.expect_replicas("m", "/index", left);
    }
    cluster.touch("go");
    assert!(stream.finish().is_whole_stream());
}

#[test]
fn a_drained_node_hands_its_replicas_over_new_before_old() {
    let cluster = Cluster::simulated("nodes=2,gpus=2");
    cluster.serve("m", "--min-gpu 2 --ready /health --max-wait 0s", 2);
    cluster.gateway_client().await_status("/m/who", 200);
    let load = ClientLoad::start(&cluster.gateway_client(), "m", 4);
    ["unready.2", "unready.3"].into_iter().for_each(|file| cluster.touch(file));
    cluster.neap("drain sim-1");
    cluster.expect_replicas("m", "/replica/state", &["loading", "loading", "ready", "ready"]);
    load.await_more();
    ["unready.2", "unready.3"].into_iter().for_each(|file| cluster.remove(file));
    cluster.expect_replicas("m", "/node", &["sim-2", "sim-2"]);
    load.assert_none_failed();
}

#[test]
fn every_gateway_must_agree_and_a_dead_one_holds_a_gpu_only_for_the_drain() {
    let mut site = Site::running(1, "");
    site.set_scheduling("");
    let (first, second) = (site.open("g1"), site.open("g2"));
    site.serve("m", "-g 2 --min-gpu 0 --max-gpu 2 --public --drain 5m", 1);
    first.await_status("/m/who", 200);
    second.await_status("/m/who", 200);
    let (stream, _) = second.hold("m", "go");
    let training = site.script("submit -g 2", &idle("first"));
    site.expect_replicas("m", "/replica/state", &["draining"]);

    // A gateway that reported a request and then fell silent may still be serving it, so the drain goes on.
    site.signal("g2", Signal::SIGSTOP);
    site.await_text("c1.log", "the gateway g2 has fallen silent");
    site.expect_replicas("m", "/replica/requests", &["0"]);
    site.signal("g2", Signal::SIGCONT);
    site.expect_replicas("m", "/replica/requests", &["1"]);

    // A gateway that is told to stop finishes its requests, and the drain still waits for them.
    site.signal("g2", Signal::SIGTERM);
    eventually(|| std::net::TcpStream::connect(&second.address).err().ok_or("it still listens".to_owned()));
    site.expect_replicas("m", "/replica/requests", &["1"]);
    site.touch("go");
    assert!(stream.finish().is_whole_stream());
    site.pids("first", 1);
    eventually(|| site.has_ended("g2").then_some(()).ok_or("it has not stopped".to_owned()));
    eventually(|| Some(site.neap("gateways")).filter(|listed| listed.contains("g2")).map_or(Ok(()), Err));

    // This coordinator would wait an hour for a silent gateway, so only the drain's deadline can free the GPU.
    site.kill("c1");
    site.edit("c1.toml", "'4s'", "'1h'");
    site.start("c1");
    site.expect_leader();
    site.neap("update m --drain 1s");
    site.neap(&format!("cancel {training}"));
    site.expect_ready("m", 1);
    site.signal("g1", Signal::SIGSTOP);
    site.script("submit -g 2", &idle("second"));
    site.pids("second", 1);
}
