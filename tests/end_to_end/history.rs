//! State that stays bounded as history grows.

mod long;

use std::fs;

use serde_json::json;
use uuid::Uuid;

use crate::cluster::{assert_fails, eventually, ids};
use crate::site::{Site, holds};

#[test]
fn the_journal_stays_short_and_finished_jobs_stay_readable() {
    let mut site = Site::running(1, "snapshot_every = '64K'\narchive_after = '0s'");
    assert_eq!(site.script("submit --name first", "echo words; exit 3"), "1");
    let first = site.expect("1", json!({"state": "failed"}));
    (2..=60).for_each(|_| _ = site.neap("run -- true"));
    site.await_archived("60");
    let entries = site.entries();
    assert!(entries.len() < 60 && !entries.values().any(|entry| holds(entry, "echo words")), "{:?}", entries.keys());

    site.kill("c1");
    site.start("c1");
    site.expect_leader();
    assert_eq!(site.json("show 1"), first);
    assert_eq!(ids(&site.json("jobs --all")), (1..=60).collect::<Vec<_>>());
    assert_eq!((site.neap("logs 1"), site.neap("why 2")), ("words".into(), "succeeded: it exited with code 0".into()));
    assert_fails(site.attempt("wait 2 1"), 1, &["job 1 failed"]);
    assert_fails(site.attempt("show 61"), 1, &["there is no job"]);
}

#[test]
fn a_snapshot_larger_than_a_message_is_loaded() {
    let mut site = Site::running(1, "snapshot_every = '64K'");
    site.neap("drain n1");
    // Each job gets its own values, since a snapshot stores equal environments only once.
    let incompressible = || String::from_iter((0..2500).map(|_| Uuid::new_v4().to_string()));
    let environment = || (0..4).map(|number| (format!("LARGE_{number}"), incompressible()));
    let submit = || site.with_script("submit", "test ${#LARGE_3} = 90000").envs(environment()).output().unwrap();
    // The journal is purged up to a snapshot only once a later snapshot is complete, so keep submitting.
    eventually(|| {
        assert!(submit().status.success());
        let entries = site.entries();
        let parts =
            entries.values().skip_while(|entry| !holds(entry, "through")).take_while(|entry| holds(entry, "through"));
        (!entries.contains_key(&1) && parts.count() > 2).then_some(()).ok_or(format!("{:?}", entries.keys()))
    });
    let jobs = site.json("jobs");
    site.kill("c1");
    site.start("c1");
    site.expect_leader();
    assert_eq!(site.json("jobs"), jobs);
    site.neap("undrain n1");
    site.neap("wait 1 2 3");
}

#[test]
fn old_output_and_old_history_are_removed() {
    let mut site = Site::running(0, "archive_after = '0s'\nkeep_history = '6s'");
    site.configure("n1", "keep_output = '1s'");
    site.join("n1");
    let running = site.script("submit", "echo still needed; exec sleep 600");
    site.neap("run -- echo old");
    site.await_error("logs 2", "keep_output");
    let journal = fs::read_dir(site.path("n1/output")).unwrap().next().unwrap().unwrap();
    assert_eq!(fs::read_dir(journal.path()).unwrap().count(), 1);
    site.await_error("show 2", "keep_history");
    assert_eq!(site.neap(&format!("logs {running}")), "still needed");
}

#[test]
fn only_a_leader_that_is_told_to_changes_how_long_history_is_kept() {
    let mut site = Site::running(0, "");
    site.expect_leader();
    let days = |site: &Site| {
        let archive = site.with_journal(async |nats, _| nats.get_stream("NEAP_ARCHIVE").await.unwrap());
        archive.cached_info().config.max_age.as_secs() / 86_400
    };
    site.configure("c2", "keep_history = '2d'");
    site.start("c2");
    site.await_text("c2.log", "standing by");
    assert_eq!(days(&site), 365);
    site.kill("c1");
    eventually(|| Some(days(&site)).filter(|&days| days != 2).map_or(Ok(()), |days| Err(days.to_string())));
}

#[test]
fn a_model_and_an_array_are_shown_the_same_from_the_archive_as_from_memory() {
    let mut site = Site::running(1, "");
    site.script("serve model --public --expose /extra", "exec sleep 600");
    site.expect("1", json!({"state": "running"}));
    site.neap("update model");
    site.neap("cancel model");
    site.script("submit --array 1-2 --after-any 1 --time 1h --nice 3", "exit $((NEAP_ARRAY_INDEX - 1))");
    let ends = [("1", "cancelled"), ("2", "failed"), ("2_1", "succeeded"), ("2_2", "failed")];
    let in_memory = ends.map(|(job, state)| site.expect(job, json!({"state": state})));

    site.kill("c1");
    fs::write(site.path("c1.toml"), format!("archive_after = '0s'\n{}", site.read("c1.toml"))).unwrap();
    site.start("c1");
    site.expect_leader();
    site.await_archived("2");
    assert_eq!(ends.map(|(job, _)| site.json(&format!("show {job}"))), in_memory);
}
