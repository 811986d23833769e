//! Every later build must open what is in `tests/formats/`. Add a folder for a new format, and change none.

mod release;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use neap_protocol::codec;
use neap_protocol::routes::{GatewayReport, Routes};
use neap_protocol::wire::{Commands, Report};
use serde_json::{Value, json};

use crate::site::{Site, holds};

const FIXTURES: [&str; 2] = ["1", "2"];
/// A cluster with a gateway, stopped in the middle of a rollout.
const SERVING: &str = "3";
/// A cluster from `neap init`, with tokens, a revoked key and events. `installed::setup` opens its configuration.
pub const INSTALLED: &str = "4";
/// A cluster with a queue, usage, a reservation and a planned drain.
const SHARING: &str = "5";
/// A cluster with an archived script, an array that is under way, and a job that waits for it.
const SWEEPING: &str = "6";
/// A snapshot whose jobs share environments, and a node whose power was cut before job 1's record reached the disk.
const COMPACT: &str = "7";

pub fn fixture(number: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(number).join(name)
}

/// The file has one message after another.
fn messages(number: &str, name: &str) -> Vec<Bytes> {
    let (mut rest, mut messages) = (Bytes::from(fs::read(fixture(number, name)).unwrap_or_default()), Vec::new());
    while !rest.is_empty() {
        let mut unread = &rest[..];
        rmpv::decode::read_value(&mut unread).unwrap();
        messages.push(rest.split_to(rest.len() - unread.len()));
    }
    messages
}

/// Fields may be added.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| includes(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// With its archive.
    Journal,
    Backup,
}

fn lead_from(site: &mut Site, number: &str, source: Source) {
    match source {
        Source::Journal => {
            let first = fs::read_to_string(fixture(number, "journal.first")).map_or(1, |at| at.trim().parse().unwrap());
            site.replace_entries((first..).zip(messages(number, "journal")).collect());
        }
        Source::Backup => {
            fs::copy(fixture(number, "backup"), site.path("saved")).unwrap();
            site.neap("restore saved --config c1.toml");
        }
    }
    site.start("c1");
    site.expect_leader();
    if source == Source::Journal {
        for page in messages(number, "archive") {
            let subject = format!("neap-archive.{}", codec::decode::<Value>(&page).unwrap()["shelf"]);
            site.with_journal(async |nats, _| nats.publish(subject, page).await.unwrap().await.unwrap());
        }
    }
}

fn give_n1_the_agents_folder(site: &Site, number: &str) {
    let copy = Command::new("cp").arg("-R").args([fixture(number, "agent"), site.path("n1")]).status();
    assert!(copy.unwrap().success());
}

#[track_caller]
fn assert_has_the_jobs(site: &Site, number: &str) {
    let (jobs, recorded) = (site.json("jobs --all"), fs::read(fixture(number, "jobs.json")).unwrap());
    assert!(includes(&jobs, &serde_json::from_slice(&recorded).unwrap()), "{jobs}");
    assert!(site.neap("policy show").contains("gpu_quota = 2"));
}

#[test]
fn stored_journals_snapshots_archives_and_agent_records_open() {
    assert!(messages("2", "journal").iter().any(|entry| holds(entry, "through")), "it has no snapshot");
    for number in FIXTURES {
        let mut site = Site::new(1, "");
        lead_from(&mut site, number, Source::Journal);
        assert_has_the_jobs(&site, number);

        give_n1_the_agents_folder(&site, number);
        site.join("n1");
        site.expect("9", json!({"name": "ending", "state": "failed", "exit_code": 7}));
        site.expect("10", json!({"name": "held", "state": "succeeded"}));
        assert_eq!(site.json("show 6")["tasks"][0]["exit"]["cause"], "lost");
        assert_eq!(site.neap("logs 6 --attempt 1"), "so far");
    }
}

#[test]
fn a_stored_rollout_opens_from_its_journal_and_from_its_backup() {
    let recorded: Value = serde_json::from_slice(&fs::read(fixture(SERVING, "model.json")).unwrap()).unwrap();
    assert_eq!(recorded["serving"]["rollout"]["state"], "rolling");
    for source in [Source::Journal, Source::Backup] {
        let mut site = Site::new(1, "");
        // Neither the node nor the gateway is here, and neither must be given up before the jobs are read.
        fs::write(site.path("c1.toml"), site.read("c1.toml").replace("'4s'", "'1h'")).unwrap();
        lead_from(&mut site, SERVING, source);
        assert!(includes(&site.json("show model"), &recorded), "{}", site.json("show model"));
        if source == Source::Journal {
            give_n1_the_agents_folder(&site, SERVING);
            site.start("n1");
            site.await_text("n1.log", "with 2 tasks adopted");
        }
    }
}

#[test]
fn stored_tokens_and_events_open_from_the_journal_and_from_a_backup() {
    assert!(messages(INSTALLED, "journal").iter().any(|entry| holds(entry, "through")), "it has no snapshot");
    for source in [Source::Journal, Source::Backup] {
        let mut site = Site::new(1, "");
        lead_from(&mut site, INSTALLED, source);
        assert_has_the_jobs(&site, INSTALLED);
        for (line, file) in [("token list", "tokens.json"), ("events --since 36000d", "events.json")] {
            let (shown, recorded) = (site.json(line), fs::read(fixture(INSTALLED, file)).unwrap());
            assert!(includes(&shown, &serde_json::from_slice(&recorded).unwrap()), "{shown}");
        }
        give_n1_the_agents_folder(&site, INSTALLED);
        site.join("n1");
        site.expect("2", json!({"name": "ending", "state": "failed", "exit_code": 7}));
        assert_eq!(site.neap("logs 1"), "hello");
    }
}

#[test]
fn stored_usage_queues_and_reservations_open_from_the_journal_and_from_a_backup() {
    assert!(messages(SHARING, "journal").iter().any(|entry| holds(entry, "through")), "it has no snapshot");
    for source in [Source::Journal, Source::Backup] {
        let mut site = Site::new(1, "");
        // A silent node would lose its reservation.
        fs::write(site.path("c1.toml"), site.read("c1.toml").replace("'4s'", "'1h'")).unwrap();
        lead_from(&mut site, SHARING, source);
        assert_has_the_jobs(&site, SHARING);
        let (usage, recorded) = (site.json("usage --user ada"), fs::read(fixture(SHARING, "usage.json")).unwrap());
        assert!(includes(&usage, &serde_json::from_slice(&recorded).unwrap()), "{usage}");
        let node = json!([{"labels": ["ib"], "reserved_for": 4, "drain_at": "2100-01-01T00:00:00Z"}]);
        assert!(includes(&site.json("nodes"), &node), "{}", site.json("nodes"));
        assert!(site.neap("policy show").contains("name = \"fast\""));
    }
}

#[test]
fn stored_arrays_dependencies_and_scripts_open_from_the_journal_and_from_a_backup() {
    assert!(messages(SWEEPING, "journal").iter().any(|entry| holds(entry, "through")), "it has no snapshot");
    for source in [Source::Journal, Source::Backup] {
        let mut site = Site::new(1, "");
        fs::write(site.path("c1.toml"), site.read("c1.toml").replace("'4s'", "'1h'")).unwrap();
        lead_from(&mut site, SWEEPING, source);
        assert_has_the_jobs(&site, SWEEPING);
        let (array, recorded) = (site.json("show 2"), fs::read(fixture(SWEEPING, "array.json")).unwrap());
        assert!(includes(&array, &serde_json::from_slice(&recorded).unwrap()), "{array}");
        if source == Source::Journal {
            site.neap("drain n1");
            site.join("n2");
            site.expect(&site.neap("rerun 1"), json!({"id": 8, "state": "succeeded"}));
            assert_eq!(site.neap("logs 8"), "a script with 0.1");
        }
    }
}

#[test]
fn stored_shared_environments_and_starts_open_from_the_journal_and_from_a_backup() {
    assert!(messages(COMPACT, "journal").iter().any(|entry| holds(entry, "through")), "it has no snapshot");
    for source in [Source::Journal, Source::Backup] {
        let mut site = Site::new(1, "");
        fs::write(site.path("c1.toml"), site.read("c1.toml").replace("'4s'", "'1h'")).unwrap();
        lead_from(&mut site, COMPACT, source);
        assert_has_the_jobs(&site, COMPACT);
        if source == Source::Journal {
            give_n1_the_agents_folder(&site, COMPACT);
            site.join("n1");
            site.expect("1", json!({"state": "failed", "message": "the task on n1: the node restarted"}));
            for (job, said) in [("2", "red"), ("3", "blue"), ("4", "red again")] {
                site.expect(job, json!({"state": "succeeded"}));
                assert_eq!(site.neap(&format!("logs {job}")), said);
            }
        }
    }
}

#[test]
fn a_stored_backup_is_restored() {
    let mut site = Site::new(1, "");
    lead_from(&mut site, "2", Source::Backup);
    assert_has_the_jobs(&site, "2");
}

fn assert_fields_are_kept<T: serde::Serialize + serde::de::DeserializeOwned>(messages: Vec<Bytes>) {
    assert!(!messages.is_empty());
    for old in messages {
        let new = codec::encode(&codec::decode::<T>(&old).unwrap());
        assert!(includes(&codec::decode(&new).unwrap(), &codec::decode(&old).unwrap()));
    }
}

#[test]
fn messages_keep_every_field_that_an_older_service_reads() {
    for number in FIXTURES.into_iter().chain([SERVING, INSTALLED]) {
        assert_fields_are_kept::<Commands>(messages(number, "commands"));
        assert_fields_are_kept::<Report>(messages(number, "reports"));
    }
    assert_fields_are_kept::<Routes>(messages(SERVING, "routes"));
    assert_fields_are_kept::<GatewayReport>(messages(SERVING, "gateways"));
}

/// Publishes until a message on `heard` has the text.
fn exchange(site: &Site, (subject, body): (&'static str, Bytes), (heard, text): (&'static str, &str)) {
    site.with_journal(async |context, _| {
        let nats = context.client();
        let mut replies = nats.subscribe(heard).await.unwrap();
        for _ in 0..120 {
            nats.publish(subject, body.clone()).await.unwrap();
            let reply = tokio::time::timeout(Duration::from_millis(500), replies.next()).await;
            if reply.is_ok_and(|reply| holds(&reply.unwrap().payload, text)) {
                return;
            }
        }
        panic!("nothing on {heard} had {text:?}");
    });
}

#[test]
fn an_agent_obeys_an_older_coordinator() {
    let mut site = Site::new(1, "");
    site.start("n1");
    exchange(&site, ("neap.commands.n1", messages("1", "commands").remove(0)), ("neap.reports.n1", "exited"));
}

#[test]
fn a_coordinator_commands_an_older_agent() {
    let site = Site::running(0, "");
    site.expect_leader();
    let report = || ("neap.reports.n1", messages("1", "reports").remove(0));
    exchange(&site, report(), ("neap.commands.n1", "commands"));
    site.neap("submit -g 2 -- true");
    exchange(&site, report(), ("neap-programs.n1", "SIMULATED-n1-1"));
}
