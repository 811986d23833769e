//! The commands that read other schedulers' files, and need no cluster.

use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, assert_fails, text};

const REPLAY: &str = "replay trace.csv --simulate nodes=2,gpus=8";

fn with_trace(trace: &str) -> Cluster {
    let folder = Cluster::unstarted();
    fs::write(folder.path("trace.csv"), trace).unwrap();
    folder
}

#[test]
fn a_replay_writes_its_jobs_and_compares_policies() {
    let folder = with_trace("id,user,submit,duration,gpus\na,ada,5,100,8\n=b,ada,15,50,8\nhuge,bo,20,9,64\n");
    fs::write(folder.path("tight.toml"), "defaults.max_gpus = 8").unwrap();
    let shown = folder.neap(&format!("{REPLAY} --policy tight.toml --jobs-out jobs.csv --plot plot.svg"));
    assert!(shown.contains("simulated") && shown.contains("1 job (huge)"), "{shown}");
    let jobs = folder.read("jobs.csv");
    assert_eq!(jobs.lines().collect::<Vec<_>>(), ["id,submit,start,end,gpus", "a,5,5,105,8", "'=b,15,105,155,8"]);
    assert!(folder.read("plot.svg").starts_with("<svg"));

    let both = folder.json(&format!("{REPLAY} --policy default --policy tight.toml"));
    assert_eq!((&both[0]["mean_wait"], &both[1]["mean_wait"]), (&json!(0), &json!(45)));
}

#[test]
fn a_replay_that_is_refused_touches_no_file() {
    let trace = "submit,duration,gpus\n0,60,1\n9,soon,1\n";
    let folder = with_trace(trace);
    fs::write(folder.path("jobs.csv"), "earlier").unwrap();
    assert_fails(folder.attempt(&format!("{REPLAY} --jobs-out jobs.csv")), 1, &["line 3", "soon"]);
    fs::write(folder.path("trace.csv"), trace.replace("soon", "1")).unwrap();
    assert_fails(folder.attempt(&format!("{REPLAY} --jobs-out jobs.csv --plot trace.csv")), 1, &["inputs"]);
    assert_eq!((folder.read("jobs.csv"), folder.read("trace.csv")), ("earlier".into(), trace.replace("soon", "1")));
}

#[test]
fn an_imported_policy_is_one_that_neap_takes() {
    let folder = with_trace("user,bank,submit,duration,gpus\nalice,ml,0,60,8\nalice,ml,0,60,1\n");
    fs::write(folder.path("dump"), include_str!("../../fuzz/seeds/accounts/dump")).unwrap();
    let imported = folder.attempt("policy import dump");
    assert!(text(&imported.stderr).contains("not carried over: MaxTRESPerJob"), "{}", text(&imported.stderr));
    fs::write(folder.path("imported.toml"), imported.stdout).unwrap();
    assert_eq!(folder.json(&format!("{REPLAY} --policy imported.toml"))["max_wait"], 60);
}
