//! All that a release stored for one cluster, with jobs of every kind and state, in memory and in the archive.

use std::fs;

use neap_files::text_file::read_toml;
use neap_policy::Policy;
use neap_protocol::routes::{GatewayReport, Routes};
use neap_protocol::wire::{Commands, Report};
use serde_json::{Value, json};

use super::{Source, assert_fields_are_kept, fixture, give_n1_the_agents_folder, includes, lead_from, messages};
use crate::site::{Site, holds};

/// Each folder is named after its release's commit.
const RELEASES: [&str; 1] = ["3afa9a4"];

fn recorded(release: &str, file: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(release, file)).unwrap()).unwrap()
}

fn opened(release: &str, source: Source) -> Site {
    let mut site = Site::new(1, "");
    let (own, stored) =
        (site.read("c1.toml"), fs::read_to_string(fixture(release, "config/coordinator.toml")).unwrap());
    let is_address = |line: &&str| line.starts_with("nats.url");
    let lines: Vec<&str> =
        stored.lines().filter(|line| !is_address(line)).chain(own.lines().find(is_address)).collect();
    fs::write(site.path("c1.toml"), lines.join("\n")).unwrap();
    lead_from(&mut site, release, source);
    site
}

#[test]
fn every_job_token_and_event_opens_from_the_journal_and_from_the_backup() {
    for (release, source) in RELEASES.into_iter().flat_map(|each| [(each, Source::Journal), (each, Source::Backup)]) {
        assert!(messages(release, "journal").iter().any(|entry| holds(entry, "through")), "it has no snapshot");
        let site = opened(release, source);
        let lists = [
            ("jobs --all", "jobs.json"),
            ("token list", "tokens.json"),
            ("events --since 36000d -n 1000", "events.json"),
            ("policy show", "policy.json"),
        ];
        for (line, file) in lists {
            assert!(includes(&site.json(line), &recorded(release, file)), "{file}: {}", site.json(line));
        }
        for detail in recorded(release, "details.json").as_array().unwrap() {
            let shown = site.json(&format!("show {}", detail["id"]));
            assert!(includes(&shown, detail), "{shown}\nwas\n{detail}");
        }
    }
}

#[test]
fn the_agents_records_open_and_finished_jobs_run_again() {
    for release in RELEASES {
        let mut site = opened(release, Source::Journal);
        give_n1_the_agents_folder(&site, release);
        site.start("n1");
        site.expect("19", json!({"name": "ending", "state": "failed", "exit_code": 7}));
        assert_eq!(site.neap("logs 19"), "last words");
        assert_eq!(site.neap("logs 1"), "0.1 inherited-key");
        // One is in the archive, and the other in memory.
        for job in ["1", "10"] {
            let again = site.json(&format!("rerun {job} -g 2"));
            assert!(includes(&again, &json!({"name": "script", "request": {"gpus": 2, "time": "10m"}})), "{again}");
        }
    }
}

#[test]
fn the_policy_and_the_configuration_files_are_read() {
    for release in RELEASES {
        let path = |name: &str| fixture(release, &format!("config/{name}.toml"));
        Policy::parse(&fs::read_to_string(path("policy")).unwrap()).unwrap();
        read_toml::<neap_agent::Config>(&path("agent")).unwrap().check().unwrap();
        for prefix in ["", "init-"] {
            read_toml::<neap_coordinator::Config>(&path(&format!("{prefix}coordinator"))).unwrap();
            read_toml::<neap_gateway::Config>(&path(&format!("{prefix}gateway"))).unwrap();
        }
    }
}

#[test]
fn its_messages_keep_every_field() {
    for release in RELEASES {
        assert_fields_are_kept::<Commands>(messages(release, "commands"));
        assert_fields_are_kept::<Report>(messages(release, "reports"));
        assert_fields_are_kept::<Routes>(messages(release, "routes"));
        assert_fields_are_kept::<GatewayReport>(messages(release, "gateways"));
    }
}
