//! Forwarded ports, and SSH into a job. Real Jupyter, and other users, are in `tests/systemd`.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;

use serde_json::json;

use crate::cluster::{Cluster, Spawned, assert_fails, eventually, idle, succeed};
use crate::images::making::{add_layout, derive, has_programs};
use crate::programs::write_script;

/// Sends each connection's bytes back, and then `end` once they have ended. It appends its port to `ports`.
const ECHO: &str = r#"use IO::Socket::INET; $SIG{CHLD} = 'IGNORE';
my $server = IO::Socket::INET->new(LocalAddr => '127.0.0.1', LocalPort => shift, Listen => 64, ReuseAddr => 1) or die;
open my $file, '>>', 'ports'; print $file $server->sockport, "\n"; close $file;
while (my $client = $server->accept) {
    next if fork;
    print $client $_ while sysread $client, $_, 65536;
    print $client 'end'; exit;
}"#;

fn echoing() -> (Cluster, String, String) {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    fs::write(cluster.path("echo.pl"), ECHO).unwrap();
    let job = cluster.script("submit", "exec perl echo.pl $MASTER_PORT");
    let port = cluster.lines("ports", 1).remove(0);
    (cluster, job, port)
}

/// Starts a command whose standard output goes to `said`, and its standard error to `notes`.
fn in_background(cluster: &Cluster, mut command: Command) -> Spawned {
    let [said, notes] = ["said", "notes"].map(|name| File::create(cluster.path(name)).unwrap());
    Spawned(command.stdout(said).stderr(notes).spawn().unwrap())
}

fn exchange(connection: &mut TcpStream, text: &str) {
    connection.write_all(text.as_bytes()).unwrap();
    let mut reply = vec![0; text.len()];
    connection.read_exact(&mut reply).unwrap();
    assert_eq!(reply, text.as_bytes());
}

#[track_caller]
fn assert_reset(mut connection: TcpStream) {
    assert_eq!(connection.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_forward_carries_every_byte_both_ways_through_an_agents_restart() {
    let (cluster, job, port) = echoing();
    let mut forward = in_background(&cluster, cluster.command(&format!("forward {job} 0:{port}")));
    let address = cluster.lines("said", 1).remove(0);
    let [mut large, mut quiet] = [(); 2].map(|()| TcpStream::connect(&address).unwrap());
    exchange(&mut quiet, "before");
    let sent: Vec<u8> = (0..3_000_000u32).flat_map(u32::to_le_bytes).collect();
    let (mut writer, mut received) = (large.try_clone().unwrap(), vec![0; 1 << 20]);
    std::thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&sent).and_then(|()| writer.shutdown(Shutdown::Write)).unwrap());
        large.read_exact(&mut received).unwrap();
        cluster.crash("sim-1");
        large.read_to_end(&mut received).unwrap();
    });
    assert!(received == [&sent[..], b"end"].concat(), "{} bytes came back", received.len());
    exchange(&mut quiet, "after");

    // A connection that is cut is reset, and the next one works.
    cluster.crash("coordinator");
    assert_reset(quiet);
    for _ in 0..150 {
        exchange(&mut TcpStream::connect(&address).unwrap(), "more connections than a task has sessions");
    }
    cluster.neap(&format!("cancel {job}"));
    assert!(forward.0.wait().unwrap().success());
    assert!(cluster.read("notes").contains("cancelled"), "{}", cluster.read("notes"));
}

#[test]
fn a_forward_reaches_only_the_jobs_ports_and_only_for_its_owner() {
    let (cluster, job, port) = echoing();
    let (neighbour, other) = (TcpListener::bind("127.0.0.1:0").unwrap(), cluster.script("submit", &idle("pids")));
    let foreign = neighbour.local_addr().unwrap().port();
    let _forward = in_background(&cluster, cluster.command(&format!("forward {other} 0:{port} 0:{foreign}")));
    cluster.lines("said", 2).iter().for_each(|address| assert_reset(TcpStream::connect(address).unwrap()));
    cluster.await_text("notes", &format!("the job does not listen on port {foreign}"));
    neighbour.set_nonblocking(true).unwrap();
    assert!(neighbour.accept().is_err());

    let bobs = cluster.script("submit --user bob", &idle("pids"));
    assert_fails(cluster.attempt(&format!("forward {bobs} 0:80")), 1, &["is bob's"]);
    let task = &cluster.expect(&bobs, json!({"state": "running"}))["tasks"][0]["id"];
    let login = json!({"ssh": {"user": "bob", "private_key": "", "public_key": ""}});
    for body in [json!({"connect": {"port": 80}}), login] {
        assert_eq!(cluster.http(&format!("POST /v1/tasks/{task}/sessions/s"), &body.to_string()).0, 403);
    }
    assert_fails(cluster.attempt(&format!("forward {job} {foreign}:{port}")), 1, &["cannot listen", "or 0 for any"]);
    assert_fails(cluster.attempt(&format!("forward {job} 80:host:80")), 2, &["no host"]);
}

#[test]
fn a_stream_ends_when_its_token_is_revoked() {
    let (cluster, job, port) = echoing();
    let (token, mut command) = (cluster.json("token create"), cluster.command(&format!("forward {job} 0:{port}")));
    command
        .env("NEAP_URL", format!("http://{}", cluster.tcp_address()))
        .env("NEAP_TOKEN", token["token"].as_str().unwrap());
    let _forward = in_background(&cluster, command);
    let mut connection = TcpStream::connect(&cluster.lines("said", 1)[0]).unwrap();
    exchange(&mut connection, "hello");
    cluster.neap(&format!("token revoke {}", token["id"].as_str().unwrap()));
    assert_reset(connection);
}

#[test]
fn a_notebook_is_followed_to_its_next_attempt_and_one_without_a_token_is_cancelled() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    fs::write(cluster.path("echo.pl"), ECHO).unwrap();
    // Like Jupyter, it chooses its own port, and describes itself in a file.
    let script = r#"rm -f ports; perl echo.pl 0 & until [ -s ports ]; do sleep 0.02; done
        echo "{\"port\": $(cat ports), \"base_url\": \"/\", \"token\": \"${TOKEN-$JUPYTER_TOKEN}\", \"password\": false}" >next
        mv next jpserver-$$.json; wait"#;
    write_script(&cluster.path("stand-in"), script);
    let notebook = |flags: &str| {
        let mut command = cluster.command(&format!("notebook --port 0 {flags} -- ./stand-in"));
        command.env("JUPYTER_RUNTIME_DIR", cluster.folder.path());
        command
    };
    let connect = || {
        let client = in_background(&cluster, notebook(""));
        let link = cluster.lines("said", 1).remove(0);
        let (address, token) = link.trim_start_matches("http://").split_once("/?token=").unwrap();
        exchange(&mut TcpStream::connect(address).unwrap(), "hello");
        (client, address.to_owned(), token.to_owned())
    };
    let (token, (_client, address, again)) = (connect().2, connect());
    assert!(token == again && token.len() == 32 && cluster.read("notes").contains("reconnecting to job 1"));
    cluster.neap("requeue 1");
    cluster.expect("1", json!({"state": "running", "attempt": 2}));
    eventually(|| {
        let mut connection = TcpStream::connect(&address).unwrap();
        connection.write_all(b"x").and_then(|()| connection.read_exact(&mut [0])).map_err(|error| error.to_string())
    });

    assert_fails(notebook("--name open --env TOKEN=").output().unwrap(), 1, &["no token", "Job 2 is cancelled"]);
    cluster.expect("2", json!({"state": "cancelled"}));
    cluster.script("submit --name training", &idle("pids"));
    assert_fails(notebook("--name training").output().unwrap(), 1, &["is not a notebook"]);
    assert_fails(cluster.attempt("notebook --port 0 --name absent -- ./absent"), 1, &["pip install jupyterlab"]);
}

#[test]
fn ssh_scp_and_rsync_enter_a_job_with_or_without_an_image_and_end_with_it() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    if !has_programs(&["ssh", "sshd", "rsync"]) || !add_layout(&cluster) {
        return;
    }
    let mut configure = cluster.command("ssh-config");
    configure.env("XDG_CONFIG_HOME", cluster.path("my 100% config"));
    fs::write(cluster.path("ssh_config"), succeed(configure)).unwrap();
    let sh = |script: &str| {
        let mut command = Command::new("bash");
        command.args(["-e", "-c", script]).current_dir(cluster.folder.path()).stdin(std::process::Stdio::null());
        command
    };
    let job = cluster.script("submit -N 2 -g 1 --name work --env SET=\"a'\\b", &idle("pids"));
    let ssh = "ssh -F ssh_config";
    let look = "'echo $NEAP_JOB_ID $NEAP_RANK $CUDA_VISIBLE_DEVICES $SET'";
    assert_eq!(
        succeed(sh(&format!("{ssh} work.neap {look}; {ssh} rank1.{job}.neap {look}"))),
        "1 0 0 \"a'\\b\n1 1 0 \"a'\\b"
    );
    assert_fails(sh(&format!("{ssh} {job}.neap exit 7")).output().unwrap(), 7, &[]);
    let copy = format!(
        "head -c 5M /dev/urandom >a; scp -F ssh_config a {job}.neap:$PWD/b; rsync -e '{ssh}' {job}.neap:$PWD/b c; cmp a c"
    );
    succeed(sh(&copy));
    assert_fails(sh(&format!("{ssh} nobody@{job}.neap true")).output().unwrap(), 255, &["the job runs as"]);
    assert_fails(sh(&format!("{ssh} 99.neap true")).output().unwrap(), 255, &["99"]);
    assert!(cluster.neap(&format!("events --job {job}")).contains("ssh"));

    assert_eq!(cluster.neap("exec work -- printenv NEAP_JOB_ID"), job);
    assert!(succeed(sh(&format!("{ssh} -tt work.neap tty"))).starts_with("/dev/pts/"));

    // As Debian's does, this profile resets PATH.
    let profile = "echo 'PATH=/bin; for file in /etc/profile.d/*.sh; do . $file; done' >etc/profile";
    derive(&cluster, "login", &format!("mkdir -p etc/profile.d; {profile}; tar -cf layer.tar etc"));
    let boxed = cluster.script("submit --name work --image oci:oci:login", &idle("pids"));
    assert_fails(cluster.attempt("forward work 0:80"), 1, &["2 of your jobs are named work"]);
    assert!(succeed(sh(&format!("echo 'echo $PATH' | {ssh} -T {boxed}.neap"))).ends_with("/.neap/bin"));
    assert_eq!(
        succeed(sh(&format!(
            "scp -F ssh_config {boxed}.neap:/version v; cat v; {ssh} -tt {boxed}.neap 'echo $FROM_IMAGE'"
        ))),
        "one\nimage"
    );
    let mut session = in_background(&cluster, sh(&format!("exec {ssh} {job}.neap 'echo $$; exec sleep 600'")));
    let pid = cluster.pids("said", 1)[0];
    cluster.neap(&format!("cancel {job}"));
    crate::cluster::await_death(pid);
    assert!(!session.0.wait().unwrap().success());
}
