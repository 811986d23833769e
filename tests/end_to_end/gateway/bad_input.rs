//! Clients that ask for too much, or stop halfway.

use std::io::{self, Read, Write};

use serde_json::json;

use crate::cluster::{Cluster, assert_fails, peak_memory_kib};
use crate::site::Site;

#[test]
fn oversized_and_stalled_requests_meet_their_limits() {
    let mut site = Site::running(1, "");
    site.configure("g1", "max_body = '1K'\nclient_timeout = '2s'");
    let front = site.open("g1");
    site.serve("m", "--public", 1);
    front.await_status("/m/who", 200);

    let (idle, mid_head) = (front.send_raw(b""), front.send_raw(b"GET /m/who HTTP/1.1\r\nHost:"));
    let mid_bodies = ["POST /m/who", "POST /v1/completions"].map(|line| front.send_head(line, "Content-Length: 9\r\n"));
    let not_reading = front.begin("/m/zeros/4096");

    assert_eq!(front.send_head("GET /m/who", &format!("X-Long: {}\r\n", "x".repeat(200 << 10))).finish().status, 431);
    assert_eq!(front.send_raw(b"\x16\x03\x01 not HTTP\r\n\r\n").finish().status, 400);
    assert_eq!(front.post("/m/who", &"x".repeat(1024)).status, 200);
    front.send_head("POST /m/who", "Content-Length: 1025\r\n").finish().assert_refused(413, "body_too_large");
    let mut chunked = front.send_head("POST /m/who", "Transfer-Encoding: chunked\r\n");
    chunked.stream.write_all(format!("401\r\n{}\r\n0\r\n\r\n", "x".repeat(1025)).as_bytes()).unwrap();
    chunked.finish().assert_refused(413, "body_too_large");

    assert_eq!((idle.finish().status, mid_head.finish().status), (0, 0));
    mid_bodies.into_iter().for_each(|pending| pending.finish().assert_refused(408, "body_timeout"));
    site.await_text("left.zeros", "left");
    drop(not_reading);
    site.expect_replicas("m", "/replica/requests", &["0"]);
}

#[test]
fn no_path_leaves_its_job_and_no_name_shadows_another() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    cluster.serve("closed", "", 1);
    cluster.serve("open", "--public", 1);
    let stranger = cluster.gateway_client().with_token("");
    stranger.await_status("/open/first", 200);
    for path in ["/open/../closed/who", "/open/%2e%2e/closed/who", "/open/..%2Fclosed", "/../closed", "/v1/../closed"] {
        stranger.get(path).assert_refused(400, "invalid_path");
    }
    for path in ["//closed/who", "/%63losed/who", "/"] {
        stranger.get(path).assert_refused(404, "model_not_found");
    }
    stranger.send_head("CONNECT closed:80", "").finish().assert_refused(405, "method_not_allowed");
    assert!(stranger.get("http://closed/open/last").body.contains("GET /last HTTP/1.1"));
    assert_eq!(cluster.read("requests"), "/first\n/last\n");
    assert_eq!(stranger.get("/health").json(), json!({"status": "ok"}));

    for (line, phrase) in [
        ("serve v1", "keeps the path /v1"),
        ("serve health", "keeps the path /health"),
        ("serve open", "already called open"),
        ("serve open --cooldown 1s", "add --target-concurrency"),
        ("serve open/x", "will not do"),
        ("serve x --ready health", "a path like /health"),
        ("serve x --drain 1h", "max_grace is 5m, and this job asks for 1h; lower --drain"),
        ("update open --drain 1h", "lower --drain"),
    ] {
        assert_fails(cluster.with_script(line, "true").output().unwrap(), 1, &[phrase]);
    }
}

#[test]
fn memory_does_not_grow_with_a_body() {
    const MEBIBYTES: u64 = 200;
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.serve("m", "", 1);
    let front = cluster.gateway_client();
    front.await_status("/m/who", 200);
    let peak = || peak_memory_kib(cluster.service("gateway")) >> 10;
    let before = peak();

    let start = r#"{"model": "m", "prompt": ""#;
    for path in ["/m/upload", "/v1/completions"] {
        let length = start.len() as u64 + (MEBIBYTES << 20);
        let mut upload = front.send_head(&format!("POST {path}"), &format!("Content-Length: {length}\r\n"));
        io::copy(&mut start.as_bytes().chain(io::repeat(b'x').take(MEBIBYTES << 20)), &mut upload.stream).unwrap();
        assert!(upload.finish().body.contains(&format!("{length} bytes")));
    }
    let mut download = front.begin(&format!("/m/zeros/{MEBIBYTES}"));
    assert!(io::copy(&mut download.stream, &mut io::sink()).unwrap() > MEBIBYTES << 20);
    assert!(peak() < before + 16, "from {before} to {} MiB", peak());

    let late = format!(r#"{{"prompt": "{}", "model": "m"}}"#, "x".repeat((32 << 20) + (1 << 17)));
    front.post("/v1/completions", &late).assert_refused(413, "body_too_large");
}
