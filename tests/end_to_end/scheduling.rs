//! Limits, elastic inference and preemption, judged by the processes as well as by the API.

use serde_json::json;

use crate::cluster::{Cluster, assert_fails, idle, is_alive, until_exists};

#[test]
fn a_job_over_a_limit_is_held_says_why_and_is_released() {
    let cluster = Cluster::simulated("nodes=1,gpus=8");
    cluster.neap("limits set ada --max-cores 8");
    let first = cluster.script("submit --user ada -c 6", &until_exists("go"));
    let second = cluster.script("submit --user ada -c 3", "touch ran");
    cluster.expect(&first, json!({"state": "running"}));
    cluster.expect(&second, json!({"state": "held", "holds": ["max-resources"]}));
    let why = cluster.neap(&format!("why {second}"));
    assert_eq!(why.lines().next(), Some("held: max_cores is 8, 6 are in use, this job needs 3"));
    assert_eq!(cluster.json("limits")["associations"][0]["limits"]["max_cores"], json!({"used": 6, "limit": 8}));
    assert_fails(cluster.attempt("submit --user ada -c 9 -- true"), 1, &["max_cores is 8", "needs 9"]);
    assert!(!cluster.path("ran").exists());

    cluster.touch("go");
    cluster.neap(&format!("wait {first} {second}"));
    assert!(cluster.path("ran").exists());
}

#[test]
fn a_model_is_squeezed_and_regrown_and_its_other_replicas_are_untouched() {
    let cluster = Cluster::simulated("nodes=2,gpus=2");
    cluster.script("serve model --min-gpu 1 --max-gpu 4", &idle("replicas"));
    let replicas = cluster.pids("replicas", 4);
    let training = cluster.script("submit -g 2", &idle("training"));
    cluster.pids("training", 1);
    let survivors: Vec<u32> = replicas.into_iter().filter(|&pid| is_alive(pid)).collect();
    assert_eq!(survivors.len(), 2);
    cluster.expect("model", json!({"state": "running", "gpus": 2, "replicas": 2}));

    cluster.neap(&format!("cancel {training}"));
    cluster.expect("model", json!({"gpus": 4}));
    cluster.pids("replicas", 6);
    assert!(survivors.into_iter().all(is_alive));

    assert_fails(cluster.attempt("scale model --min-gpu 2"), 1, &["pause"]);
    cluster.neap("pause model");
    cluster.expect("model", json!({"state": "paused", "gpus": 0}));
    assert!(!cluster.pids("replicas", 6).into_iter().any(is_alive));
    cluster.neap("scale model --min-gpu 2 --max-gpu 3");
    cluster.neap("resume model");
    cluster.expect("model", json!({"state": "running", "replicas": 3}));
}

#[test]
fn a_victim_has_its_grace_before_the_preemptor_starts_and_then_runs_again() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let wait = until_exists("go");
    let script = format!(
        "trap 'echo stopping >> story; {wait}; echo saved >> story; exit 1' TERM; echo attempt $NEAP_ATTEMPT >> story; {wait}"
    );
    let victim = cluster.script("submit -g 1 --preemptible", &script);
    cluster.lines("story", 1);
    let preemptor = cluster.script("submit -g 1", "echo preemptor >> story");
    cluster.expect(&victim, json!({"state": "stopping"}));
    cluster.expect(&preemptor, json!({"state": "starting"}));
    cluster.lines("story", 2);
    cluster.touch("go");
    cluster.neap(&format!("wait {victim}"));
    assert_eq!(cluster.lines("story", 5), ["attempt 1", "stopping", "saved", "preemptor", "attempt 2"]);
}

#[test]
fn a_timer_starts_delayed_growth() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    let training = cluster.script("submit -g 1", "exec sleep 600");
    cluster.apply_policy("scheduling.grow_delay = '1s'");
    cluster.script("serve model --max-gpu 2", "exec sleep 600");
    cluster.neap(&format!("cancel {training}"));
    cluster.expect("model", json!({"replicas": 2}));
}

#[test]
fn a_drained_gpu_is_given_to_nobody() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    cluster.neap("drain sim-1:0");
    assert_eq!(cluster.script("run -g 1", "echo $CUDA_VISIBLE_DEVICES"), "1");
    let both = cluster.script("submit -g 2", "true");
    cluster.expect(&both, json!({"state": "queued"}));
    assert!(cluster.neap("nodes").contains("simulated; GPU 0 is drained"));
    cluster.neap("undrain sim-1:0");
    cluster.neap(&format!("wait {both}"));
}
