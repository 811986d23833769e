//! Rolling out a new version of a model with `neap update`.

use std::collections::BTreeSet;

use serde_json::json;

use super::client::ClientLoad;
use crate::cluster::{Cluster, assert_fails, succeed, text};

#[test]
fn an_update_replaces_every_replica_and_drops_no_request() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    // With no wait allowed, a moment without a ready replica would fail a request.
    cluster.serve("m", "--min-gpu 2 --ready /health --max-wait 0s", 2);
    cluster.gateway_client().await_status("/m/who", 200);
    let load = ClientLoad::start(&cluster.gateway_client(), "m", 4);
    cluster.touch("loading.two");
    let said = text(&cluster.with_replica("update m", "two").output().unwrap().stderr);
    assert!(said.contains("moving to version 2") && !said.contains("no room"), "{said}");
    cluster.expect_replicas("m", "/replica/state", &["loading", "ready", "ready"]);
    load.await_more();
    cluster.remove("loading.two");
    cluster.expect_replicas("m", "/replica/version", &["2", "2"]);
    load.await_more();

    let said = text(&cluster.attempt("update m --wait").stderr);
    assert!(said.ends_with("m runs version 3\n"), "{said}");
    cluster.expect_replicas("m", "/replica/version", &["3", "3"]);
    let replies = load.assert_none_failed();
    let versions: BTreeSet<bool> = replies.iter().map(|reply| reply.body.contains("of two")).collect();
    assert_eq!(versions.len(), 2);

    assert!(text(&cluster.attempt("update m --public").stderr).contains("no replica is restarted"));
    assert_fails(cluster.attempt("update m -g 2 --min-replicas 1"), 1, &["cannot change while it is placed; pause it"]);
}

#[test]
fn a_version_that_never_gets_ready_stops_the_rollout_and_the_old_one_serves_on() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    cluster.serve("m", "--ready /health --max-wait 0s", 1);
    cluster.gateway_client().await_status("/m/who", 200);
    let load = ClientLoad::start(&cluster.gateway_client(), "m", 2);
    cluster.touch("loading.two");
    for (mut update, problem) in [
        (cluster.with_replica("update m --wait --startup-limit 1s", "two"), "(--startup-limit)"),
        (cluster.with_script("update m --wait", "exit 7"), "exited with code 7"),
        (cluster.command("update m --wait -- ./absent"), "cannot start ./absent"),
    ] {
        assert_fails(
            update.output().unwrap(),
            1,
            &["never got ready, so version 1 stays", problem, "neap logs m --replica 1 --attempt"],
        );
        cluster.expect_replicas("m", "/id", &["1"]);
    }
    let job = cluster.expect("m", json!({"state": "running"}));
    assert_eq!((&job["serving"]["rollout"]["state"], &job["command"][1]), (&json!("stopped"), &json!("one")));
    assert!(load.assert_none_failed().iter().all(|reply| reply.body.contains("of one")));
}

#[test]
fn with_no_room_an_update_says_so_first_and_requests_wait() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.serve("m", "--ready /health", 1);
    cluster.gateway_client().await_status("/m/who", 200);
    let load = ClientLoad::start(&cluster.gateway_client(), "m", 2);
    assert_eq!(cluster.json("update m --dry-run"), json!({"replaces_replicas": true, "lacks_room": true}));
    succeed(cluster.with_replica("update m --wait-for-room", "two"));
    assert!(cluster.neap("why m").contains("waits for room for one more"));
    cluster.expect_replicas("m", "/id", &["1"]);

    assert_eq!(cluster.json("show m")["trial_command"][1], "two");
    assert_fails(cluster.attempt("update m --abort --drain 1s"), 2, &["cannot be used with"]);
    cluster.neap("update m --abort");

    let said = text(&cluster.with_replica("update m --wait", "two").output().unwrap().stderr);
    assert!(said.starts_with("neap: there is no room") && said.ends_with("m runs version 3\n"), "{said}");
    assert!(cluster.gateway_client().get("/m/who").body.contains("of two"));

    // The old version has had to stop, so it is started again.
    assert_fails(cluster.with_script("update m --wait", "exit 1").output().unwrap(), 1, &["version 3 stays"]);
    assert!(cluster.gateway_client().get("/m/who").body.contains("of two"));
    load.assert_none_failed();
}
