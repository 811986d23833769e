//! A journal that cannot be trusted stops the coordinator, and never a job.

use std::collections::BTreeMap;

use bytes::Bytes;
use neap_protocol::codec;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{assert_fails, eventually, idle, is_alive};
use crate::site::{Site, holds};

/// Starts a site with job 1 running, and returns the site and the job's process id.
fn with_a_job(settings: &str) -> (Site, u32) {
    let site = Site::running(1, settings);
    site.script("submit -g 1", &idle("pids"));
    site.expect("1", json!({"state": "running"}));
    let task = site.pids("pids", 1)[0];
    (site, task)
}

fn damage(entry: &mut Bytes) {
    let mut bytes = entry.to_vec();
    bytes[entry.len() / 2] ^= 0x10;
    *entry = bytes.into();
}

#[test]
fn a_damaged_decision_stops_the_coordinator_until_it_is_told_to_go_on() {
    let (mut site, task) = with_a_job("");
    site.neap("limits set ada --max-gpus 1");
    site.neap("drain n1:1");
    site.kill("c1");
    let mut entries = site.entries();
    let (&sequence, entry) = entries.iter_mut().find(|(_, entry)| holds(entry, "policy-set")).unwrap();
    damage(entry);
    site.replace_entries(entries);
    site.start("c1");
    site.expect_stop("c1", &[&format!("damaged: entry {sequence}"), "neap restore"]);

    site.neap("restore --as-is --config c1.toml");
    site.start("c1");
    site.expect_node("n1", "ready", "");
    site.neap("run -- true");
    site.expect("1", json!({"state": "running", "attempt": 1}));
    assert!(is_alive(task) && !site.neap("policy show").contains("ada"));
}

#[test]
fn a_newer_journal_asks_for_an_upgrade() {
    let (mut site, task) = with_a_job("");
    site.kill("c1");
    let mut newer = codec::encode(&json!({"format": 99, "checksum": u32::MAX}));
    let (body, checksum) = newer.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(body).to_be_bytes();
    site.with_journal(async |nats, _| nats.publish("neap-journal", newer.into()).await.unwrap().await.unwrap());
    site.start("c1");
    site.expect_stop("c1", &["it has format 99", "upgrade neap"]);
    assert_fails(site.attempt("restore --as-is --config c1.toml"), 1, &["upgrade neap"]);
    assert!(is_alive(task));
}

#[test]
fn an_empty_journal_stops_the_coordinator_until_the_old_one_is_back() {
    let (mut site, task) = with_a_job("");
    site.kill("c1");
    let entries = site.entries();
    site.replace_entries(BTreeMap::new());
    site.start("c1");
    site.expect_stop("c1", &["the journal is empty", "n1 belongs to another journal", "neap restore"]);

    site.replace_entries(entries);
    site.start("c1");
    site.expect("1", json!({"state": "running"}));
    site.neap("run -g 1 -- true");
    assert!(is_alive(task));
}

#[test]
fn a_node_notices_a_rollback_and_the_job_that_was_queued_then_is_not_run_again() {
    let (mut site, first) = with_a_job("");
    site.neap("drain n1");
    site.script("submit -g 1", &idle("pids"));
    let old = site.entries();
    site.neap("undrain n1");
    let second = site.pids("pids", 2)[1];
    site.kill("c1");
    site.replace_entries(old);
    site.start("c1");
    site.expect_stop("c1", &["rolled back", "n1 has acted on", "neap restore"]);
    // The coordinator has stored that it found a rollback, so it stops again without a report from that node.
    site.kill("n1");
    site.start("c1");
    site.expect_stop("c1", &["rolled back"]);

    site.neap("restore --as-is --config c1.toml");
    ["n1", "c1"].into_iter().for_each(|service| site.start(service));
    site.expect("2", json!({"state": "paused"}));
    site.expect_node("n1", "unfit", "of job 2, still runs");
    assert_fails(site.attempt("resume 2"), 1, &["still running on n1"]);
    assert!(is_alive(first) && is_alive(second));
}

#[test]
fn a_leader_notices_a_rollback_that_no_node_could() {
    let mut site = Site::running(0, "");
    site.expect_leader();
    let old = site.entries();
    site.neap("limits set ada --max-gpus 1");
    site.signal("c1", Signal::SIGSTOP);
    site.replace_entries(old);
    site.signal("c1", Signal::SIGCONT);
    site.expect_stop("c1", &["rolled back", "as this coordinator saw it"]);
}

#[test]
fn a_damaged_snapshot_falls_back_to_the_older_one() {
    let (mut site, task) = with_a_job("snapshot_every = '40K'");
    let is_snapshot = |entry: &Bytes| holds(entry, "through");
    let mut entries = eventually(|| {
        site.neap("run -- true");
        let entries = site.entries();
        let is_purged = !entries.contains_key(&1) && entries.values().filter(|entry| is_snapshot(entry)).count() == 2;
        if !is_purged || entries.values().last().is_some_and(is_snapshot) {
            return Err(format!("the journal has {:?}", entries.keys()));
        }
        Ok(entries)
    });
    let jobs = site.json("jobs --all");
    site.kill("c1");
    damage(entries.values_mut().rfind(|entry| is_snapshot(entry)).unwrap());
    site.replace_entries(entries.clone());
    site.start("c1");
    site.expect_leader();
    assert_eq!(site.json("jobs --all"), jobs);
    assert!(site.read("c1.log").contains("nothing is lost"));

    site.kill("c1");
    damage(entries.values_mut().find(|entry| is_snapshot(entry)).unwrap());
    site.replace_entries(entries);
    site.start("c1");
    site.expect_stop("c1", &["no snapshot is whole"]);
    assert!(is_alive(task));
}
