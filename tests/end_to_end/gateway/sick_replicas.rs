//! Replicas and versions that pass their health check, and do not work.

use std::sync::atomic::{AtomicBool, Ordering};

use model_stand_in::Server;
use serde_json::json;

use super::client::GatewayClient;
use super::model_servers::{chat, unstreamed, with};
use crate::cluster::{Cluster, eventually, is_alive, succeed};

/// Sends requests, every one of which version `one` must answer, until the condition holds.
#[track_caller]
fn ask_until(front: &GatewayClient, is_over: impl Fn() -> bool) {
    eventually(|| {
        for request in [chat("a"), unstreamed(with(chat("b"), json!({"max_tokens": 4})))] {
            front.ask(&request).finish().assert_whole(&request, "one", Server::Vllm);
        }
        is_over().then_some(()).ok_or("nothing has been done about it".to_owned())
    });
}

#[test]
fn a_replica_that_answers_with_errors_fails_no_request_and_is_restarted() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    let front = cluster.serve_model("--min-gpu 3", "vllm", 3);
    let pids = cluster.await_serving(&front, 3);
    for (pid, fault, reason) in
        [(pids[0], "error", "to a test request"), (pids[1], "real-error", "other replicas answered")]
    {
        cluster.set_fault(pid, fault);
        ask_until(&front, || !is_alive(pid));
        cluster
            .expect_that("m", |job| [&job["message"], &job["tasks"]].iter().all(|at| at.to_string().contains(reason)));
    }
    assert!(cluster.await_serving(&front, 3).contains(&pids[2]));
}

#[test]
fn bad_requests_restart_nothing_and_an_only_replica_whose_engine_is_dead_is_restarted() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.serve_model("--max-gpu 2", "vllm", 2);
    let pids = cluster.await_serving(&front, 2);
    // A replica that is restarted meanwhile shows that the gateway has had time to judge both.
    cluster.set_fault(pids[0], "error");
    eventually(|| {
        let refused = front.ask(&chat("bad")).finish();
        assert_eq!((refused.status, &refused.json()["error"]["message"]), (500, &json!("the engine is dead")));
        (!is_alive(pids[0])).then_some(()).ok_or("it lives".to_owned())
    });
    assert!(cluster.await_serving(&front, 2).contains(&pids[1]));

    cluster.neap("scale m --max-gpu 1");
    let only = cluster.await_serving(&front, 1)[0];
    cluster.set_fault(only, "error");
    assert_eq!(front.ask(&chat("a")).finish().status, 500);
    crate::cluster::await_death(only);
    ask_until(&front, || true);
}

#[test]
fn a_replica_that_hangs_is_restarted_and_one_with_a_slow_reply_is_not() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.serve_model("--min-gpu 2 --ready /health --unready-limit 5s --drain 5m", "vllm", 2);
    let pids = cluster.await_serving(&front, 2);
    let (slow, well) = cluster.hold_reply(&front, &chat("slow"));
    let hung = pids.into_iter().find(|&pid| pid != well).unwrap();
    cluster.set_fault(hung, "hang");
    front.ask(&chat("a")).finish().assert_whole(&chat("a"), "one", Server::Vllm);
    assert_eq!(cluster.generations("a")[0].pid, hung);
    cluster.expect_that("m", |job| job["message"].to_string().contains("no progress"));
    cluster.touch("go.slow");
    slow.finish().assert_whole(&chat("slow"), "one", Server::Vllm);
    assert!(cluster.await_serving(&front, 2).contains(&well));
}

#[test]
fn a_version_that_fails_requests_is_called_off_and_no_client_notices() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    let front = cluster.serve_model("--min-gpu 2 --ready /health", "vllm", 2);
    let old = cluster.await_serving(&front, 2);
    let is_called_off = || cluster.json("show m")["serving"]["rollout"]["state"] == "stopped";
    for fault in ["die", "error"] {
        cluster.set_fault("two", fault);
        succeed(cluster.with_replica("update m", "two vllm m"));
        eventually(|| is_called_off().then_some(()).ok_or(format!("it goes on, with {fault} and no client")));
        cluster.expect_replicas("m", "/id", &["1", "2"]);
    }
    for (fault, names) in [("real-die", "m"), ("real-error", "m"), ("", "misnamed")] {
        cluster.set_fault("two", fault);
        let is_begun = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| ask_until(&front, || is_begun.load(Ordering::Relaxed)));
            ask_until(&front, || true);
            succeed(cluster.with_replica("update m", &format!("two vllm {names}")));
            scope.spawn(|| ask_until(&front, is_called_off));
            is_begun.store(true, Ordering::Relaxed);
        });
        cluster.expect_replicas("m", "/id", &["1", "2"]);
    }
    assert_eq!(cluster.await_serving(&front, 2), old);
}

#[test]
fn versions_that_came_while_nobody_called_are_taken_back_if_they_fail_requests() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    succeed(cluster.with_replica("serve m --min-gpu 2 --ready /health --wait", "one vllm m"));
    for (version, fault) in [("two", "real-error"), ("three", "real-die")] {
        cluster.set_fault(version, fault);
        succeed(cluster.with_replica("update m --wait", &format!("{version} vllm m")));
    }
    let front = cluster.gateway_client();
    eventually(|| {
        Some(front.ask(&chat("a")).finish()).filter(|reply| reply.status == 200).ok_or("it fails".to_owned())
    });
    let job = cluster.expect_replicas("m", "/replica/version", &["1", "1"]);
    assert_eq!(job["command"][1], "one");
    assert!(job["serving"]["rollout"]["message"].as_str().unwrap().contains("so version 1 is back"));
    ask_until(&front, || true);
}

#[test]
fn one_request_that_kills_replicas_takes_no_version_back() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    succeed(cluster.with_replica("serve m --min-gpu 3 --ready /health --wait", "two vllm m"));
    succeed(cluster.with_replica("update m --wait", "one vllm m"));
    let front = cluster.gateway_client();
    front.ask(&chat("poison")).finish().assert_refused(502, "replica_failed");
    cluster.expect_replicas("m", "/replica/state", &["ready"; 3]);
    ask_until(&front, || true);
    assert_eq!(cluster.json("show m")["serving"]["version"], 2);
}

#[test]
fn a_version_that_answers_no_request_fails_its_trial() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.serve_model("--ready /health --unready-limit 5s", "vllm", 1);
    cluster.set_fault("two", "real-hang");
    ask_until(&front, || true);
    std::thread::scope(|scope| {
        scope.spawn(|| ask_until(&front, || cluster.json("show m")["serving"]["rollout"]["state"] == "stopped"));
        succeed(cluster.with_replica("update m", "two vllm m"));
    });
    assert!(cluster.neap("show m").contains("sent nothing for its first requests"));
}
