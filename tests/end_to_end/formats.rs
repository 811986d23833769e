//! Every later build must open what is in `tests/formats/`. Each folder there was recorded with a release's binary, and
//! is named after its commit. Add folders for a new release, and change none.

mod messages;
mod stored;
mod unreleased;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use bytes::Bytes;
use neap_protocol::codec;
use serde_json::Value;

use crate::site::Site;

/// For each release, a cluster with jobs of every kind and state, in memory and in the archive.
const RELEASES: [&str; 1] = ["3afa9a4"];
/// A cluster in the middle of a rollout, with usage, a reservation and a planned drain. Its journal has no snapshot.
/// The agent's folder is as a power cut would leave it, before job 2's record had reached the disk.
const ROLLOUT: &str = "3afa9a4-rollout";
/// What `neap init`, `nodes add` and `login` wrote, and a backup with a token and a revoked key.
pub const INSTALLED: &str = "3afa9a4-installed";

pub fn fixture(cluster: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(cluster).join(name)
}

/// Splits a file that holds one MessagePack value after another.
fn messages(cluster: &str, name: &str) -> Vec<Bytes> {
    let (mut rest, mut messages) = (Bytes::from(fs::read(fixture(cluster, name)).unwrap_or_default()), Vec::new());
    while !rest.is_empty() {
        let mut unread = &rest[..];
        rmpv::decode::read_value(&mut unread).unwrap();
        messages.push(rest.split_to(rest.len() - unread.len()));
    }
    messages
}

/// Whether `new` has everything that `old` has. It may have more fields.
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
    /// The journal, with its archive.
    Journal,
    Backup,
}

fn lead_from(site: &mut Site, cluster: &str, source: Source) {
    match source {
        Source::Journal => {
            let first =
                fs::read_to_string(fixture(cluster, "journal.first")).map_or(1, |at| at.trim().parse().unwrap());
            site.replace_entries((first..).zip(messages(cluster, "journal")).collect());
        }
        Source::Backup => {
            fs::copy(fixture(cluster, "backup"), site.path("saved")).unwrap();
            site.neap("restore saved --config c1.toml");
        }
    }
    site.start("c1");
    site.expect_leader();
    if source == Source::Journal {
        for page in messages(cluster, "archive") {
            let subject = format!("neap-archive.{}", codec::decode::<Value>(&page).unwrap()["shelf"]);
            site.with_journal(async |nats, _| nats.publish(subject, page).await.unwrap().await.unwrap());
        }
    }
}

fn give_n1_the_agents_folder(site: &Site, cluster: &str) {
    let copy = Command::new("cp").arg("-R").args([fixture(cluster, "agent"), site.path("n1")]).status();
    assert!(copy.unwrap().success());
}
