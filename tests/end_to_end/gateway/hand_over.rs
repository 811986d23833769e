//! Replies that outlast their replicas.

use model_stand_in::Server;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::model_servers::{chat, unstreamed, with};
use crate::cluster::{Cluster, await_death, idle, signal, succeed};

fn each_kind_of_request() -> [Value; 5] {
    let completion = |user| with(chat(user), json!({"messages": null, "prompt": "Once"}));
    [
        chat("a"),
        unstreamed(chat("b")),
        with(completion("c"), json!({"max_tokens": null, "stream_options": null})),
        unstreamed(completion("d")),
        unstreamed(with(chat("e"), json!({"tools": [{}]}))),
    ]
}

#[test]
fn a_squeeze_waits_for_no_reply_and_each_waits_for_the_next_replica() {
    for (name, server) in [("vllm", Server::Vllm), ("llama", Server::Llama)] {
        let cluster = Cluster::simulated("nodes=1,gpus=1");
        let front = cluster.serve_model("--min-gpu 0 --max-gpu 1 --drain 5m --max-wait 5m", name, 1);
        let requests = each_kind_of_request();
        let held = requests.each_ref().map(|request| cluster.hold_reply(&front, request).0);
        let training = cluster.script("submit -g 1", &idle("training"));
        cluster.pids("training", 1);
        cluster.neap(&format!("cancel {training}"));
        for (pending, request) in held.into_iter().zip(&requests) {
            pending.finish().assert_whole(request, "one", server);
        }
    }
}

#[test]
fn a_crash_cuts_no_reply_and_a_request_that_kills_replicas_gets_three() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    let front = cluster.serve_model("--min-gpu 4", "vllm", 4);
    for request in each_kind_of_request() {
        let (pending, pid) = cluster.hold_reply(&front, &request);
        signal(pid, Signal::SIGKILL);
        pending.finish().assert_whole(&request, "one", Server::Vllm);
    }
    cluster.await_serving(&front, 4);
    let refused = front.ask(&chat("poison")).finish();
    refused.assert_refused(502, "replica_failed");
    assert!(refused.head.contains("x-should-retry: false"));
    assert_eq!(cluster.generations("poison").len(), 3);
}

#[test]
fn a_reply_that_cannot_be_continued_drains_and_if_it_is_cut_it_says_so() {
    for (name, server, more) in [("deaf", Server::Deaf, json!({})), ("vllm", Server::Vllm, json!({"tools": [{}]}))] {
        let cluster = Cluster::simulated("nodes=1,gpus=2");
        let front = cluster.serve_model("--min-gpu 0 --max-gpu 2 --drain 5m", name, 2);
        let (crashed, pid) = cluster.hold_reply(&front, &with(chat("a"), more.clone()));
        signal(pid, Signal::SIGKILL);
        crashed.finish().assert_cut("no other can continue this kind of reply");

        cluster.expect_that("m", |job| job["serving"]["can_continue"] == (name == "vllm"));
        let request = with(chat("b"), more);
        let (drained, _) = cluster.hold_reply(&front, &request);
        let training = cluster.script("submit -g 2", &idle("training"));
        cluster.expect_replicas("m", "/replica/state", &["draining"]);
        cluster.expect(&training, json!({"state": "starting"}));
        cluster.touch("go.b");
        drained.finish().assert_whole(&request, "one", server);
        cluster.pids("training", 1);
    }
}

#[test]
fn a_reply_never_joins_two_versions() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.serve_model("--drain 5m --max-wait 1h", "vllm", 1);
    let requests = [chat("drained"), chat("crashed"), unstreamed(chat("unsent"))];
    let [(drained, pid), (crashed, _), (unsent, _)] = requests.each_ref().map(|each| cluster.hold_reply(&front, each));
    succeed(cluster.with_replica("update m", "two vllm m"));
    cluster.expect_replicas("m", "/replica/state", &["draining", "ready"]);
    cluster.touch("go.drained");
    drained.finish().assert_whole(&requests[0], "one", Server::Vllm);
    signal(pid, Signal::SIGKILL);
    unsent.finish().assert_whole(&requests[2], "two", Server::Vllm);
    crashed.finish().assert_cut("has been updated");
    assert!(cluster.generations("crashed").iter().all(|each| each.version == "one"));
}

#[test]
fn a_model_that_is_paused_or_cancelled_finishes_its_replies() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.serve_model("--min-gpu 2 --drain 5m", "vllm", 2);
    for command in ["pause", "cancel"] {
        let (pending, pid) = cluster.hold_reply(&front, &chat(command));
        cluster.neap(&format!("{command} m"));
        cluster.expect_replicas("m", "/replica/state", &["draining"]);
        cluster.touch(&format!("go.{command}"));
        pending.finish().assert_whole(&chat(command), "one", Server::Vllm);
        await_death(pid);
        if command == "pause" {
            cluster.expect("m", json!({"state": "paused"}));
            cluster.neap("resume m");
        }
    }
}

#[test]
fn without_hand_over_a_server_gets_only_its_clients_requests_and_each_once() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    cluster.set_fault("one", "die");
    succeed(cluster.with_replica("serve m --min-gpu 2 --no-hand-over", "one vllm m listed"));
    let front = cluster.gateway_client();
    front.await_status("/v1/models/listed", 200);
    cluster.expect_ready("m", 2);
    cluster.remove("fault.one");
    front.ask(&chat("a")).finish().assert_whole(&chat("a"), "one", Server::Vllm);
    cluster.expect_replicas("m", "/attempt", &["1", "1"]);
    front.ask(&chat("poison")).finish().assert_refused(502, "replica_failed");
    assert_eq!(cluster.generations("poison").len(), 1);
}
