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
fn copies_of_a_trace_give_the_mean_and_the_range_of_each_wait() {
    // The second job waits for 1,000 s, less the time between the two submissions.
    let folder = with_trace("user,submit,duration,gpus\nada,0,1000,16\nbo,100,50,16\n");
    let (one, ten) = (folder.json(REPLAY), folder.json(&format!("{REPLAY} --copies 10 --jobs-out jobs.csv")));
    assert_eq!((&one["max_wait"], one.get("spread"), &ten["spread"]["copies"]), (&json!(900), None, &json!(10)));
    let [least, mean, most] = [&ten["spread"]["max_wait"][0], &ten["max_wait"], &ten["spread"]["max_wait"][1]];
    assert!(
        [840, least.as_u64().unwrap(), mean.as_u64().unwrap(), most.as_u64().unwrap(), 960].is_sorted_by(|a, b| a < b)
    );
    assert!(folder.read("jobs.csv").contains(",100,1000,1050,16"), "it does not show the trace itself");
    assert_eq!(folder.json(&format!("{REPLAY} --copies 10 --policy default --policy default")), json!([ten, ten]));
    assert!(folder.neap(&format!("{REPLAY} --copies 10")).contains("the mean of 10 copies"));
    assert_fails(folder.attempt(&format!("{REPLAY} --copies 0")), 2, &["--copies", "1..=1000"]);
}

#[test]
fn a_replay_honours_budgets_and_rebalancing() {
    let starts = |trace: &str, policy: &str| {
        let folder = with_trace(trace);
        fs::write(folder.path("mine.toml"), policy).unwrap();
        folder.neap(&format!("{REPLAY} --policy mine.toml --jobs-out jobs.csv"));
        let start = |line: &str| line.split(',').nth(2).unwrap().parse::<u64>().unwrap();
        Vec::from_iter(folder.read("jobs.csv").lines().skip(1).map(start))
    };
    let budget = "[[bank]]\nname = 'ml'\nmembers = ['ada']\nmonthly_gpu_hours = 1";
    let trace = "user,bank,submit,duration,gpus\nada,ml,0,7200,1\nada,ml,3000,60,1\nada,ml,4000,60,1\n";
    assert_eq!(starts(trace, budget), [0, 3000, 31 * 86_400]);

    let trace = "user,submit,duration,gpus,preemptible\nada,0,9000,8,true\nada,0,9000,8,true\nbo,100,60,8,true\n";
    let rebalanced = |after: &str| starts(trace, &format!("scheduling.rebalance_after = '{after}'"))[2];
    assert_eq!([rebalanced("0s"), rebalanced("10m")], [9000, 700]);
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
