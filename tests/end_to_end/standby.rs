//! Two coordinators, on three NATS servers.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Cluster, Spawned, eventually, idle, text, until_exists};
use crate::site::Site;

fn with_standby(servers: u16) -> Site {
    let mut site = Site::new(servers, "");
    site.start("c1");
    site.join("n1");
    site.start("c2");
    site.await_text("c2.log", "standing by");
    site
}

#[test]
fn followers_ride_through_a_takeover_and_the_loss_of_each_nats_server() {
    let mut site = with_standby(3);
    assert_eq!(site.with_journal(async |_, stream| stream.cached_info().config.num_replicas), 3);
    let spawn = |mut command: std::process::Command, output: &str| {
        command.stdout(File::create(site.path(output)).unwrap()).stderr(File::create(site.path("said")).unwrap());
        Spawned(command.spawn().unwrap())
    };
    let script = format!("echo before; echo $$ >> pid; {}; echo after; exit 7", until_exists("go"));
    let run = spawn(site.with_script("run", script), "run");
    site.await_text("run", "before");
    let (logs, wait) = (spawn(site.command("logs -f 1"), "logs"), spawn(site.command("wait 1"), "wait"));
    site.await_text("logs", "before");

    site.kill("c1");
    assert_eq!(site.neap("run -- echo new leader"), "new leader");
    for server in ["nats1", "nats2", "nats3"] {
        site.kill(server);
        // NATS can take longer to choose a leader than a command waits.
        eventually(|| site.attempt("run -- true").status.success().then_some(()).ok_or(server.to_owned()));
        site.start(server);
    }
    site.touch("go");
    assert_eq!([run, logs, wait].map(|mut each| each.0.wait().unwrap().code()), [Some(7), Some(0), Some(1)]);
    assert_eq!([site.read("run"), site.read("logs")], ["before\nafter\n"; 2]);
    site.pids("pid", 1);
}

#[test]
fn a_deposed_leader_that_wakes_up_changes_nothing() {
    let site = with_standby(1);
    let running = site.script("submit -g 1", &idle("pids"));
    site.signal("c1", Signal::SIGSTOP);
    let mut stale = UnixStream::connect(site.path("c1.sock")).unwrap();
    write!(stale, "POST /v1/jobs/{running}/cancel HTTP/1.1\r\nHost: neap\r\nConnection: close\r\n\r\n").unwrap();
    // The frozen leader is first in the client's list of URLs, so it receives this request too.
    let second = site.script("submit -g 1", &idle("pids"));
    site.signal("c1", Signal::SIGCONT);
    let mut reply = String::new();
    stale.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 503"), "{reply}");
    site.await_text("c1.log", "standing by");
    [&running, &second].into_iter().for_each(|job| _ = site.expect(job, json!({"state": "running"})));
    assert_eq!(site.json("jobs --all").as_array().unwrap().len(), 2);
    site.pids("pids", 2);
}

#[test]
fn a_submit_whose_reply_is_lost_is_not_doubled() {
    let cluster = Cluster::simulated("nodes=1");
    let lossy = UnixListener::bind(cluster.path("lossy.sock")).unwrap();
    let mut submit = cluster.command("submit -- true");
    submit.env_clear().env("NEAP_URL", format!("unix:{},{}", cluster.path("lossy.sock").display(), cluster.url));
    let submit = std::thread::spawn(move || submit.output().unwrap());
    let (mut client, mut server) =
        (lossy.accept().unwrap().0, UnixStream::connect(cluster.path("state/neap.sock")).unwrap());
    let mut request = Vec::new();
    while !request.ends_with(b"}") {
        let mut buffer = [0; 4096];
        let length = client.read(&mut buffer).unwrap();
        request.extend(&buffer[..length]);
    }
    server.write_all(&request).unwrap();
    cluster.expect("1", json!({"state": "succeeded"}));
    cluster.crash("coordinator");
    drop(client);
    assert_eq!(text(&submit.join().unwrap().stdout), "1\n");
    assert_eq!(cluster.json("jobs --all").as_array().unwrap().len(), 1);

    let mut server = UnixStream::connect(cluster.path("state/neap.sock")).unwrap();
    server.write_all(text(&request).replace("[\"true\"]", "[\"date\"]").as_bytes()).unwrap();
    let mut status = [0; 12];
    server.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 409");
}
