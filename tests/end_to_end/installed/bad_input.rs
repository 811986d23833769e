//! Requests that exceed a limit: the refusal names the limit, and other users are still served.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use super::Installed;
use crate::cluster::{assert_fails, succeed, text};

#[test]
fn what_is_too_large_is_refused_by_name() {
    let site = Installed::running(1);
    let ada = site.token_of("ada");
    let long = |length: usize| "x".repeat(length);
    let cases = [
        ("POST /v1/jobs", json!({"command": ["true", long(513 << 10)]}).to_string(), "the most is 512"),
        (
            "POST /v1/jobs",
            json!({"command": ["true"], "environment": [["A", long(513 << 10)]]}).to_string(),
            "the most is 512",
        ),
        ("POST /v1/jobs", json!({"command": ["true"], "name": long(129)}).to_string(), "1 to 128 characters"),
        ("POST /v1/tokens", json!({"name": long(129)}).to_string(), "1 to 128 characters"),
        ("POST /v1/tokens", json!({"user": "a\x1b[2J"}).to_string(), "control character"),
        ("PUT /v1/policy", format!("#{}", long(4 << 20)), "a policy may take 4"),
        ("GET /v1/events?limit=100001", String::new(), "at most 100000"),
    ];
    for (request, body, limit) in cases {
        let (status, reply) = site.https(7410, &ada, request, &body);
        assert!(status == 400 && reply.contains(limit), "{request}: {status} {}", &reply[..reply.len().min(300)]);
    }

    // No body is sent, so a reply shows that the coordinator refuses without waiting for the body.
    let mut socket = UnixStream::connect(site.path("s1/neap.sock")).unwrap();
    socket.write_all(b"POST /v1/jobs HTTP/1.1\r\nHost: neap\r\nContent-Length: 8388609\r\n\r\n").unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("at most 8") && reply.contains("too-large"), "{reply}");

    (0..100).for_each(|_| assert_eq!(site.api(&ada, "POST /v1/tokens", r#"{"user": "bob"}"#).0, 200));
    assert_fails(site.attempt("token create --user bob"), 1, &["may have 100 tokens"]);
}

#[test]
fn a_user_over_the_rate_or_out_of_connections_crowds_nobody_out() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let mut site = Installed::running(0);
    let (alice, bob) = (site.token_of("alice"), site.token_of("bob"));
    site.configure("s1/coordinator", "requests_per_second = 1");
    site.start("s1/coordinator");
    site.await_success("jobs");

    let refusal = (0..1000).map(|_| site.api(&alice, "GET /v1/jobs", "")).find(|(status, _)| *status == 429).unwrap();
    assert!(refusal.1["error"].as_str().unwrap().contains("requests_per_second is 1 for each user, and alice"));
    assert_eq!(site.api(&bob, "GET /v1/jobs", "").0, 200);

    let connect = || UnixStream::connect(site.path("s1/neap.sock")).unwrap();
    let held: Vec<UnixStream> = (0..2048).map(|_| connect()).collect();
    let mut reply = String::new();
    connect().read_to_string(&mut reply).unwrap();
    assert!(
        reply.starts_with("HTTP/1.1 429") && reply.contains("2048 connections") && reply.contains("rate-limited"),
        "{reply}"
    );
    assert_eq!(succeed(site.command_with(&bob, "jobs --json")), "[]");
    drop(held);
    site.await_success("jobs");
}

#[test]
fn control_characters_never_reach_another_users_terminal() {
    let site = Installed::running(1);
    let mallory = site.token_of("mallory");
    // Names may not contain control characters, so put them in the command, which the error of a failed start quotes.
    let hostile = "/no/such/\x1b]0;title\x07\u{9b}2J\r\x7f";
    site.api(&mallory, "POST /v1/jobs", &json!({"command": [hostile, hostile]}).to_string());
    site.expect("1", json!({"state": "failed"}));
    for line in ["jobs --all", "show 1", "why 1", "wait 1", "events", "logs 1"] {
        for form in ["", "--json"] {
            let done = site.attempt(&format!("{line} {form}"));
            let shown = text(&[done.stdout, done.stderr].concat());
            assert!(shown.contains("title") || line == "logs 1", "{line} {form}: {shown}");
            assert!(!shown.contains(|each: char| each.is_control() && each != '\n'), "{line} {form}: {shown:?}");
        }
    }
    assert!(!site.all_logs().contains(['\x1b', '\u{9b}', '\x07']));
}
