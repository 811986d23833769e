//! The messages that travel over NATS, as a separate NATS client sees them.

use std::io::Write;
use std::process::{Output, Stdio};
use std::time::Duration;

use async_nats::{Client, ConnectOptions, Subscriber};
use futures_util::StreamExt;
use neap_protocol::codec;
use serde_json::{Value, json};

use crate::cluster::{Cluster, assert_fails, idle, is_alive};

fn nats_url(cluster: &Cluster) -> String {
    let config: toml::Table = cluster.read("state/coordinator.toml").parse().unwrap();
    config["nats"]["url"].as_str().unwrap().to_owned()
}

async fn connect(cluster: &Cluster) -> Client {
    ConnectOptions::with_token(cluster.read("state/nats.token")).connect(nats_url(cluster)).await.unwrap()
}

/// Returns once the server has acted on all that was sent before.
async fn sync(nats: &Client) {
    assert!(nats.request("nobody.listens", "".into()).await.is_err());
}

fn decode(cluster: &Cluster, bytes: &[u8]) -> Output {
    let mut decode = cluster.command("decode");
    let mut child = decode.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(bytes).unwrap();
    child.wait_with_output().unwrap()
}

/// Waits for a message that has a value at the JSON `pointer` after `neap decode`, and returns that value.
async fn next_with(cluster: &Cluster, messages: &mut Subscriber, pointer: &str) -> Value {
    loop {
        let message = tokio::time::timeout(Duration::from_secs(60), messages.next()).await.expect(pointer).unwrap();
        let body: Value = serde_json::from_slice(&decode(cluster, &message.payload).stdout).unwrap();
        if let Some(found) = body.pointer(pointer) {
            return found.clone();
        }
    }
}

#[tokio::test]
async fn nats_needs_the_generated_token() {
    let cluster = Cluster::simulated("nodes=1");
    let refusal = async_nats::connect(nats_url(&cluster)).await.unwrap_err();
    assert_eq!(refusal.kind(), async_nats::ConnectErrorKind::AuthorizationViolation);
}

#[tokio::test]
async fn resize_preempt_and_start_are_messagepack_on_neap_subjects() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let nats = connect(&cluster).await;
    let mut commands = nats.subscribe("neap.commands.sim-1").await.unwrap();
    let mut reports = nats.subscribe("neap.reports.sim-1").await.unwrap();
    sync(&nats).await;

    cluster.script("serve model --min-gpu 0 --max-gpu 2", "exec sleep 600");
    let resize = next_with(&cluster, &mut commands, "/commands/0/resize").await;
    assert_eq!((&resize["job"], &resize["replicas"][1]["gpus"]), (&json!(1), &json!(["SIMULATED-sim-1-1"])));
    cluster.script("submit -g 2", "exec sleep 600");
    assert_eq!(next_with(&cluster, &mut commands, "/commands/0/preempt/reason").await, "preempted");
    assert_eq!(next_with(&cluster, &mut commands, "/commands/0/start/job").await, 2);
    assert_eq!(next_with(&cluster, &mut reports, "/hardware/simulated").await, true);

    assert_fails(decode(&cluster, b"hello"), 1, &["not MessagePack"]);
    assert_fails(decode(&cluster, b"\x82\xa1a"), 1, &["not MessagePack"]);
}

#[tokio::test]
async fn malformed_stale_and_foreign_messages_stop_nothing() {
    let cluster = Cluster::simulated("nodes=1");
    cluster.script("submit", &idle("pid"));
    let task = cluster.pids("pid", 1)[0];
    let services = ["coordinator", "sim-1"].map(|name| cluster.service(name));
    let nats = connect(&cluster).await;
    let mut lists = nats.subscribe("neap.commands.sim-1").await.unwrap();
    sync(&nats).await;
    cluster.neap("run -- true");
    // The agent ignores a list of commands that does not name one of its recent reports, so copy from a real list.
    let real = next_with(&cluster, &mut lists, "").await;
    let journal = real["journal"].clone();
    let empty_list = |journal: &Value, version: u64| {
        let position = json!({"era": 0, "sequence": version, "writer": real["position"]["writer"]});
        codec::encode(&json!({
            "format": 1, "journal": journal, "version": version, "position": position, "heard": real["heard"],
            "commands": [], "programs": [],
        }))
    };
    let bodies = [
        Vec::new(),
        b"not msgpack".to_vec(),
        vec![0x91; 100_000],
        b"\xdd\xff\xff\xff\xff".to_vec(),
        codec::encode(&json!({"format": 99})),
        empty_list(&journal, 0),
        empty_list(&json!("another"), 1000),
        empty_list(&json!("../../escape"), 1000),
    ];
    for body in bodies {
        for subject in ["neap.reports.sim-1", "neap.reports.ghost", "neap.commands.sim-1"] {
            nats.publish(subject, body.clone().into()).await.unwrap();
        }
        let request = async_nats::Request::new().inbox("neap-replies.sim-1.test".to_owned()).payload(body.into());
        let reply = nats.send_request("neap.output.sim-1", request).await.unwrap();
        assert!(codec::decode::<neap_protocol::wire::OutputReply>(&reply.payload).unwrap().is_err());
    }
    assert_eq!(cluster.neap("run -- echo still here"), "still here");
    assert!(is_alive(task));
    assert_eq!(["coordinator", "sim-1"].map(|name| cluster.service(name)), services);
    assert_eq!(cluster.json("nodes").as_array().unwrap().len(), 1);
    assert!(cluster.read("state/coordinator.log").contains("it has format 99"));
    assert!(cluster.read("state/sim-1.log").contains("ignored a list of commands"));
}
