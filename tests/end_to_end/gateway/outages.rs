//! Serving while other parts are down.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::json;

use super::client::ClientLoad;
use super::live;
use crate::cluster::{await_death, idle, signal};
use crate::site::Site;

#[test]
fn killing_the_coordinator_nats_or_an_agent_drops_no_request() {
    let mut site = Site::running(1, "");
    site.set_scheduling("");
    let front = site.open("g1");
    site.serve("m", "--max-gpu 2 --public --ready /health --max-wait 0s --drain 5m", 2);
    front.await_replicas("m", &["0", "1"]);
    let load = ClientLoad::start(&front, "m", 4);
    for service in ["c1", "nats1", "n1"] {
        site.kill(service);
        if service == "n1" {
            site.expect_node("n1", "silent", "");
        }
        load.await_more();
        site.start(service);
        site.expect_node("n1", "ready", "");
        site.expect_ready("m", 2);
    }

    // A restarted coordinator continues a drain, and does not assume that it has finished.
    let mut streams = vec![front.hold("m", "go")];
    while streams.iter().all(|(_, replica)| *replica == streams[0].1) {
        streams.push(front.hold("m", "go"));
    }
    let training = site.script("submit -g 1", &idle("training"));
    site.kill("c1");
    load.await_more();
    site.start("c1");
    site.expect_replicas("m", "/replica/state", &["draining", "ready"]);
    load.await_more();
    site.expect(&training, json!({"state": "starting"}));
    site.touch("go");
    assert!(streams.into_iter().all(|(stream, _)| stream.finish().is_whole_stream()));
    site.pids("training", 1);
    load.assert_none_failed();
}

#[test]
fn alone_the_gateway_retries_what_no_replica_has_received_and_nothing_else() {
    let mut site = Site::running(1, "");
    let front = site.open("g1");
    let script = format!("echo $$ > pid.$NEAP_REPLICA; exec {} one", super::replica_program().display());
    site.script("serve m -g 0 --min-replicas 4 --public --ready /health --max-wait 0s --wait", &script);
    front.await_replicas("m", &["0", "1", "2", "3"]);
    let job = site.json("show m");
    let port = live(&job).find(|task| task["index"] == 0).unwrap()["port"].as_u64().unwrap() as u16;

    // With the coordinator down, the gateway learns of an unready replica from the agent's own reports.
    site.kill("c1");
    site.touch("unready.3");
    front.await_replicas("m", &["0", "1", "2"]);

    site.kill("nats1");
    let pid = site.pids("pid.0", 1)[0];
    signal(pid, Signal::SIGKILL);
    await_death(pid);
    site.await_text("g1.log", "lost the connection to NATS");
    front.await_replicas("m", &["1", "2"]);
    assert!(site.read("g1.log").contains(&format!("cannot reach the replica of m at 127.0.0.1:{port}")));
    let stranger = TcpListener::bind(("127.0.0.1", port)).unwrap();
    assert!((0..20).all(|_| front.post("/m/who", "body").body.contains("4 bytes")));
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.accept().is_err());

    front.post("/m/die", "").assert_refused(502, "replica_failed");
    assert_eq!(site.read("requests").matches("/die").count(), 1);

    site.start("g2");
    site.await_text("g2.log", "is serving");
    let late = super::GatewayClient::at(&format!("http://{}", front.address.replace("7411", "7412")), "");
    late.get("/health").assert_refused(503, "gateway_unavailable");
}
