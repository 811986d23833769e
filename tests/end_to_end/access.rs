//! Who can reach a cluster, and who may do what.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::cluster::{Cluster, NEAP, assert_fails, not_run, succeed, text};
use crate::programs::copy_program;

#[test]
fn every_listener_is_on_loopback() {
    let cluster = Cluster::simulated("nodes=1");
    let descriptors = ["nats", "coordinator", "sim-1"]
        .map(|name| fs::read_dir(format!("/proc/{}/fd", cluster.service(name))).unwrap());
    let open: Vec<_> =
        descriptors.into_iter().flatten().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
    let table =
        ["tcp", "tcp6"].map(|file| fs::read_to_string(format!("/proc/net/{file}")).unwrap_or_default()).concat();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let listeners = rows.filter(|row| row[3] == "0A" && open.contains(&format!("socket:[{}]", row[9]).into()));
    // The kernel may list a socket twice while others come and go.
    let addresses: std::collections::BTreeSet<&str> = listeners.map(|row| row[1]).collect();
    assert!(!addresses.is_empty() && addresses.iter().all(|address| address.starts_with("0100007F:")), "{addresses:?}");
}

#[test]
fn tcp_needs_the_token() {
    let cluster = Cluster::simulated("nodes=1");
    for request in ["GET /v1/jobs", "POST /PostJob", "GET /KillJob?jobId=1", "GET /nowhere"] {
        assert_eq!(cluster.http_with_token("wrong", request, "").0, 401, "{request}");
    }
    let over_tcp = || {
        let mut command = cluster.command("run -- echo hello");
        command.env("NEAP_URL", cluster.read("state/api.url").trim());
        command
    };
    assert_fails(over_tcp().output().unwrap(), 1, &["NEAP_TOKEN"]);
    assert_eq!(
        text(&over_tcp().env("NEAP_TOKEN", cluster.read("state/api.token")).output().unwrap().stdout),
        "hello\n"
    );

    cluster.crash("coordinator");
    fs::create_dir(cluster.path("neap")).unwrap();
    let file =
        format!("url = {:?}\ntoken = {:?}", cluster.read("state/api.url").trim(), cluster.read("state/api.token"));
    fs::write(cluster.path("neap/client.toml"), file).unwrap();
    let mut by_file = cluster.command("logs 1");
    by_file.env_remove("NEAP_URL").env("XDG_CONFIG_HOME", cluster.folder.path());
    assert_eq!(succeed(by_file), "hello");
}

#[test]
fn a_user_controls_only_their_own_jobs() {
    if !nix::unistd::Uid::effective().is_root() {
        return not_run("needs root, to act as a second user");
    }
    let cluster = Cluster::simulated("nodes=1");
    copy_program(NEAP, &cluster.path("neap"));
    let open_up = |name, mode| fs::set_permissions(cluster.path(name), Permissions::from_mode(mode)).unwrap();
    let as_stranger = |line: &str| {
        let mut command = Command::new(cluster.path("neap"));
        command.args(line.split(' ')).uid(54_321).gid(54_321).current_dir("/");
        command.env("NEAP_URL", format!("unix:{}", cluster.path("state/neap.sock").display())).output().unwrap()
    };
    open_up("", 0o755);
    assert_fails(as_stranger("jobs"), 3, &["Permission denied"]);
    open_up("state", 0o755);
    open_up("state/neap.sock", 0o666);

    cluster.script("serve model", "echo secret; exec sleep 600");
    for line in ["cancel model", "pause model", "scale model --max-gpu 2", "logs model"] {
        assert_fails(as_stranger(line), 1, &["job 1 is root's"]);
    }
    for line in [
        "submit --user root -- true",
        "drain sim-1",
        "limits set root --max-gpus 0",
        "policy apply /dev/null",
        "nodes remove sim-1",
        "backup /tmp/neap-never-written",
    ] {
        assert_fails(as_stranger(line), 1, &["only an administrator"]);
    }
    let shown = text(&as_stranger("show model --json").stdout);
    assert!(shown.contains("\"model\"") && !shown.contains("secret"));
    assert_eq!(text(&as_stranger("submit -- sleep 600").stdout), "2\n");
    assert_eq!(cluster.json("show 2")["user"], "54321");
    assert!(as_stranger("cancel 2").status.success());
}
