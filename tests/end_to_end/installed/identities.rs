//! Tokens, `neap login`, and the record of who did what.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::Installed;
use crate::cluster::{assert_fails, eventually, succeed, text};
use crate::gateway::replica_program;
use crate::site::holds;

#[test]
fn a_token_is_all_that_a_user_needs_and_is_stored_and_logged_nowhere() {
    let mut site = Installed::running(1);
    let token = site.neap("token create --user alice --name laptop --expires 30d");
    let at_home = |site: &Installed, line: &str, input: &str| {
        fs::write(site.path("input"), input).unwrap();
        let mut command = site.command(line);
        command.env_remove("NEAP_URL").env("XDG_CONFIG_HOME", site.path("home")).env("PASSWORD", "hunter2");
        command.stdin(File::open(site.path("input")).unwrap()).output().unwrap()
    };
    let login = format!("login {}", site.urls());
    let other_cluster = format!("{}_{}", token.rsplit_once('_').unwrap().0, "0".repeat(40));
    assert_fails(at_home(&site, &login, &other_cluster), 3, &["cannot trust"]);
    assert_fails(at_home(&site, &login, &token.replacen("neap_", "neap_0", 1)), 1, &["wrong"]);
    assert_fails(at_home(&site, &login, ""), 1, &["neap token create"]);
    assert_fails(at_home(&site, "login http://head.invalid:7410", &token), 1, &["use https"]);
    assert_fails(at_home(&site, "login http://127.0.0.1:7410", &token), 3, &["it has no TLS"]);
    assert!(!site.path("home").exists());
    assert_fails(at_home(&site, &login, &format!("\u{feff}{token}\r\n")), 0, &["you are alice;"]);
    assert_eq!(site.path("home/neap/client.toml").metadata().unwrap().mode() & 0o777, 0o600);
    assert_eq!(at_home(&site, "run -- echo hello", "").stdout, b"hello\n");
    assert_eq!(site.json("show 1")["user"], "alice");

    site.start("s1/coordinator");
    site.await_success("backup saved");
    let (secret, stored) = (token.split('_').nth(1).unwrap(), fs::read(site.path("saved")).unwrap());
    assert!(holds(&stored, "laptop") && !holds(&stored, secret));
    let shown = site.neap("token list") + &site.neap("events") + &site.all_logs();
    assert!(shown.contains("laptop") && ![secret, "hunter2", "SEED"].iter().any(|secret| shown.contains(secret)));

    assert_fails(at_home(&site, &format!("token revoke {token}"), ""), 0, &["is revoked"]);
    assert_fails(at_home(&site, "jobs", ""), 1, &["revoked", "home/neap/client.toml; delete that", "--socket"]);
    assert_fails(at_home(&site, "login https://127.0.0.1:1", &token), 3, &["usually 7410"]);
    fs::write(site.path("home/neap/client.toml"), format!("token = {token}")).unwrap();
    let refusal = text(&at_home(&site, "jobs", "").stderr);
    assert!(refusal.contains("line 1") && !refusal.contains(secret), "{refusal}");
}

#[test]
fn a_token_expires_and_cannot_make_one_that_outlasts_it() {
    let site = Installed::running(0);
    let parent = site.json("token create --user alice --expires 1h");
    let (_, child) = site.api(parent["token"].as_str().unwrap(), "POST /v1/tokens", r#"{"expires": "10y"}"#);
    assert_eq!((&child["user"], &child["expires_at"]), (&json!("alice"), &parent["expires_at"]));
    let (_, grandchild) = site.api(child["token"].as_str().unwrap(), "POST /v1/tokens", "");
    let sibling = site.json("token create --user alice");
    site.neap(&format!("token revoke {}", parent["id"].as_str().unwrap()));
    let status = |token: &Value| site.api(token["token"].as_str().unwrap(), "GET /v1/jobs", "").0;
    assert_eq!([&parent, &child, &grandchild, &sibling].map(status), [401, 401, 401, 200]);
    assert!(site.neap("events").contains("of alice, and 2 made with it"));

    let brief = site.neap("token create --user ada --expires 1s");
    let refusal =
        eventually(|| Some(site.api(&brief, "GET /v1/jobs", "")).filter(|reply| reply.0 == 401).ok_or(String::new()));
    assert!(refusal.1["error"].as_str().unwrap().contains("expired at"));
    assert_fails(site.attempt("token create --expires 0s"), 1, &["every token expires"]);
}

#[test]
fn a_users_token_opens_only_their_models() {
    let mut site = Installed::running(1);
    site.start("s1/gateway");
    let (alice, bob) = (site.token_of("alice"), site.token_of("bob"));
    for (token, name) in [(&alice, "hers"), (&bob, "his")] {
        let mut serve = site.command_with(token, &format!("serve {name} --wait --"));
        serve.arg(replica_program()).arg("one");
        succeed(serve);
    }
    let narrow = succeed(site.command_with(&alice, "token create --models-only"));
    let await_status = |token: &str, path: &str, status| {
        let ask = || site.https(7411, token, &format!("GET {path}"), "");
        eventually(|| Some(ask()).filter(|reply| reply.0 == status).ok_or_else(|| format!("{path}: {:?}", ask()))).1
    };
    for token in [&alice, &narrow] {
        await_status(token, "/hers/who", 200);
        await_status(token, "/his/who", 401);
        assert_eq!(site.https(7411, token, "POST /v1/who", r#"{"model": "his"}"#).0, 401);
        let listed = await_status(token, "/v1/models", 200);
        assert!(listed.contains("hers") && !listed.contains("his"), "{listed}");
    }
    assert_fails(site.attempt_with(&narrow, "jobs"), 1, &["only for models"]);
    site.neap(&format!("token revoke {narrow}"));
    await_status(&narrow, "/hers/who", 401);
    await_status(&alice, "/hers/who", 200);
    await_status(&site.neap("token create --user alice --expires 1s"), "/hers/who", 401);
}

#[test]
fn an_administrator_hands_a_users_job_only_the_variables_that_they_name() {
    let site = Installed::running(1);
    let ada = site.token_of("ada");
    let run = |line: &str, mine: &str| {
        let mut command = site.command_with(&ada, line);
        command
            .args(["--", "sh", "-c", "echo ${NEAP_TOKEN:-no token}, $MINE, ${KEY:-no key} >> seen; exec sleep 600"])
            .envs([("MINE", mine), ("KEY", "secret")]);
        succeed(command)
    };
    run("serve model --user alice -e MINE -e NEAP_TOKEN", "first");
    site.lines("seen", 1);
    run("update model", "second");
    assert_eq!(site.lines("seen", 2), ["no token, first, no key"; 2]);
}

#[test]
fn events_say_who_did_what_from_memory_and_from_the_archive() {
    let mut site = Installed::running(1);
    let alice = site.json("token create --user alice");
    let (token, id) = (alice["token"].as_str().unwrap(), alice["id"].as_str().unwrap());
    succeed(site.command_with(token, "submit --name nap -- sleep 600"));
    succeed(site.command_with(&site.token_of("ada"), "cancel 1"));
    site.neap("limits set alice --max-gpus 1");
    site.neap("drain n1:0");
    let story = |events: Value| -> Vec<String> {
        let line =
            |event: &Value| format!("{} {}", event["action"].as_str().unwrap(), event["detail"].as_str().unwrap());
        events.as_array().unwrap().iter().map(|event| line(event).split(" for ").last().unwrap().to_owned()).collect()
    };
    let all = site.json("events");
    let told = story(all.clone());
    assert_eq!(told[..2], ["policy-apply 0 banks, 0 associations", "node-add n1"]);
    assert_eq!(told[5..], ["cancel nap", r#"limits-set alice in default: {"max_gpus":1}"#, "drain n1:0"]);
    let own: Value = serde_json::from_str(&succeed(site.command_with(token, "events --json"))).unwrap();
    let who =
        |at: usize| (own[at]["user"].clone(), own[at]["token"] == id, own[at]["job"].clone(), own[at]["owner"].clone());
    assert_eq!(story(own.clone()), ["submit nap", "cancel nap"]);
    assert_eq!(
        [who(0), who(1)],
        [(json!("alice"), true, json!(1), json!("alice")), (json!("ada"), false, json!(1), json!("alice"))]
    );

    site.configure("s1/coordinator", "archive_after = '0s'");
    site.start("s1/coordinator");
    let is_archived = || {
        let pages = fs::read_dir(site.path("s1/neap-nats/jetstream")).unwrap().flatten();
        let page = |account: fs::DirEntry| fs::read(account.path().join("streams/NEAP_ARCHIVE/msgs/1.blk")).ok();
        pages.filter_map(page).any(|bytes| holds(&bytes, "n1:0"))
    };
    eventually(|| is_archived().then_some(()).ok_or("the events are not in the archive".to_owned()));
    site.await_success("jobs");
    assert_eq!(site.json("events"), all);
    assert_eq!(story(site.json("events --user ada")), ["cancel nap"]);
    assert_eq!(story(site.json("events -n 1")), ["drain n1:0"]);
}

#[test]
fn the_systems_authorities_count_only_for_a_token_that_pins_none() {
    let mut site = Installed::running(0);
    let attempt = |site: &Installed, token: &str| {
        site.command_with(token, "jobs").env("SSL_CERT_FILE", site.path("s1/ca.pem")).output().unwrap()
    };
    let for_another = format!("{}_{}", site.token_of("alice").rsplit_once('_').unwrap().0, "0".repeat(40));
    assert_fails(attempt(&site, &for_another), 3, &["cannot trust"]);

    // Make the chain end in a certificate that is not self-signed, as a chain from a public authority does.
    let chain = site.read("s1/coordinator/tls.pem");
    let own = chain.split_inclusive("-----END CERTIFICATE-----\n").next().unwrap();
    fs::write(site.path("s1/coordinator/tls.pem"), own.repeat(2)).unwrap();
    site.start("s1/coordinator");
    let token = site.await_success("token create --user alice");
    assert!(attempt(&site, &token).status.success());
    assert_fails(site.attempt_with(&token, "jobs"), 3, &["cannot trust"]);
}
