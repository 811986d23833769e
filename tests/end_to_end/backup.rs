//! `neap backup` and `neap restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Cluster, assert_fails, await_death, eventually, idle, is_alive, until_exists};
use crate::site::Site;

pub fn restore_into_an_empty_nats(site: &mut Site) {
    ["c1", "nats1"].into_iter().for_each(|service| site.kill(service));
    fs::remove_dir_all(site.path("nats1")).unwrap();
    site.start("nats1");
    site.neap("restore saved --config c1.toml");
    site.start("c1");
    site.expect_leader();
}

#[test]
fn a_current_backup_loses_nothing_and_disturbs_no_job() {
    let mut site = Site::running(1, "archive_after = '0s'");
    site.neap("limits set ada --max-running-jobs 1");
    site.neap("run -- true");
    site.await_archived("1");
    let running = site.script("submit --user ada", &format!("echo >> starts; {}; exit 6", until_exists("go")));
    let held = site.script("submit --user ada", "true");
    site.expect(&running, json!({"state": "running"}));
    let before = (site.json("jobs --all"), site.neap("policy show"));
    site.neap("backup saved");
    assert_eq!(fs::metadata(site.path("saved")).unwrap().permissions().mode() & 0o777, 0o600);

    restore_into_an_empty_nats(&mut site);
    assert_eq!((site.json("jobs --all"), site.neap("policy show")), before);
    site.touch("go");
    site.expect(&running, json!({"state": "failed", "exit_code": 6}));
    site.expect(&held, json!({"state": "succeeded"}));
    site.lines("starts", 1);
}

#[test]
fn an_old_backup_starts_nothing_twice_and_stops_no_training() {
    let mut site = Site::running(1, "");
    let ended_since = site.script("submit -g 2", &until_exists("go"));
    let ran_since = site.script("submit -g 2", "echo >> runs");
    site.expect(&ended_since, json!({"state": "running"}));
    site.neap("backup saved");
    site.touch("go");
    site.neap(&format!("wait {ran_since}"));
    let unknown = site.script("submit -g 1", &format!("echo $$ >> unknown; {}", until_exists("end")));
    site.script("serve model", &idle("replica"));
    let (training, replica) = (site.pids("unknown", 1)[0], site.pids("replica", 1)[0]);

    restore_into_an_empty_nats(&mut site);
    site.expect(&ended_since, json!({"state": "failed"}));
    site.expect(&ran_since, json!({"state": "paused"}));
    await_death(replica);
    site.expect_node("n1", "unfit", "does not account for it");
    assert!(is_alive(training));
    assert_fails(site.attempt(&format!("cancel {unknown}")), 1, &[&format!("job {unknown}")]);
    let new = site.neap("submit -g 2 -- true");
    assert_eq!(new, "1000003");
    site.touch("end");
    site.expect(&new, json!({"state": "succeeded"}));
    site.lines("runs", 1);
}

#[test]
fn an_outcome_that_a_restore_has_lost_triggers_no_dependency() {
    let mut site = Site::running(1, "");
    let ended_since = site.script("submit -g 2", &until_exists("go"));
    let ran_since = site.script("submit -g 2", "true");
    let waiting = |job| ["--after", "--after-failure"].map(|flag| site.script(&format!("submit {flag} {job}"), "true"));
    let dependents = [&ended_since, &ran_since].map(waiting);
    site.expect(&ended_since, json!({"state": "running"}));
    site.neap("backup saved");
    site.touch("go");
    site.neap(&format!("wait {}", dependents[1][0]));

    restore_into_an_empty_nats(&mut site);
    let message = site.expect(&ended_since, json!({"state": "failed"}))["message"].to_string();
    assert!(message.contains("may have succeeded"), "{message}");
    site.expect(&ran_since, json!({"state": "paused"}));
    site.neap(&format!("cancel {ran_since}"));
    for job in dependents.as_flattened() {
        let message = site.expect(job, json!({"state": "paused"}))["message"].to_string();
        assert!(message.contains("whether that succeeded is not known"), "{message}");
    }
    site.neap(&format!("resume {}", dependents[0][0]));
    site.expect(&dependents[0][0], json!({"state": "succeeded"}));
}

#[test]
fn a_restore_refuses_a_bad_file_a_live_cluster_and_a_journal_with_jobs() {
    let mut site = Site::running(1, "");
    site.neap("run -- true");
    site.neap("backup saved");
    let saved = fs::read(site.path("saved")).unwrap();
    for bad in [&saved[..saved.len() - 1], b"", b"some text"] {
        fs::write(site.path("bad"), bad).unwrap();
        assert_fails(site.attempt("restore bad --config c1.toml"), 1, &["not a whole backup"]);
    }
    assert_fails(site.attempt("backup nowhere/saved"), 1, &["cannot write nowhere/saved"]);
    assert_fails(site.attempt("restore saved --replace --config c1.toml"), 1, &["stop every coordinator"]);
    site.neap("run -- true");
    site.kill("c1");
    assert_fails(site.attempt("backup saved"), 3, &["no coordinator"]);
    assert_eq!(fs::read(site.path("saved")).unwrap(), saved);
    assert_fails(site.attempt("restore saved --config c1.toml"), 1, &["already has a journal", "--replace"]);
    assert!(site.json("restore saved --replace --config c1.toml")["taken_at"].is_string());
    site.start("c1");
    site.expect_leader();
    assert_eq!(site.json("jobs --all").as_array().unwrap().len(), 1);
}

#[test]
fn up_starts_from_a_backup() {
    let mut cluster = Cluster::simulated("nodes=1");
    cluster.neap("run -- true");
    cluster.script("serve model", &idle("pids"));
    cluster.pids("pids", 1);
    cluster.neap("backup saved");
    cluster.stop(Signal::SIGTERM);
    assert_fails(cluster.up_command("--simulate nodes=1 --restore saved").output().unwrap(), 1, &["a new --dir"]);
    fs::remove_dir_all(cluster.path("state")).unwrap();
    cluster.start(cluster.up_command("--simulate nodes=1 --restore saved"));
    cluster.expect("1", json!({"state": "succeeded"}));
    cluster.pids("pids", 2);
}

#[test]
fn a_requeue_job_that_has_finished_or_moved_since_the_backup_is_paused() {
    let mut site = Site::running(1, "");
    site.set_scheduling("node_lost_after = '10s'");
    let moved = site.script("submit -g 2 --requeue", "echo $NEAP_NODE >> moved; exec sleep 600");
    site.lines("moved", 1);
    site.join("n2");
    let finished = site.script("submit -g 2 --requeue", &format!("echo >> finished; {}", until_exists("go")));
    [&moved, &finished].into_iter().for_each(|job| _ = site.expect(job, json!({"state": "running"})));
    site.neap("backup saved");
    site.touch("go");
    site.kill("n1");
    assert_eq!(site.lines("moved", 2), ["n1", "n2"]);

    restore_into_an_empty_nats(&mut site);
    site.join("n3");
    for job in [&finished, &moved] {
        let message = site.expect(job, json!({"state": "paused"}))["message"].to_string();
        assert!(message.contains("paused by a restore"), "{message}");
    }
    assert_eq!((site.read("moved"), site.read("finished")), ("n1\nn2\n".into(), "\n".into()));
}

#[test]
fn a_spare_node_from_a_rehearsal_does_not_stop_the_real_cluster() {
    let (mut real, mut rehearsal) = (Site::running(1, ""), Site::new(1, ""));
    real.neap("run -- true");
    real.neap(&format!("backup {}", rehearsal.path("saved").display()));
    rehearsal.neap("restore saved --config c1.toml");
    rehearsal.start("c1");
    rehearsal.join("n2");
    eventually(|| rehearsal.path("n2/positions").exists().then_some(()).ok_or("it has had no list".into()));
    rehearsal.kill("n2");
    fs::rename(rehearsal.path("n2"), real.path("n2")).unwrap();
    real.start("n2");
    real.await_text("c1.log", "n2 gets no commands: it follows another restore");
    real.neap("run -- true");
}
