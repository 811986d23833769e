//! Queues, labels, planned drains, dry runs and usage, on a running cluster.

use std::fs;

use serde_json::{Value, json};

use crate::cluster::{Cluster, assert_fails, idle, text};
use crate::site::Site;

#[test]
fn a_queue_has_its_own_nodes_banks_times_and_limits() {
    let cluster = Cluster::simulated("nodes=1,gpus=2 --simulate nodes=1,gpus=2,label=ib");
    let policy = "bank = [{ name = 'ml' }]\nassociation = [{ user = 'ada', bank = 'ml' }]
        [[queue]]\nname = 'fast'\nbanks = ['ml']\nlabels = ['IB']\ndefault_time = '1h'\nmax_time = '2h'\nmax_gpus = 1";
    cluster.apply_policy(policy);
    let first = cluster.script("submit --user ada -q fast -g 1", &idle("first"));
    let shown = cluster.expect(&first, json!({"state": "running"}));
    assert_eq!((&shown["tasks"][0]["node"], &shown["request"]["time"]), (&json!("sim-2"), &json!("1h")));
    let second = cluster.script("submit --user ada -q fast -g 1", "true");
    let why = cluster.neap(&format!("why {second}"));
    for words in ["held: max_gpus in the queue fast is 1", "to clear it:", "line: 1 of 1", "priority:", "should fit in"]
    {
        assert!(why.contains(words), "{why}");
    }
    let whole_node = cluster.script("submit --user bo -g 2 --constraint ib", "true");
    assert!(cluster.neap(&format!("why {whole_node}")).contains("expected start:"));
    assert_eq!(cluster.script("run --user ada -g 1 --constraint ib", "echo $NEAP_NODE"), "sim-2");
    assert_fails(cluster.attempt("submit --user bo -q fast -- true"), 1, &["is for ml"]);
    assert_fails(cluster.attempt("submit --user ada -q fats -- true"), 1, &["no queue", "fast"]);
    assert_fails(cluster.attempt("submit --user ada -q fast -t 3h -- true"), 1, &["2h"]);
    assert_fails(cluster.attempt("submit --constraint nvlink -- true"), 1, &["nvlink"]);
    cluster.neap(&format!("cancel {first}"));
    cluster.neap(&format!("wait {second}"));
}

#[test]
fn a_planned_drain_admits_only_jobs_that_end_before_it() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    cluster.neap("drain sim-1 --at +2h");
    let long = cluster.script("submit -g 1 -t 3h", "true");
    assert_eq!(cluster.json(&format!("why {long}"))["reasons"][0]["code"], "planned-drain");
    cluster.neap("run -g 1 -t 1h -- true");
    cluster.neap("undrain sim-1");
    cluster.neap(&format!("wait {long}"));
    cluster.neap("drain sim-1 --at +1s");
    cluster.expect_node("sim-1", "drained", "");
}

#[test]
fn dry_runs_say_what_would_happen_and_change_nothing() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    cluster.script("serve model --user ada --min-gpu 1 --max-gpu 4", &idle("replicas"));
    cluster.expect("model", json!({"replicas": 4}));
    let tried = serde_json::from_str::<Value>(&cluster.neap("submit -g 2 --dry-run --json -- true")).unwrap();
    assert_eq!((&tried["nodes"], &tried["effects"][0]["replicas"]), (&json!(["sim-1"]), &json!([4, 2])));
    assert!(cluster.neap("submit -g 4 --dry-run -- true").contains("the job would be queued"));
    assert_fails(cluster.attempt("submit -g 8 --dry-run -- true"), 1, &["8 GPUs"]);

    fs::write(cluster.path("next.toml"), "defaults.max_gpus = 3").unwrap();
    assert!(cluster.neap("policy apply next.toml --dry-run").contains("4 to 3"));
    let jobs = cluster.json("jobs --all");
    assert_eq!((jobs.as_array().unwrap().len(), &jobs[0]["replicas"]), (1, &json!(4)));
}

#[test]
fn usage_outlasts_a_restart_and_is_exported_as_text() {
    let mut site = Site::running(1, "");
    site.apply_policy(
        "priority.half_life = '0s'\nbank = [{ name = '=1+1' }]\nassociation = [{ user = 'bo', bank = '=1+1' }]",
    );
    site.neap("run --user ada -g 2 -- sleep 0.3");
    site.neap("run --user bo -g 1 --preemptible -- sleep 0.1");
    let (usage, shares) = (site.json("usage"), site.json("shares"));
    let hours = |row: usize, key: &str| usage[row][key].as_f64().unwrap() * 3600.0;
    assert!(hours(0, "guaranteed_gpu_hours") >= 0.6 && hours(0, "preemptible_gpu_hours") == 0.0, "{usage}");
    assert!(hours(1, "preemptible_gpu_hours") >= 0.1 && hours(1, "guaranteed_gpu_hours") == 0.0, "{usage}");
    let users: Vec<&Value> = shares.as_array().unwrap().iter().filter(|each| !each["user"].is_null()).collect();
    assert!(users.len() == 2 && users.iter().all(|each| each["usage_hours"].as_f64() > Some(0.0)), "{shares}");

    site.kill("c1");
    site.start("c1");
    site.expect_leader();
    assert_eq!((site.json("usage"), site.json("shares")), (usage, shares));
    assert!(site.neap("shares").contains("└─ ada"));
    assert!(site.neap("usage --by bank --csv").contains("'=1+1"));
    assert!(text(&site.attempt("usage --user nobody").stderr).contains("no usage"));

    fs::write(site.path("trace.csv"), site.neap("usage --trace")).unwrap();
    let report = site.json("replay trace.csv --simulate nodes=1,gpus=2");
    assert_eq!((&report["jobs"], &report["by_bank"][0]["name"]), (&json!(2), &json!("=1+1")));
}

#[test]
fn the_guides_recipe_gives_every_training_job_a_time_limit() {
    let (_, section) =
        include_str!("../../docs/admin/policy.md").split_once("## Should I demand time limits?").unwrap();
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    cluster.apply_policy(section.split("```").nth(1).unwrap().strip_prefix("toml").unwrap());
    fs::write(cluster.path("shown.toml"), cluster.neap("policy show")).unwrap();
    assert_fails(cluster.attempt("policy apply shown.toml"), 0, &["in force already"]);
    let job = cluster.neap("submit -- sleep 600");
    assert_eq!(cluster.json(&format!("show {job}"))["request"]["time"], "4h");
    for line in ["submit -q models -- true", "submit -q models -t 30d -- true"] {
        assert_fails(cluster.attempt(line), 1, &["the queue models takes only inference"]);
    }
    for line in ["submit -t 30d -- true", &format!("update {job} -t 30d")] {
        assert_fails(cluster.attempt(line), 1, &["max_time in the queue batch is 7d"]);
    }
    cluster.neap("serve model -q models -- sleep 600");
    cluster.expect("model", json!({"state": "running"}));
}
