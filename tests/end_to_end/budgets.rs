//! Budgets of GPU-hours, and the members of banks.

use std::fs;

use nix::unistd::{Group, User, getuid};
use serde_json::json;

use crate::backup::restore_into_an_empty_nats;
use crate::cluster::{Cluster, assert_fails, idle};
use crate::notifications::await_event;
use crate::site::Site;

#[test]
fn a_spent_budget_holds_new_work_through_a_restore_until_it_is_raised() {
    let mut site = Site::running(1, "");
    let bank = |hours: f64| format!("[[bank]]\nname = 'ml'\nmembers = ['ada', 'bo']\ntotal_gpu_hours = {hours}");
    site.set_scheduling(&bank(0.0003));
    let running = site.script("submit -g 1 --user ada", &idle("pids"));
    await_event(&site, "budget-spent");
    let held = site.neap("submit -g 1 --user bo -- true");
    assert!(site.neap(&format!("why {held}")).contains("total_gpu_hours"));
    assert!(site.neap("limits").lines().any(|line| line.contains("in all") && line.ends_with("spent")));
    let borrower = site.neap("submit -g 1 --user bo --preemptible -- true");
    site.expect(&borrower, json!({"state": "succeeded"}));

    site.neap("backup saved");
    restore_into_an_empty_nats(&mut site);
    site.expect(&held, json!({"state": "held", "holds": ["budget"]}));
    site.expect(&running, json!({"state": "running", "attempt": 1}));
    site.set_scheduling(&bank(1.0));
    site.expect(&held, json!({"state": "succeeded"}));
}

#[test]
fn a_bank_takes_its_members_from_a_unix_group() {
    let cluster = Cluster::simulated("nodes=1");
    let me = User::from_uid(getuid()).unwrap().unwrap();
    let apply = |group: &str| {
        let policy = format!(
            "scheduling.unlisted_users = 'refuse'\n[[bank]]\nname = 'ml'\ngroup = '{group}'\nmembers = ['ada']"
        );
        fs::write(cluster.path("policy.toml"), policy).unwrap();
        cluster.attempt("policy apply policy.toml")
    };
    assert_fails(apply("no-such-group"), 1, &["no-such-group"]);
    assert!(apply(&Group::from_gid(me.gid).unwrap().unwrap().name).status.success());
    for user in [&me.name, "ada"] {
        let job = cluster.neap(&format!("submit --user {user} -- true"));
        cluster.expect(&job, json!({"bank": "ml", "state": "succeeded"}));
    }
    assert_fails(cluster.attempt("submit --user bo -- true"), 1, &["bo"]);
    cluster.crash("coordinator");
    cluster.neap("run -- true");
}
