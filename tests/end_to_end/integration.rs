//! What other programs rely on: pages, the event stream, and JSON logs. `tests/outside/` has promtool and schemathesis.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Spawned, eventually, succeed, text, until_exists};
use crate::site::Site;

/// Fetches every page of a listing by following the `Link` headers.
fn pages(site: &Site, first: &str, key: &str) -> Vec<Vec<Value>> {
    let (mut pages, mut next) = (Vec::new(), Some(first.to_owned()));
    while let Some(path) = next {
        let mut curl = Command::new("curl");
        curl.args(["-sif", "--unix-socket"]).arg(site.path("c1.sock")).arg(format!("http://neap{path}"));
        let reply = succeed(curl);
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        pages.push(serde_json::from_str::<Vec<Value>>(body).unwrap().iter().map(|item| item[key].clone()).collect());
        next = head.split_once("link: <").and_then(|(_, rest)| Some(rest.split_once(">; rel=\"next\"")?.0.to_owned()));
    }
    pages
}

#[test]
fn pages_lead_through_memory_and_the_archive_with_nothing_missed_or_repeated() {
    let site = Site::running(2, "archive_after = '0s'");
    site.neap("submit -- sleep 600");
    site.neap("submit --after 1 --array 1-600 -- true");
    site.neap("submit --after 1 -- true");
    assert_eq!(site.json("jobs").as_array().unwrap().len(), 602);
    site.neap("cancel 2");
    site.await_error("resume 2", "long ago");

    let mut all: Vec<Value> = (1..=603).filter(|&id| id != 2).map(Value::from).collect();
    let listed = pages(&site, "/v1/jobs?all=true&limit=250", "id");
    assert_eq!((listed.len(), listed.concat()), (3, all.clone()));
    all.reverse();
    assert_eq!(
        pages(&site, "/v1/jobs?all=true&limit=301&newest_first=true", "id"),
        all.chunks(301).collect::<Vec<_>>()
    );
    assert_eq!(pages(&site, "/v1/jobs?all=true&fold=true&limit=2", "id"), [vec![1, 2], vec![603]]);
    assert_eq!(pages(&site, "/v1/nodes?limit=1", "name"), [["n1"], ["n2"]]);
    assert_eq!(pages(&site, "/v1/events?limit=3", "job"), [vec![2, 603, 2], vec![1]]);
}

#[test]
fn the_stream_has_every_change_of_state_and_ends_with_its_token() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let token = cluster.json("token create");
    let mut curl = Command::new("curl");
    curl.args([
        "-sN",
        "--oauth2-bearer",
        token["token"].as_str().unwrap(),
        &format!("{}/v1/stream", cluster.tcp_address()),
    ]);
    let mut follower = Spawned(curl.stdout(File::create(cluster.path("stream")).unwrap()).spawn().unwrap());
    cluster.await_text("stream", "event: ready");

    cluster.script("submit -g 1 --user ada", &until_exists("go"));
    cluster.neap("submit -g 1 --user ada -- true");
    for limit in [1, 2] {
        cluster.neap(&format!("limits set ada --max-gpus {limit}"));
    }
    cluster.touch("go");
    cluster.neap("wait 2");
    cluster.neap("drain sim-1");
    cluster.await_text("stream", "\"state\":\"drained\"");
    let stream = cluster.read("stream");
    let events = stream.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let mut states: Vec<Value> = events.filter(|job| job["id"] == 2).map(|job| job["state"].clone()).collect();
    states.dedup();
    states.retain(|state| state != "running");
    assert_eq!(json!(states), json!(["queued", "held", "queued", "starting", "succeeded"]));

    cluster.neap(&format!("token revoke {}", token["id"].as_str().unwrap()));
    cluster.neap("submit --name unseen -- true");
    eventually(|| follower.0.try_wait().unwrap().ok_or("the stream goes on".to_owned()));
    assert!(!cluster.read("stream").contains("unseen"));
}

#[test]
fn each_service_can_log_json_to_its_last_line() {
    let mut site = Site::new(1, "");
    for (name, service, last) in
        [("c1", "coordinator", "serving on"), ("n1", "agent", "connected"), ("g1", "gateway", "serving")]
    {
        site.start_as(name, site.command(&format!("{service} --log-format JSON")));
        site.await_text(&format!("{name}.log"), last);
        fs::write(site.path("bad.toml"), "no = 'such key'").unwrap();
        let failed =
            site.command(&format!("{service} --config bad.toml")).env("NEAP_LOG_FORMAT", "json").output().unwrap();
        assert_eq!(failed.status.code(), Some(1));
        for line in site.read(&format!("{name}.log")).lines().take(1).chain(text(&failed.stderr).lines()) {
            let entry: Value = serde_json::from_str(line).unwrap();
            assert!(["timestamp", "level", "message"].iter().all(|key| entry[key].is_string()), "{line}");
        }
    }
}
