//! Checks the sample configuration files, which are the reference for their keys, and the policy guide's examples.

use std::fs;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{code_blocks, read};
use crate::cluster::{Cluster, text};

/// Parses a sample as if its commented-out keys and tables were in force.
fn uncommented(sample: &str) -> toml::Table {
    let is_toml = |line: &&str| line.parse::<toml::Table>().is_ok();
    let text = read(sample);
    let lines: Vec<_> = text.lines().map(|line| line.strip_prefix("# ").filter(is_toml).unwrap_or(line)).collect();
    lines.join("\n").parse().unwrap()
}

fn assert_shows_every_key<Config: Default + Serialize + DeserializeOwned>(sample: &str) {
    let shown = uncommented(sample);
    // JSON, unlike TOML, keeps the keys that are unset.
    for key in serde_json::to_value(Config::default()).unwrap().as_object().unwrap().keys() {
        assert!(shown.contains_key(key), "{sample} does not show `{key}`");
    }
    shown.try_into::<Config>().unwrap();
}

#[test]
fn each_services_sample_shows_every_key_with_a_valid_value() {
    assert_shows_every_key::<neap_agent::Config>("systemd/agent.toml");
    assert_shows_every_key::<neap_coordinator::Config>("systemd/coordinator.toml");
    assert_shows_every_key::<neap_gateway::Config>("systemd/gateway.toml");
}

#[test]
fn the_sample_policy_shows_every_key() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    for (name, value) in uncommented("systemd/policy.toml") {
        let (header, table) = match value.as_array() {
            Some(tables) => (format!("[[{name}]]"), &tables[0]),
            None => (format!("[{name}]"), &value),
        };
        // The refusal of an unknown key lists the known ones.
        fs::write(cluster.path("unknown.toml"), format!("{header}\nzzzzzz = 1")).unwrap();
        let refusal = text(&cluster.attempt("policy apply unknown.toml").stderr);
        let known = refusal.lines().find_map(|line| line.split_once("use one of: ")).expect(&refusal).1;
        for key in known.split(", ") {
            assert!(table.get(key).is_some(), "the sample's {header} does not show `{key}`");
        }
    }
}

#[test]
fn every_example_of_the_policy_guide_can_be_applied() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let examples = code_blocks("docs/admin/policy.md", "toml");
    assert!(!examples.is_empty());
    for example in examples {
        fs::write(cluster.path("example.toml"), example).unwrap();
        cluster.neap("policy apply example.toml");
    }
}
