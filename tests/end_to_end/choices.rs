//! `update` and `rerun` keep the values that a job set, but not those that it inherited or left to the policy.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::backup::restore_into_an_empty_nats;
use crate::cluster::{Cluster, assert_fails, eventually, succeed, text};
use crate::site::{Site, holds};

fn with(mut command: Command, variables: &[(&str, &str)]) -> Command {
    command.envs(variables.iter().copied());
    command
}

#[test]
fn an_update_keeps_what_the_job_chose_and_inherits_the_rest_afresh() {
    let cluster = Cluster::simulated("nodes=1");
    ["inner", "other"].iter().for_each(|name| fs::create_dir(cluster.path(name)).unwrap());
    let seen = cluster.path("seen");
    let tell = format!("echo $CHOSEN,$NAMED,$PRIVATE,$(basename $PWD) >> {}; exec sleep 600", seen.display());
    let shell = |value| [("CHOSEN", value), ("NAMED", value), ("PRIVATE", value)];
    let serve = "serve worker --clean-env -e CHOSEN=yes -e NAMED --chdir inner";
    let id = succeed(with(cluster.with_script(serve, &tell), &shell("first")));
    assert_eq!(cluster.lines("seen", 1), ["yes,first,,inner"]);

    let steps = [
        (cluster.with_script("update worker", &tell), "second", "yes,second,,inner"),
        (cluster.command("update worker -e CHOSEN=new"), "third", "new,second,,inner"),
        (cluster.command("update worker --clean-env=false --chdir other"), "fourth", "new,fourth,fourth,other"),
        (cluster.with_script("update worker", &tell), "fifth", "new,fifth,fifth,other"),
        (cluster.command("update worker --clean-env -e NAMED"), "sixth", "new,sixth,,other"),
    ];
    for (done, (update, value, wanted)) in (1..).zip(steps) {
        // A job that is not placed takes a new version at once.
        cluster.neap("pause worker");
        cluster.expect(&id, json!({"state": "paused"}));
        succeed(with(update, &shell(value)));
        cluster.neap("resume worker");
        assert_eq!(cluster.lines("seen", done + 1)[done], wanted);
    }
    assert_fails(cluster.attempt("update worker -e MISSING"), 1, &["write MISSING=VALUE"]);
}

#[test]
fn an_administrators_update_hands_the_owner_none_of_their_variables() {
    let cluster = Cluster::simulated("nodes=1");
    let tell = "echo $CHOSEN,$PRIVATE >> seen; exec sleep 600";
    cluster.script("serve worker --user ada", tell);
    cluster.lines("seen", 1);
    succeed(with(cluster.with_script("update worker -e CHOSEN=yes", tell), &[("PRIVATE", "key")]));
    assert_eq!(cluster.lines("seen", 2)[1], "yes,");
}

#[test]
fn a_rerun_works_out_again_what_was_left_to_the_policy() {
    for settings in ["", "archive_after = '0s'"] {
        let site = Site::running(1, settings);
        let queue = |keys: &str| format!("[[queue]]\nname = 'all'\ndefault = true\n{keys}");
        site.set_scheduling(&format!("cores_per_gpu = 2\n{}", queue("default_time = '1h'")));
        site.neap("run -g 1 -- true");
        site.neap("run -g 1 -c 2 -t 1h --grace 30s -- true");
        if !settings.is_empty() {
            site.await_archived("2");
        }
        site.set_scheduling(&format!("cores_per_gpu = 3\n{}", queue("default_time = '2h'")));
        for (job, cores, time) in [("1", 6, "2h"), ("2", 2, "1h")] {
            let request = &site.json(&format!("rerun {job} -g 2"))["request"];
            assert_eq!((&request["cores"], &request["time"]), (&json!(cores), &json!(time)));
        }
        site.set_scheduling("cores_per_gpu = 3\nmax_grace = '10s'\n[defaults]\nmax_cores = 4");
        assert_fails(site.attempt("rerun 1 -g 2"), 1, &["max_cores"]);
        assert_eq!(site.json("rerun 1")["request"]["grace"], "10s");
    }
}

#[test]
fn an_update_of_gpus_keeps_cores_only_if_they_were_chosen() {
    let cluster = Cluster::simulated("nodes=1");
    cluster.neap("drain sim-1");
    for (name, flags, cores) in [("left", "", 2), ("chosen", "-c 1", 1)] {
        cluster.neap(&format!("serve {name} {flags} -- true"));
        assert_eq!(cluster.json(&format!("update {name} -g 2"))["request"]["cores"], cores);
    }
}

const TELL: &str = "echo $RATE,$API_KEY,$TOKEN >> seen";

fn run_with_keys(site: &Site) {
    let keys = [("API_KEY", "inherited-key"), ("TOKEN", "named-key")];
    succeed(with(site.with_script("run -e RATE=chosen-rate -e TOKEN", TELL), &keys));
}

/// Reruns the job to its end. Returns the last line that the job wrote to `seen`, and `rerun`'s standard error.
fn rerun(site: &Site, job: &str) -> (String, String) {
    let output = with(site.command(&format!("rerun {job}")), &[("API_KEY", "new"), ("TOKEN", "new")]).output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    site.neap(&format!("wait {}", text(&output.stdout)));
    (site.read("seen").lines().last().unwrap().to_owned(), text(&output.stderr))
}

#[test]
fn a_backup_has_no_variable_that_a_finished_job_inherited() {
    for settings in ["", "archive_after = '0s'"] {
        let mut site = Site::running(1, settings);
        run_with_keys(&site);
        if !settings.is_empty() {
            site.await_archived("1");
        }
        site.neap("drain n1");
        let waiting = succeed(with(site.with_script("submit", "echo $NEEDED > needed"), &[("NEEDED", "whole")]));
        site.neap("backup saved");
        let saved = fs::read(site.path("saved")).unwrap();
        assert_eq!(
            ["chosen-rate", "inherited-key", "named-key"].map(|value| holds(&saved, value)),
            [true, false, false]
        );

        restore_into_an_empty_nats(&mut site);
        site.neap("undrain n1");
        site.neap(&format!("wait {waiting}"));
        assert_eq!(site.read("needed"), "whole\n");
        let (seen, said) = rerun(&site, "1");
        assert!(seen == "chosen-rate,new,new" && said.contains("inherits yours afresh"), "{seen}, {said}");
    }
}

#[test]
fn inherited_variables_serve_a_rerun_until_they_are_forgotten() {
    let mut site = Site::running(1, "archive_after = '0s'");
    run_with_keys(&site);
    site.await_archived("1");
    let (seen, said) = rerun(&site, "1");
    assert!(seen == "chosen-rate,inherited-key,named-key" && !said.contains("forgotten"), "{seen}, {said}");
    let stream = |site: &Site| site.with_journal(async |nats, _| nats.get_stream("NEAP_VARIABLES").await.unwrap());
    assert_eq!(stream(&site).cached_info().config.max_age.as_secs(), 7 * 86_400);

    site.kill("c1");
    site.configure("c1", "keep_variables = '1s'");
    site.start("c1");
    eventually(|| {
        Some(stream(&site).cached_info().state.messages)
            .filter(|&left| left > 0)
            .map_or(Ok(()), |left| Err(left.to_string()))
    });
    let (seen, said) = rerun(&site, "1");
    assert!(seen == "chosen-rate,new,new" && said.contains("have been forgotten"), "{seen}, {said}");
    assert_fails(site.attempt("rerun 1"), 1, &["write TOKEN=VALUE"]);
    site.neap("rerun 1 -e TOKEN=given");
}
