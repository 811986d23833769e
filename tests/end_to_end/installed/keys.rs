//! What each NATS key can do, and how keys are issued and revoked.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use async_nats::ConnectErrorKind;
use neap_coordinator::keys::{Keys, Role};
use serde_json::json;

use super::Installed;
use crate::cluster::{assert_fails, eventually, idle, is_alive};

/// A subject, who may publish on it, and who may subscribe to it. The node is `n1`, and the gateway `g1`.
const SUBJECTS: &[(&str, &str, &str)] = &[
    ("neap.reports.n1", "node", "coordinator gateway operator"),
    ("neap.reports.n2", "", "coordinator gateway operator"),
    ("neap.commands.n1", "coordinator", "node operator"),
    ("neap.commands.n2", "coordinator", "operator"),
    ("neap-programs.n1", "coordinator", "node"),
    ("neap-programs.n2", "coordinator", ""),
    ("neap.output.n1", "coordinator node", "node operator"),
    ("neap.output.n2", "coordinator", "operator"),
    ("neap-replies.n1.x", "node", "coordinator node"),
    ("neap-replies.n2.x", "", "coordinator"),
    ("neap.gateways.g1", "gateway", "coordinator operator"),
    ("neap.gateways.g2", "", "coordinator operator"),
    ("neap.routes.g1", "coordinator", "gateway operator"),
    ("neap.routes.g2", "coordinator", "operator"),
    ("neap.roll-call", "coordinator", "node gateway operator"),
    ("neap.pulse", "coordinator", "node gateway operator"),
    ("neap.inspect.jobs", "operator", "inspector operator"),
    ("$SRV.PING", "operator", "inspector"),
    ("_INBOX.x.y", "inspector", "operator"),
    ("neap-inbox.x.y", "", "coordinator registrar"),
    ("neap-journal", "coordinator", ""),
    ("neap-archive.0", "coordinator", ""),
    ("$JS.API.STREAM.INFO.NEAP_JOURNAL", "coordinator", ""),
    ("$JS.API.STREAM.MSG.GET.NEAP_JOURNAL", "coordinator", ""),
    ("$JS.API.STREAM.DELETE.NEAP_JOURNAL", "", ""),
    ("$JS.API.CONSUMER.CREATE.NEAP_JOURNAL", "", ""),
    ("$JS.API.DIRECT.GET.NEAP_JOURNAL", "", ""),
    ("$SYS.REQ.CLAIMS.UPDATE", "registrar", ""),
    ("$SYS.REQ.SERVER.PING.CONNZ", "", ""),
];
/// A wildcard subject, and who may subscribe to it.
const WILDCARDS: &[(&str, &str)] = &[
    (">", ""),
    ("*.*", ""),
    ("*.*.*", ""),
    ("neap.>", "operator"),
    ("neap.commands.*", "operator"),
    ("neap-programs.*", ""),
];

#[tokio::test]
async fn each_key_is_refused_every_subject_that_is_not_its_own() {
    let mut site = Installed::running(0);
    for (kind, name) in [("nodes", "n1"), ("gateways", "g1")] {
        site.neap(&format!("{kind} add {name}"));
        site.neap(&format!("join {name}.neap --dir {name}"));
    }
    site.kill("s1/coordinator");
    let made =
        |role| Keys::read(&site.path("s1/coordinator/cluster.secret")).unwrap().credentials(&role, &BTreeSet::new());
    let keys = [
        ("coordinator", site.read("s1/coordinator/nats.creds")),
        ("node", site.read("n1/agent/nats.creds")),
        ("gateway", site.read("g1/gateway/nats.creds")),
        ("operator", site.read("s1/operator/nats.creds")),
        ("inspector", made(Role::Inspector)),
        ("registrar", made(Role::Registrar)),
    ];
    for (holder, key) in keys {
        let (nats, mut complaints) = site.nats(0, &key).await.unwrap();
        let publishing = SUBJECTS.iter().map(|&(subject, who, _)| ("publish", subject, who));
        let listening = SUBJECTS.iter().map(|&(subject, _, who)| (subject, who)).chain(WILDCARDS.iter().copied());
        for (verb, subject, who) in publishing.chain(listening.map(|(subject, who)| ("subscription", subject, who))) {
            match verb {
                "publish" => nats.publish(subject, "".into()).await.unwrap(),
                _ => drop(nats.subscribe(subject).await.unwrap()),
            }
            // The server answers in order, so once it has refused this message, it has decided on the one before.
            nats.publish("nobody.may", "".into()).await.unwrap();
            let mut refusals = Vec::new();
            while !refusals.last().is_some_and(|last: &String| last.contains("nobody.may")) {
                refusals.push(tokio::time::timeout(Duration::from_secs(30), complaints.recv()).await.unwrap().unwrap());
            }
            let is_refused = refusals[0].contains(&format!("violation for {verb} to \"{}\"", subject.to_lowercase()));
            assert_eq!(is_refused, !who.contains(holder), "{verb} to {subject} by the {holder}: {refusals:?}");
        }
    }
    let stranger = Keys::generate().credentials(&Role::Coordinator, &BTreeSet::new());
    assert_eq!(site.nats(0, &stranger).await.unwrap_err().kind(), ConnectErrorKind::AuthorizationViolation);
    let bare = async_nats::ConnectOptions::new().add_root_certificates(site.path("s1/ca.pem"));
    let refusal = bare.connect(format!("{}:4222", site.addresses[0])).await.unwrap_err();
    assert_eq!(refusal.kind(), ConnectErrorKind::AuthorizationViolation);
}

impl Installed {
    #[track_caller]
    fn await_refusal(&self, server: usize, key: &str) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        eventually(|| match runtime.block_on(self.nats(server, key)) {
            Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => Ok(()),
            other => Err(format!("{:?}", other.map(|_| "it is let in"))),
        });
    }
}

#[test]
fn a_removed_node_is_cut_off_for_good_and_can_be_added_afresh() {
    let mut site = Installed::running(1);
    let old = site.read("n1/agent/nats.creds");
    site.neap("backup before");
    site.neap("nodes remove n1");
    site.await_text("n1/agent.log", "lost the connection");
    site.await_refusal(0, &old);
    assert_fails(site.attempt("agent --config n1/agent.toml"), 1, &["another agent is using"]);
    site.kill("n1/agent");
    assert_fails(site.attempt("agent --config n1/agent.toml"), 1, &["revoked", "neap nodes add"]);
    assert_fails(site.attempt("nodes remove never-added"), 1, &["there is no node"]);

    // If NATS loses the revocation, the coordinator restores it from the journal.
    site.kill("s1/nats");
    fs::remove_dir_all(site.path("s1/neap-nats/accounts")).unwrap();
    site.start("s1/nats");
    site.await_refusal(0, &old);

    // If the journal loses the revocation, NATS still has it.
    site.kill("s1/coordinator");
    site.neap("restore before --replace --config s1/coordinator.toml");
    site.start("s1/coordinator");
    site.await_success("nodes add n1");
    site.neap("join n1.neap --dir n1");
    site.start("n1/agent");
    site.expect_node("n1", "ready", "");
    site.await_refusal(0, &old);
}

#[test]
fn a_new_key_shuts_the_old_one_out_and_leaves_jobs_running() {
    let mut site = Installed::running(1);
    site.script("submit", &idle("pid"));
    let (task, old) = (site.pids("pid", 1)[0], site.read("n1/agent/nats.creds"));
    site.neap("nodes add n1 --new-key");
    site.await_refusal(0, &old);
    site.neap("join n1.neap --dir n1");
    site.start("n1/agent");
    assert_eq!(site.neap("run -- echo again"), "again");
    assert!(is_alive(task));
    site.expect("1", json!({"state": "running", "attempt": 1}));
}

#[test]
fn three_servers_share_revocations_and_a_standbys_socket_reaches_the_leader() {
    let mut site = Installed::set_up(3);
    site.start_servers();
    site.add_node("n1");
    site.neap("nodes add n2");
    site.neap("join n2.neap --dir n2");
    let on = |site: &Installed, server: usize, line: &str| {
        let mut command = site.command(line);
        command.env("NEAP_URL", format!("unix:{}", site.path(&format!("s{server}/neap.sock")).display()));
        eventually(|| {
            let done = command.output().unwrap();
            if done.status.success() { Ok(crate::cluster::text(&done.stdout)) } else { Err(format!("{done:?}")) }
        })
    };
    for server in 1..=3 {
        assert_eq!(on(&site, server, "run -- echo hello"), "hello\n");
    }
    assert!(site.await_success("doctor --dir s1").matches("syncs each write").count() == 3);

    let token = site.token_of("alice");
    let leads = |at: &usize| site.read(&format!("s{at}/coordinator.log")).contains("leading");
    let (lost, key) = ((1..=3).find(leads).unwrap(), site.read("n2/agent/nats.creds"));
    ["coordinator", "nats"].iter().for_each(|service| site.kill(&format!("s{lost}/{service}")));
    on(&site, lost % 3 + 1, "nodes remove n2");
    let ran = site.attempt_with(&token, "run -- echo still");
    assert_eq!(ran.stdout, b"still\n", "{ran:?}");
    site.start(&format!("s{lost}/nats"));
    (0..3).for_each(|server| site.await_refusal(server, &key));
}
