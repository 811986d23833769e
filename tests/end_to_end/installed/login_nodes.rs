//! Login nodes: whom a host may vouch for, and until when.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use neap_service::login_node::Key;
use neap_spec::ids::NodeName;
use neap_spec::units::Time;
use nix::unistd::{User, geteuid};
use serde_json::json;

use super::Installed;
use crate::cluster::{NEAP, assert_fails, not_run, text};
use crate::programs::copy_program;

/// Adds the login node `l1`, and returns its key.
fn join(site: &Installed, flags: &str) -> Key {
    site.neap(&format!("login-nodes add l1 {flags}"));
    site.neap("join l1.neap --dir l1");
    Key::parse(&site.read("l1/login-node/signing.key")).unwrap()
}

fn pass(key: &Key, user: &str) -> String {
    key.vouch(&l1(), user, Time::now() + Duration::from_secs(300))
}

fn l1() -> NodeName {
    "l1".to_owned().try_into().unwrap()
}

#[test]
fn a_login_node_is_believed_about_ordinary_users_until_it_is_removed() {
    let mut site = Installed::running(0);
    let key = join(&site, "");
    site.start("s1/coordinator");
    assert!(site.await_success("login-nodes").contains("l1/"));
    let status = |token: &str| site.api(token, "GET /v1/status", "");
    let who = |token: &str| (status(token).1["user"].clone(), status(token).1["administrator"].clone());
    assert_eq!(who(&pass(&key, "alice")), (json!("alice"), json!(false)));
    assert_eq!(who(&pass(&key, "ada")), (json!("ada"), json!(false)));
    for refused in [pass(&key, "root"), key.vouch(&l1(), "alice", Time(1)), pass(&Key::generate().0, "alice")] {
        assert_eq!(status(&refused).0, 401);
    }
    // An administrator's token would have the powers that the login node withholds.
    assert_eq!(site.api(&pass(&key, "ada"), "POST /v1/tokens", "").0, 403);
    let make_token = |token: &str| site.api(token, "POST /v1/tokens", "").1["token"].as_str().unwrap().to_owned();
    let (made, unrelated) = (make_token(&pass(&key, "alice")), site.token_of("alice"));
    assert_eq!(status(&made).0, 200);

    assert_fails(site.attempt("login-nodes add l1"), 1, &["already", "--new-key"]);
    let second = join(&site, "--new-key --administrators");
    assert_eq!([pass(&key, "alice"), made].map(|token| status(&token).0), [401; 2]);
    assert_eq!(who(&pass(&second, "ada")), (json!("ada"), json!(true)));
    assert_eq!(status(&pass(&second, "root")).0, 401);

    let made = make_token(&make_token(&pass(&second, "alice")));
    site.neap("login-nodes remove l1");
    assert_eq!([pass(&second, "alice"), made, unrelated].map(|token| status(&token).0), [401, 401, 200]);
    assert_fails(site.attempt("login-nodes remove l1"), 1, &["no login node l1"]);
    assert!(site.neap("events").contains("l1, and 2 tokens made there"));
}

#[test]
fn the_service_vouches_for_its_callers_but_not_for_system_accounts() {
    if !geteuid().is_root() {
        return not_run("needs root, to act as other users");
    }
    let mut site = Installed::running(1);
    join(&site, "");
    copy_program(NEAP, &site.path("neap"));
    fs::set_permissions(site.path(""), Permissions::from_mode(0o755)).unwrap();
    let as_user = |site: &Installed, uid: u32, line: &str| {
        let mut command = Command::new(site.path("neap"));
        command.args(line.split(' ')).uid(uid).gid(uid).current_dir("/").env_clear();
        command.env("NEAP_LOGIN_NODE_SOCKET", site.path("l1/login-node.sock")).output().unwrap()
    };
    let daemon = User::from_name("daemon").unwrap().unwrap().uid.as_raw();
    assert_fails(as_user(&site, daemon, "jobs"), 3, &["systemctl status neap-login-node"]);
    site.start("l1/login-node");
    site.await_text("l1/login-node.log", "vouching");
    assert_fails(as_user(&site, daemon, "jobs"), 3, &["a system account's", "neap login"]);

    site.edit("l1/login-node.toml", "min_uid = 1000", "min_uid = 0");
    fs::remove_file(site.path("l1/login-node.log")).unwrap();
    site.start("l1/login-node");
    site.await_text("l1/login-node.log", "vouching");
    assert_fails(as_user(&site, 0, "jobs"), 3, &["a system account's"]);
    assert_fails(as_user(&site, 65_534, "jobs"), 3, &["a system account's"]);
    assert_fails(as_user(&site, 54_321, "jobs"), 3, &["has no name"]);
    assert_eq!(text(&as_user(&site, daemon, "submit -- true").stdout), "1\n");
    assert_eq!(site.json("show 1")["user"], "daemon");
    site.neap("login-nodes remove l1");
    assert_fails(as_user(&site, daemon, "jobs"), 1, &["whether it is still trusted"]);
}
