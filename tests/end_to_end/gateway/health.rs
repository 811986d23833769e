//! Which replicas get requests, and which are restarted.

use std::net::TcpListener;
use std::process::Stdio;

use serde_json::json;

use super::live;
use crate::cluster::{Cluster, Spawned, assert_fails, eventually, idle, is_alive, succeed};
use crate::site::Site;

#[test]
fn a_replica_gets_requests_only_while_it_is_ready_and_serve_waits_for_that() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.gateway_client();
    cluster.touch("loading.one");
    let mut serve = cluster.with_replica("serve m --min-gpu 2 --ready /health --unready-limit 1h --wait", "one");
    serve.stdout(Stdio::null()).stderr(std::fs::File::create(cluster.path("progress")).unwrap());
    let mut serve = Spawned(serve.spawn().unwrap());
    cluster.await_text("progress", "replica 1 of version 1 on sim-1 (simulated) is loading (GET /health answered 503)");
    front.await_status("/v1/models/m", 200);
    let early = front.begin("/m/who");
    assert!(serve.0.try_wait().unwrap().is_none());
    cluster.remove("loading.one");
    assert_eq!(early.finish().status, 200);
    assert!(serve.0.wait().unwrap().success());
    assert!(cluster.read("progress").contains(&format!("m is ready at http://{}/m, with a token", front.address)));

    cluster.touch("unready.0");
    cluster.expect_replicas("m", "/replica/state", &["ready", "unready"]);
    front.await_replicas("m", &["1"]);
    let shown = cluster.neap("show m");
    let row = shown.lines().find(|line| line.contains("unready  ")).unwrap();
    assert!(row.contains("sim-1 (simulated)  0") && row.ends_with("GET /health answered 503"), "{shown}");
    assert!(cluster.neap("why m").contains("replica 0 on sim-1 is not ready: GET /health answered 503"));
    cluster.remove("unready.0");
    front.await_replicas("m", &["0", "1"]);
    cluster.expect_replicas("m", "/attempt", &["1", "1"]);
}

#[test]
fn a_replica_that_stops_answering_or_never_starts_to_is_restarted_and_a_worker_is_not() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    cluster.script("serve worker --startup-limit 1s --unready-limit 1s", &idle("worker"));
    let script = format!("echo $$ >> pids; exec {} one", super::replica_program().display());
    cluster.script("serve m --ready /health --unready-limit 1s --grace 1s --wait", &script);
    crate::cluster::signal(cluster.pids("pids", 1)[0], nix::sys::signal::Signal::SIGSTOP);

    let never = cluster.with_script("serve never --ready /health --startup-limit 1s --wait", "exec sleep 600").output();
    assert_fails(
        never.unwrap(),
        1,
        &["never is not starting", "after 1s without being ready (--startup-limit)", "does not listen"],
    );

    let job = cluster.expect_that("m", |job| job["tasks"][1]["replica"]["state"] == "ready");
    let error = "stopped after 1s without being ready (--unready-limit): it did not answer within 5s";
    assert_eq!(job["tasks"][0]["replica"]["last_error"], error);
    assert_eq!(cluster.gateway_client().get("/m/who").status, 200);
    assert!(cluster.neap("show worker").contains("0 ready; none has listened on its $PORT"));
    assert!(is_alive(cluster.pids("worker", 1)[0]));
    assert_eq!(
        cluster.json("show worker")["tasks"][0]["replica"],
        json!({"state": "running", "version": 1, "requests": 0, "last_error": null})
    );
}

#[test]
fn one_slow_health_check_leaves_a_replica_ready() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    // With these limits, a replica that was unready for a moment would be restarted.
    cluster.serve("m", "--ready /health --unready-limit 1s", 1);
    for _ in 0..2 {
        cluster.touch("slow.0");
        cluster.await_text("left.slow.0", "left");
        cluster.remove("left.slow.0");
    }
    cluster.expect_replicas("m", "/replica/last_error", &["null"]);
    cluster.expect_replicas("m", "/attempt", &["1"]);
}

#[test]
fn a_port_that_a_stranger_holds_is_never_routed_to() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.script("serve m --max-wait 0s", "echo $PORT > port; exec sleep 600");
    let stranger = TcpListener::bind(("127.0.0.1", cluster.pids("port", 1)[0] as u16)).unwrap();
    let job = cluster.expect_that("m", |job| job["tasks"][0]["replica"]["last_error"].is_string());
    assert!(
        job["tasks"][0]["replica"]["last_error"].as_str().unwrap().starts_with("a program outside the job listens")
    );
    cluster.gateway_client().get("/m/who").assert_refused(503, "no_replica");
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.accept().is_err());
}

#[test]
fn a_server_on_the_wrong_address_is_told_so() {
    let mut site = Site::running(0, "");
    site.edit("n1.toml", "'127.0.0.1'", "'127.0.0.2'");
    site.join("n1");
    succeed(site.with_replica("serve m", "one"));
    site.expect_that("m", |job| {
        live(job).any(|task| task["replica"]["last_error"].to_string().contains("listen on 0.0.0.0"))
    });
}

#[test]
fn requests_wait_in_a_bounded_queue_and_then_get_503() {
    let mut site = Site::running(1, "");
    site.configure("g1", "queue_length = 2");
    let front = site.open("g1");
    site.touch("loading.one");
    site.serve("brief", "--public --ready /health --max-wait 200ms", 0);
    site.serve("m", "--public --ready /health", 0);
    front.await_status("/v1/models/m", 200);
    front.get("/brief/who").assert_refused(503, "no_replica");
    site.neap("pause brief");
    eventually(|| Some(front.get("/brief/who").body).filter(|said| !said.contains("is paused")).map_or(Ok(()), Err));

    let mut sent: Vec<_> = (0..3).map(|_| front.begin("/m/who")).collect();
    sent.iter().for_each(|each| each.stream.set_nonblocking(true).unwrap());
    let refused = eventually(|| {
        sent.iter().position(|each| each.stream.peek(&mut [0]).is_ok()).ok_or("all three wait".to_owned())
    });
    sent.iter().for_each(|each| each.stream.set_nonblocking(false).unwrap());
    sent.remove(refused).finish().assert_refused(503, "queue_full");
    site.remove("loading.one");
    assert!(sent.into_iter().all(|each| each.finish().status == 200));
}
