//! What a release stored opens whole.

use std::fs;

use neap_files::text_file::read_toml;
use neap_policy::Policy;
use serde_json::{Value, json};

use super::{RELEASES, ROLLOUT, Source, fixture, give_n1_the_agents_folder, includes, lead_from, messages};
use crate::site::{Site, holds};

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
fn a_rollout_a_reservation_and_usage_open_from_the_journal_and_from_the_backup() {
    assert_eq!(recorded(ROLLOUT, "model.json")["serving"]["rollout"]["state"], "rolling");
    for source in [Source::Journal, Source::Backup] {
        let site = opened_rollout(source);
        for (line, file) in
            [("jobs --all", "jobs.json"), ("show model", "model.json"), ("usage --user ada", "usage.json")]
        {
            assert!(includes(&site.json(line), &recorded(ROLLOUT, file)), "{file}: {}", site.json(line));
        }
        let nodes = json!([{"reserved_for": 3}, {"labels": ["models"], "drain_at": "2100-01-01T00:00:00Z"}]);
        assert!(includes(&site.json("nodes"), &nodes), "{}", site.json("nodes"));
    }
}

#[test]
fn a_start_from_before_a_power_cut_is_not_repeated_and_queued_jobs_keep_their_environments() {
    let mut site = opened_rollout(Source::Journal);
    give_n1_the_agents_folder(&site, ROLLOUT);
    site.join("n1");
    site.expect("2", json!({"state": "failed", "message": "the task on n1: the node restarted"}));
    for (job, said) in [("3", "red"), ("4", "blue"), ("5", "red again")] {
        site.expect(job, json!({"state": "succeeded"}));
        assert_eq!(site.neap(&format!("logs {job}")), said);
    }
}

fn opened_rollout(source: Source) -> Site {
    let mut site = Site::new(1, "");
    // The nodes and the gateway are absent, and must not be given up before the jobs are read.
    site.edit("c1.toml", "'4s'", "'1h'");
    lead_from(&mut site, ROLLOUT, source);
    site
}
