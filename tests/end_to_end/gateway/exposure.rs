//! What callers other than its owner may ask of a public model server.

use std::fs;

use serde_json::json;

use super::client::GatewayClient;
use super::token_of;
use crate::cluster::{Cluster, assert_fails};

const BODY: &str = r#"{"model": "m"}"#;

/// Serves a public model, and returns the cluster and a client that has no token.
fn public_model(flags: &str, listing: &str) -> (Cluster, GatewayClient) {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    fs::write(cluster.path("listing.one"), listing).unwrap();
    cluster.serve("m", &format!("--public {flags}"), 1);
    let stranger = cluster.gateway_client().with_token("");
    stranger.await_status("/m/health", 200);
    (cluster, stranger)
}

#[test]
fn a_stranger_reaches_only_inference_routes_however_the_path_is_spelt() {
    let (cluster, stranger) = public_model("", "200 OK");
    let neighbour = stranger.with_token(&token_of(&cluster, "--user someone-else"));
    for client in [&stranger, &neighbour] {
        for path in [
            "/m/sleep",
            "/m/%73leep",
            "/m/SLEEP",
            "/m//sleep",
            "/m/./sleep",
            "/m/sleep/",
            "/m/sleep?/v1/completions",
            "/m/sleep;/v1/completions",
            "/m/v1/completions%2f%252e%252e/sleep",
            "http://front/m/sleep",
            "/v1/load_lora_adapter",
            "/v1/load_lora_adapter?model=m",
            "/v1//load_lora_adapter",
        ] {
            client.post(path, BODY).assert_refused(403, "path_not_exposed");
        }
        client.post("/m/v1/completions/%2e%2e/../sleep", BODY).assert_refused(400, "invalid_path");
        client.get("/m/sleep").assert_refused(403, "path_not_exposed");
        client.send_head("DELETE /m/v1/models", "").finish().assert_refused(403, "path_not_exposed");
    }
    let own = ["/v1/models", "/v1/chat/completions", "/v1/completions"];
    assert!(cluster.read("requests").lines().all(|path| own.contains(&path)), "only the gateway's own questions");

    for path in ["/v1/chat/completions", "/m/v1/embeddings", "/m/generate"] {
        assert_eq!(stranger.post(path, BODY).status, 200, "{path}");
    }
    let seen = stranger.send_head("POST /m/generate", "X-Original-URL: /sleep\r\n").finish().body;
    assert!(seen.contains("POST /generate") && !seen.contains("sleep"), "{seen}");
    assert_eq!(cluster.gateway_client().post("/m/sleep", BODY).status, 200);
    stranger.with_token(&token_of(&cluster, "")).await_status("/m/sleep", 200);
}

#[test]
fn other_servers_are_open_but_only_once_they_have_shown_that_they_list_no_models() {
    let (cluster, stranger) = public_model("", "503 Loading");
    stranger.get("/m/page").assert_refused(503, "path_not_exposed");
    assert!(!cluster.read("requests").contains("page"));
    fs::write(cluster.path("listing.one"), "404 Not Found").unwrap();
    stranger.await_status("/m/page", 200);

    // The new version acts as a model server that requires its own API key.
    fs::write(cluster.path("listing.two"), "401 Unauthorized").unwrap();
    crate::cluster::succeed(cluster.with_replica("update m --wait", "two"));
    stranger.await_status("/m/page", 403);
}

#[test]
fn expose_opens_more_by_flag_update_and_job_file_and_a_rerun_keeps_it() {
    let (cluster, stranger) = public_model("--expose /metrics --expose /docs", "200 OK");
    let statuses = || ["/m/metrics", "/m/docs/a", "/m/metricsx", "/m/props"].map(|path| stranger.get(path).status);
    assert_eq!(statuses(), [200, 200, 403, 403]);
    cluster.neap("update m --expose /props");
    cluster.neap("update m --drain 5s");
    stranger.await_status("/m/props", 200);
    assert_eq!(statuses(), [403, 403, 403, 200]);
    for bad in ["props", "/a/../b", "/docs/*"] {
        assert_fails(cluster.attempt(&format!("update m --expose {bad}")), 1, &["--expose takes a plain path"]);
    }

    let first = cluster.json("show m")["id"].to_string();
    cluster.neap("cancel m");
    cluster.expect(&first, json!({"state": "cancelled"}));
    cluster.neap(&format!("rerun {first}"));
    stranger.await_status("/m/props", 200);
    assert!(cluster.neap("show m").contains("public, exposing /props"));
    cluster.neap("update m --no-expose");
    stranger.await_status("/m/props", 403);

    fs::write(cluster.path("job.toml"), "name = 'filed'\ncommand = ['sleep', '600']\nexpose = ['/a', '/b']").unwrap();
    cluster.neap("serve --file job.toml");
    assert_eq!(cluster.json("show filed")["serving"]["expose"], json!(["/a", "/b"]));
}

#[test]
fn a_good_token_that_opens_no_model_is_told_from_a_bad_one() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let token = token_of(&cluster, "--user someone-else");
    let client = cluster.gateway_client().with_token(&token);
    assert_eq!(client.await_status("/v1/models", 200).json()["data"], json!([]));
    client.post("/v1/completions", BODY).assert_refused(404, "model_not_found");
    client.with_token("neap_not-a-token").get("/v1/models").assert_refused(401, "invalid_api_key");

    cluster.serve("m", "", 1);
    cluster.crash_gateway();
    assert_eq!(client.await_status("/v1/models", 200).json()["data"], json!([]));
    client.post("/v1/completions", BODY).assert_refused(401, "invalid_api_key");
    cluster.neap(&format!("token revoke {token}"));
    client.await_status("/v1/models", 401);
}

#[test]
fn replicas_on_one_host_are_each_given_ports_and_a_socket_of_their_own() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    let tell = "echo $PORT $MASTER_PORT $PROMETHEUS_PORT $SHARD_UDS_PATH >> given; exec sleep 600";
    cluster.script("serve m --min-gpu 2", tell);
    let given = cluster.lines("given", 2);
    let words: std::collections::BTreeSet<&str> = given.iter().flat_map(|line| line.split(' ')).collect();
    let [one, other] = [0, 1].map(|at| given[at].split(' ').next().unwrap().parse::<u16>().unwrap());
    assert!(words.len() == 8 && one.abs_diff(other) > 1000, "{given:?}");
    cluster.script("serve own --env MASTER_PORT=7", tell);
    assert_eq!(cluster.lines("given", 3)[2].split(' ').nth(1), Some("7"));
}
