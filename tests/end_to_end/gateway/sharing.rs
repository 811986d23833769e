//! Other people's use of a model: who may call it, how much, and the count of it.

use model_stand_in::Server;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::client::GatewayClient;
use super::model_servers::{chat, unstreamed, with};
use super::token_of;
use crate::cluster::{Cluster, assert_fails, eventually, signal};

/// Call this while no model is public, or a token that the gateway has yet to learn would pass as anonymous.
fn client_of(cluster: &Cluster, user: &str) -> GatewayClient {
    let client = cluster.gateway_client().with_token(&token_of(cluster, &format!("--user {user}")));
    client.await_status("/v1/models", 200);
    client
}

#[test]
fn a_model_is_open_to_the_users_and_banks_that_it_is_shared_with_for_inference_only() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let set_members = |members: &str| {
        cluster.apply_policy(&format!("[[bank]]\nname = 'vision'\n{members}"));
    };
    set_members("[[association]]\nuser = 'carol'\nbank = 'vision'");
    let [bob, carol] = ["bob", "carol"].map(|user| client_of(&cluster, user));
    cluster.serve_model("--share bob --share @vision", "vllm", 1);
    let dan = client_of(&cluster, "dan");
    assert_eq!([&bob, &carol, &dan].map(|client| client.ask(&chat("a")).finish().status), [200, 200, 401]);
    assert_eq!(bob.get("/v1/models").json()["data"][0]["id"], "m");
    bob.post("/m/sleep", "").assert_refused(403, "path_not_exposed");
    assert!(cluster.neap("show m").contains("shared with bob, @vision"));

    set_members("[[association]]\nuser = 'dan'\nbank = 'vision'");
    dan.await_status("/v1/models/m", 200);
    carol.await_status("/v1/models/m", 401);
    client_of(&cluster, "bob").await_status("/v1/models/m", 200);
    assert_fails(cluster.attempt("update m --share @visoin"), 1, &["visoin", "neap limits"]);
    cluster.neap("update m --no-share");
    bob.await_status("/v1/models/m", 401);
}

#[test]
fn a_caller_at_their_limit_is_refused_and_others_are_not() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let [bob, bob_again, carol] = ["bob", "bob", "carol"].map(|user| client_of(&cluster, user));
    cluster.serve_model("--public --caller-limit 1 --caller-limit carol=2", "vllm", 1);
    let (first, _) = cluster.hold_reply(&bob, &chat("b1"));
    bob_again.ask(&chat("a")).finish().assert_refused(429, "rate_limit_exceeded");
    let _held = ["c1", "c2"].map(|user| cluster.hold_reply(&carol, &chat(user)));
    carol.ask(&chat("a")).finish().assert_refused(429, "rate_limit_exceeded");
    cluster.touch("go.b1");
    first.finish();
    assert_eq!(bob.ask(&chat("a")).finish().status, 200);

    assert_fails(cluster.attempt("update m --caller-limit bob=many"), 1, &["--caller-limit takes"]);
    assert_fails(cluster.attempt("update m --caller-limit @vision=1"), 1, &["@vision is a bank"]);
    assert_fails(cluster.attempt("update m --caller-limit bob=1 --caller-limit bob=2"), 1, &["two limits for bob"]);
    cluster.neap("update m --no-caller-limit");
    carol.await_status("/m/health", 200);
}

#[test]
fn usage_counts_each_callers_requests_and_tokens_once_through_crashes() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let bob = client_of(&cluster, "bob");
    cluster.serve_model("--user alice --min-gpu 2 --share bob", "vllm", 2);
    let silent = with(chat("a"), json!({"stream_options": null}));
    let requests = [
        chat("a"),
        silent.clone(),
        with(silent, json!({"tools": [{}]})),
        unstreamed(with(chat("a"), json!({"max_tokens": 4}))),
    ];
    for request in &requests {
        bob.ask(request).finish().assert_whole(request, "one", Server::Vllm);
        cluster.crash("coordinator");
    }
    let (handed_over, pid) = cluster.hold_reply(&bob, &chat("a"));
    signal(pid, Signal::SIGKILL);
    let (prompt, _) = handed_over.finish().reading().usage[0];
    // A gateway that is told to stop reports its last requests.
    signal(cluster.service("gateway"), Signal::SIGTERM);
    let wanted = json!({"model": "m", "owner": "alice", "caller": "bob", "requests": 5, "prompt_tokens": 5 * prompt, "completion_tokens": 244});
    eventually(|| {
        let rows: Value =
            serde_json::from_slice(&cluster.attempt("usage --models --user bob --json").stdout).unwrap_or_default();
        (rows == json!([wanted])).then_some(()).ok_or(rows.to_string())
    });
    assert!(cluster.neap("usage --models").lines().any(|line| line.contains("(token file)")));
}

#[test]
fn a_page_may_call_a_model_only_with_a_token() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.serve_model("--public", "vllm", 1);
    let (page, origin) = (front.with_token(""), "Origin: https://chat.example\r\n");
    let is_readable = |client: &GatewayClient, request: &str, more: &str| {
        client.send_head(request, &format!("{origin}{more}")).finish().head.contains("access-control-allow-origin: *")
    };
    let asks = |names| format!("Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: {names}\r\n");
    for path in ["/v1/chat/completions", "/m/v1/chat/completions"] {
        assert!(is_readable(&page, &format!("OPTIONS {path}"), &asks("authorization,content-type")));
        assert!(!is_readable(&page, &format!("OPTIONS {path}"), &asks("content-type")));
    }
    assert!(!is_readable(&page, "OPTIONS /m/admin", &asks("authorization")));
    assert!(is_readable(&front, "GET /v1/models", "") && is_readable(&front, "GET /m/who", ""));
    assert!(
        !is_readable(&page, "GET /v1/models", "") && !is_readable(&page.with_token("made-up"), "GET /v1/models", "")
    );
}
