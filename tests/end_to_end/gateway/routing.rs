//! Where requests go, what they carry, and who may send them.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use nix::sys::signal::Signal;
use serde_json::json;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::cluster::{Cluster, eventually};
use crate::site::Site;

#[test]
fn a_request_reaches_the_least_busy_replica_with_its_path_and_without_its_token() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    cluster.serve("m", "--min-gpu 3", 3);
    let (front, token) = (cluster.gateway_client(), cluster.read("state/gateway.token"));
    assert_eq!(cluster.json("show m")["endpoint"], format!("http://{}/m", front.address));
    front.await_replicas("m", &["0", "1", "2"]);

    // Each first chunk arrives while its stream is still open, which shows that the gateway does not buffer.
    let (busy, also_busy) = (front.hold("m", "go"), front.hold("m", "go"));
    let idle = ["0", "1", "2"].into_iter().find(|&replica| replica != busy.1 && replica != also_busy.1).unwrap();
    assert_ne!(busy.1, also_busy.1);
    assert!((0..6).all(|_| front.get("/m/who").body.starts_with(&format!("replica {idle} "))));
    cluster.touch("go");
    assert!(busy.0.finish().is_whole_stream() && also_busy.0.finish().is_whole_stream());

    let headers =
        format!("X-Api-Key: {token}\r\nX-Forwarded-For: 10.0.0.1\r\nConnection: x-hop\r\nX-Hop: 1\r\nX-Own: é\r\n");
    let seen = front.send_head("DELETE /m/a%20b/?q=/../1", &headers).finish().body;
    for line in ["DELETE /a%20b/?q=/../1 HTTP/1.1", "x-own: é", "x-forwarded-for: 127.0.0.1", "x-forwarded-prefix: /m"]
    {
        assert!(seen.lines().any(|each| each == line), "{line} in {seen}");
    }
    assert!(![&token, "authorization", "x-hop", "10.0.0.1"].iter().any(|text| seen.contains(text)), "{seen}");
    assert!(front.get("/m").body.contains("GET / HTTP/1.1"));
    assert!((0..20).all(|_| front.post("/m/events", "").status == 200));
    assert!(front.get("/m/moved").head.contains("location: /m/docs"));
}

#[test]
fn a_client_that_leaves_cancels_its_request_and_a_websocket_passes() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.serve("m", "--public", 1);
    let front = cluster.gateway_client();
    front.await_status("/m/who", 200);
    drop(front.hold("m", "stream"));
    cluster.await_text("left.stream", "left");
    let unanswered = front.begin("/m/think/answer");
    cluster.await_text("requests", "/think/answer");
    drop(unanswered);
    cluster.await_text("left.answer", "left");

    let (mut socket, _) = tungstenite::connect(format!("ws://{}/m/socket", front.address)).unwrap();
    for message in ["one".to_owned(), "x".repeat(1 << 20)] {
        socket.send(message.as_str().into()).unwrap();
        assert_eq!(socket.read().unwrap().to_text().unwrap(), message);
    }
    cluster.expect_replicas("m", "/replica/requests", &["1"]);
    drop(socket);
    cluster.expect_replicas("m", "/replica/requests", &["0"]);
}

#[test]
fn openai_requests_go_by_their_model_and_need_a_token_unless_it_is_public() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let front = cluster.gateway_client();
    let (stranger, guesser) = (front.with_token(""), front.with_token("not-the-token-at-all"));
    cluster.serve("closed", "", 1);
    stranger.get("/v1/models").assert_refused(401, "invalid_api_key");
    cluster.serve("open", "--public", 1);
    stranger.await_status("/open/who", 200);

    let names = |list: serde_json::Value| {
        json!(list["data"].as_array().unwrap().iter().map(|each| &each["id"]).collect::<Vec<_>>())
    };
    assert_eq!(names(front.get("/v1/models").json()), json!(["closed", "open"]));
    assert_eq!(names(stranger.get("/v1/models").json()), json!(["open"]));
    assert_eq!(front.get("/v1/models/closed").json()["object"], "model");
    let chat =
        |model| json!({"messages": [{"model": "open", "content": "x".repeat(3 << 20)}], "model": model}).to_string();
    let seen = front.post("/v1/chat/completions", &chat("closed")).body;
    let whole = format!("{} bytes, checksum {}", chat("closed").len(), crc32fast::hash(chat("closed").as_bytes()));
    assert!(seen.contains("POST /v1/chat/completions ") && seen.contains(&whole), "{seen}");
    assert_eq!(guesser.post("/v1/chat/completions", &chat("open")).status, 200);
    assert_eq!(front.get("/v1/realtime?model=closed").status, 200);
    assert_eq!(front.with_token(&cluster.read("state/api.token")).get("/closed/who").status, 200);

    for client in [&stranger, &guesser] {
        client.get("/closed/who").assert_refused(401, "invalid_api_key");
        client.get("/v1/models/closed").assert_refused(401, "invalid_api_key");
        client.post("/v1/chat/completions", &chat("closed")).assert_refused(401, "invalid_api_key");
    }
    guesser.get("/v1/models").assert_refused(401, "invalid_api_key");
    front.get("/absent/who").assert_refused(404, "model_not_found");
    front.post("/v1/completions", r#"{"model": "absent"}"#).assert_refused(404, "model_not_found");
    front.post("/v1/completions", r#"{"prompt": "hi"}"#).assert_refused(400, "missing_model");
    front.post("/v1/completions", "model=open").assert_refused(400, "invalid_body");

    cluster.neap("update open --private");
    stranger.await_status("/open/who", 401);
    cluster.neap("cancel open");
    front.await_status("/open/who", 404);
}

#[test]
fn the_address_and_the_token_outlast_neap_up() {
    let mut cluster = Cluster::simulated("nodes=1,gpus=1");
    cluster.serve("m", "", 1);
    let front = cluster.gateway_client();
    cluster.crash_gateway();
    assert_eq!(front.get("/m/who").status, 200);

    let token = cluster.read("state/gateway.token");
    // The port is above the tasks' range, and below the ephemeral ports that another test's connection could take.
    let port = 30_000 + std::process::id() % 2000;
    for (flag, host) in [(format!("--gateway 127.0.0.2:{port}"), "127.0.0.2"), (String::new(), "127.0.0.1")] {
        cluster.stop(Signal::SIGTERM);
        cluster.start(cluster.up_command(&format!("--simulate nodes=1,gpus=1 {flag}")));
        assert_eq!(
            (cluster.gateway_client().address, &cluster.read("state/gateway.token")),
            (format!("{host}:{port}"), &token)
        );
        assert_eq!(cluster.gateway_client().get("/m/who").status, 200);
    }
}

#[test]
fn tls_and_tokens_are_read_again_on_sighup() {
    let mut site = Site::running(1, "");
    let certified = rcgen::generate_simple_self_signed(["front".to_owned()]).unwrap();
    fs::write(site.path("cert.pem"), certified.cert.pem().replace('\n', "\r\n")).unwrap();
    fs::write(site.path("key.pem"), certified.signing_key.serialize_pem()).unwrap();
    fs::write(site.path("tokens"), "\u{feff}# ours\r\n first-token-0123456789 \r\n\r\n").unwrap();
    site.configure("g1", "token_files = ['tokens']\ntls = { certificate_file = 'cert.pem', key_file = 'key.pem' }");
    let front = site.open("g1");
    site.serve("m", "", 1);
    assert_eq!(site.json("show m")["endpoint"], format!("https://{}/m", front.address));

    let mut roots = RootCertStore::empty();
    roots.add(certified.cert.der().clone()).unwrap();
    #[expect(deprecated, reason = "ring is the one provider")]
    let builder =
        ClientConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions();
    let config = Arc::new(builder.unwrap().with_root_certificates(roots).with_no_client_auth());
    let expect = |token: &str, wanted: &str| {
        eventually(|| {
            let tls = ClientConnection::new(config.clone(), "front".try_into().unwrap()).unwrap();
            let (mut stream, mut reply) =
                (StreamOwned::new(tls, TcpStream::connect(&front.address).unwrap()), String::new());
            write!(
                stream,
                "GET /m/who HTTP/1.1\r\nHost: front\r\nConnection: close\r\nAuthorization: Bearer {token}\r\n\r\n"
            )
            .unwrap();
            stream.read_to_string(&mut reply).unwrap();
            if reply.contains(wanted) { Ok(()) } else { Err(reply) }
        })
    };
    expect("first-token-0123456789", "x-forwarded-proto: https");
    assert_eq!(front.get("/m/who").status, 0);

    fs::write(site.path("tokens"), "short\n").unwrap();
    site.signal("g1", Signal::SIGHUP);
    site.await_text("g1.log", "tokens, line 1: a token has at least 16");
    expect("first-token-0123456789", "200 OK");
    fs::write(site.path("tokens"), "second-token-0123456789\n").unwrap();
    site.signal("g1", Signal::SIGHUP);
    expect("first-token-0123456789", "401 Unauthorized");
    expect("second-token-0123456789", "200 OK");

    site.configure("g2", "tls = { certificate_file = 'key.pem', key_file = 'key.pem' }");
    site.start("g2");
    site.expect_stop("g2", &["key.pem has no certificate"]);
}
