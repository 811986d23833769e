//! The prolog, epilog and health scripts.

use std::fs;

use serde_json::json;

use crate::cluster::{Spawned, await_death, succeed, until_exists};
use crate::programs::write_script;
use crate::site::Site;

/// Configures `n1` with a prolog, epilog or health script, which runs in the site's folder.
pub fn set_script(site: &Site, kind: &str, script: &str) {
    write_script(&site.path(kind), &format!("cd {}\n{script}", site.folder.path().display()));
    site.configure("n1", &format!("{kind} = {:?}", site.path(kind)));
}

#[track_caller]
fn expect_drained(site: &Site, reason: &str) {
    assert_eq!(site.expect_node("n1", "drained", "")["drain_reason"], reason);
}

#[test]
fn the_prolog_and_epilog_surround_a_task_and_have_nothing_of_its_environment() {
    let mut site = Site::running(0, "");
    let say = "$NEAP_JOB_ID $NEAP_USER $NEAP_NODE $NEAP_GPU_UUIDS ${NEAP_EXIT_CODE-none} ${SECRET-none} >> log";
    ["prolog", "epilog"].into_iter().for_each(|kind| set_script(&site, kind, &format!("echo {kind} {say}")));
    site.join("n1");
    let mut submit = site.with_script("submit -g 1 --user ada", "echo job $SECRET >> log; exit 4");
    submit.env("SECRET", "kept");
    site.expect(&succeed(submit), json!({"state": "failed", "exit_code": 4}));
    let wanted = ["prolog 1 ada n1 SIMULATED-n1-0 none none", "job kept", "epilog 1 ada n1 SIMULATED-n1-0 4 none"];
    assert_eq!(site.read("log").lines().collect::<Vec<_>>(), wanted);
    site.expect_node("n1", "ready", "");
}

#[test]
fn a_failed_prolog_drains_the_node_and_its_job_runs_elsewhere() {
    let mut site = Site::running(0, "");
    set_script(&site, "prolog", "echo >> tries; echo looking; printf '/scratch is \\033[2Jgone\\n' >&2; exit 2");
    site.join("n1");
    let mut run = site.with_script("run", "echo $NEAP_NODE >> runs");
    let mut run = Spawned(run.stderr(fs::File::create(site.path("said")).unwrap()).spawn().unwrap());
    expect_drained(&site, "the prolog of job 1 exited with code 2: /scratch is \\u{1b}[2Jgone");
    site.await_text("said", "prolog");
    site.join("n2");
    assert!(run.0.wait().unwrap().success());
    assert_eq!((site.read("runs").as_str(), site.read("tries").len()), ("n2\n", 1));
}

#[test]
fn an_epilog_that_overruns_while_the_agent_is_down_drains_the_node_and_spares_the_job() {
    let mut site = Site::running(0, "");
    set_script(&site, "epilog", "[ -e mended ] || { sleep 600 & echo $! >> pid; wait; }");
    site.configure("n1", "script_limit = '1s'");
    site.join("n1");
    let job = site.script("submit -g 2", &format!("echo $PPID >> shim; {}", until_exists("go")));
    let (next, shim) = (site.script("submit -g 2", "true"), site.pids("shim", 1)[0]);
    site.kill("n1");
    site.touch("go");
    [site.pids("pid", 1)[0], shim].into_iter().for_each(await_death);
    site.start("n1");
    site.neap(&format!("wait {job}"));
    expect_drained(&site, "the epilog of job 1 did not end within 1s (script_limit)");
    site.expect(&next, json!({"state": "queued", "attempt": 0}));

    site.touch("mended");
    site.neap("undrain n1");
    site.neap(&format!("wait {next}"));
    site.expect_node("n1", "ready", "");
}

#[test]
fn a_failing_health_script_drains_the_node_each_time_it_is_put_back() {
    let mut site = Site::running(0, "");
    set_script(&site, "health", "[ ! -e sick ] || { echo no fabric on $NEAP_NODE; false; }");
    site.configure("n1", "health_every = '100ms'");
    site.join("n1");
    site.touch("sick");
    for _ in 0..2 {
        expect_drained(&site, "the health script exited with code 1: no fabric on n1");
        site.neap("undrain n1");
    }
    site.configure("n2", "health = 'check.sh'");
    site.start("n2");
    site.expect_stop("n2", &["`health` must be a full path"]);
}

#[test]
fn a_large_job_whose_launch_hangs_keeps_no_other_from_starting() {
    let mut site = Site::running(0, "");
    set_script(&site, "prolog", &format!("[ $NEAP_JOB_ID != 1 ] || {}", until_exists("go")));
    site.join("n1");
    site.neap("drain n1");
    // The two jobs are too large to fit in one list of commands.
    let large = format!("submit -- true {}", vec!["x".repeat(100 << 10); 3].join(" "));
    let (slow, next) = (site.neap(&large), site.neap(&large));
    site.neap("undrain n1");
    site.expect(&next, json!({"state": "succeeded"}));
    site.expect(&slow, json!({"state": "starting"}));
    site.touch("go");
    site.expect(&slow, json!({"state": "succeeded"}));
}
