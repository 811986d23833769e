//! `neap init` and `neap join`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Installed;
use crate::cluster::{Cluster, assert_fails, eventually, idle, is_alive, succeed, text};
use crate::formats::{INSTALLED, fixture};

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let inside = |path: PathBuf| if path.is_dir() { files_in(&path) } else { vec![path] };
    fs::read_dir(folder).unwrap().flat_map(|entry| inside(entry.unwrap().path())).collect()
}

#[test]
fn every_file_with_a_key_in_it_is_private() {
    let site = Installed::set_up(3);
    let secret = site.read("s1/coordinator/cluster.secret");
    let has_key = |path: &PathBuf| {
        let text = fs::read_to_string(path).unwrap();
        ["PRIVATE KEY", "NKEY SEED", secret.trim()].iter().any(|mark| text.contains(mark))
    };
    let keys: Vec<PathBuf> = files_in(site.folder.path()).into_iter().filter(has_key).collect();
    assert_eq!(keys.len(), 3 * 7 + 2 + 1, "{keys:#?}");
    keys.iter().for_each(|path| assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600, "{}", path.display()));
    assert!(!site.path("s2/authority").exists());
}

#[test]
fn what_cannot_be_set_up_is_refused_and_nothing_is_overwritten() {
    let site = Installed::running(0);
    for (servers, advice) in [("a,b", "one server, or three"), ("a,a,b", "different"), ("https://a", "no scheme")] {
        assert_fails(site.attempt(&format!("init --dir new --servers {servers}")), 1, &[advice]);
    }
    assert_fails(site.attempt("init --dir new --renew"), 1, &["where `neap init` was run"]);
    assert!(!site.path("new").exists());
    let before = site.read("s1/ca.pem");
    assert_fails(site.attempt("init --dir s1"), 1, &["already has", "--renew"]);
    assert_eq!(site.read("s1/ca.pem"), before);

    assert_fails(site.attempt("nodes add a.b"), 2, &["letters"]);
    ["n1", "n2"].iter().for_each(|node| drop(site.neap(&format!("nodes add {node}"))));
    let doubtful = site.attempt("init --dir other --servers head.invalid --admin nobdy");
    assert_fails(doubtful, 0, &["head.invalid does not resolve", "no account nobdy"]);
    assert_fails(site.attempt("join n1.neap --dir other"), 1, &["another cluster"]);
    fs::write(site.path("saved.neap"), format!("\u{feff}{}", site.read("n1.neap").replace('\n', "\r\n"))).unwrap();
    site.neap("join saved.neap --dir n1");
    site.neap("doctor --dir n1");
    assert_fails(site.attempt("join n2.neap --dir n1"), 1, &["this file is for n2"]);
    fs::write(site.path("cut.neap"), site.read("n2.neap").split("------END USER").next().unwrap()).unwrap();
    let refusal = text(&site.attempt("join cut.neap --dir n2").stderr);
    assert!(refusal.contains("just as `neap nodes add`") && !refusal.contains("SU"), "{refusal}");
    fs::write(site.path("package.deb"), b"!<arch>\n\xfd7zXZ").unwrap();
    assert_fails(site.attempt("join package.deb --dir n2"), 1, &["not text", "just as `neap nodes add`"]);

    assert_fails(Cluster::simulated("nodes=1").attempt("nodes add n1"), 1, &["no keys", "neap init"]);
    fs::write(site.path("plain.toml"), "socket = 'plain.sock'\nlisten = '192.0.2.1:7410'").unwrap();
    assert_fails(site.attempt("coordinator --config plain.toml"), 1, &["in the clear", "[tls]"]);
}

#[test]
fn renewed_certificates_keep_tokens_nodes_and_jobs() {
    let mut site = Installed::running(1);
    let (token, before) = (site.token_of("alice"), site.read("s1/coordinator/tls.pem"));
    site.script("submit", &idle("pid"));
    let task = site.pids("pid", 1)[0];
    site.configure("s1/coordinator", "# Mine.");
    site.neap("init --dir s1 --renew");
    assert!(site.read("s1/coordinator/tls.pem") != before && site.read("s1/coordinator.toml").contains("# Mine."));
    site.start_servers();
    assert_eq!(succeed(site.command_with(&token, "run -- echo hello")), "hello");
    assert!(is_alive(task));
}

/// Follows the procedure in docs/admin/operations.md.
#[test]
fn every_key_can_be_replaced_while_jobs_run() {
    let mut site = Installed::running(1);
    site.script("submit", &idle("pid"));
    let (task, token) = (site.pids("pid", 1)[0], site.token_of("alice"));
    site.expect("1", serde_json::json!({"state": "running"}));
    site.neap("backup saved");
    ["s1/coordinator", "s1/nats", "n1/agent"].iter().for_each(|service| site.kill(service));
    fs::rename(site.path("s1"), site.path("s1.old")).unwrap();
    ["ca.pem", "agent.toml"].iter().for_each(|file| fs::remove_file(site.path("n1").join(file)).unwrap());
    site.neap(&format!("init --dir s1 --servers {}", site.addresses[0]));
    site.start("s1/nats");
    site.neap("restore saved --config s1/coordinator.toml");
    site.start("s1/coordinator");
    site.await_success("jobs");
    site.add_node("n1");
    assert!(is_alive(task));
    site.expect("1", serde_json::json!({"state": "running", "attempt": 1}));
    assert_fails(site.attempt_with(&token, "jobs"), 3, &["cannot trust"]);
}

#[tokio::test]
async fn a_stored_setup_works_with_its_keys_its_token_and_its_revocation() {
    let mut site = Installed::set_up(1);
    fs::remove_dir_all(site.path("s1")).unwrap();
    let mut unpack = Command::new("tar");
    unpack.arg("-xzf").arg(fixture(INSTALLED, "setup.tar.gz")).arg("-C").arg(site.folder.path());
    succeed(unpack);
    for file in files_in(site.folder.path()) {
        let moved = fs::read_to_string(&file).unwrap().replace("/tmp/recorded", site.folder.path().to_str().unwrap());
        fs::write(file, moved.replace("127.0.4.4", &site.addresses[0].to_string())).unwrap();
    }
    // Renew the certificates, which name another address and will expire. Keep the coordinator's stored NATS key.
    let key = site.read("s1/coordinator/nats.creds");
    site.neap("init --dir s1 --renew");
    fs::write(site.path("s1/coordinator/nats.creds"), key).unwrap();
    fs::copy(fixture(INSTALLED, "backup"), site.path("saved")).unwrap();
    site.start("s1/nats");
    site.neap("restore saved --config s1/coordinator.toml");
    ["s1/coordinator", "s1/gateway"].iter().for_each(|service| site.start(service));
    site.await_success("jobs");

    let mut at_home = site.command("token list");
    at_home.env_remove("NEAP_URL").env("XDG_CONFIG_HOME", site.path("home"));
    assert!(succeed(at_home).contains("laptop"));
    ["n1", "n2"].iter().for_each(|node| drop(site.neap(&format!("join {node}.neap --dir {node}"))));
    assert!(site.nats(0, &site.read("n1/agent/nats.creds")).await.is_ok());
    eventually(|| {
        let said = text(&site.attempt("doctor --dir n2").stdout);
        said.contains("revoked").then_some(()).ok_or(said)
    });
    eventually(|| Some(site.json("gateways")).filter(|all| all[0].is_object()).ok_or("no gateway".to_owned()));
}
