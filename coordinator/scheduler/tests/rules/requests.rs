//! A job's request survives being archived, so that `neap rerun` asks for the same again. Also the cases of restores,
//! measurements and history that a script cannot express.

use std::collections::BTreeSet;
use std::time::Duration;

use neap_policy::Policy;
use neap_protocol::api::{Rerun, Update};
use neap_protocol::codec;
use neap_scheduler::{Refusal, StoredRequest, stored_request, view};
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::request::{JobRequest, ServingRequest, TaskOptions, Totals};
use neap_spec::states::{JobState, Milestone};
use serde_json::{Value, json};

use crate::world::World;

/// The options that a second run must not inherit, or that are folded into `environment` or `array`.
const NOT_KEPT: &[&str] = &[
    "after",
    "after_any",
    "after_failure",
    "after_start",
    "after_each",
    "paused",
    "array_limit",
    "attached",
    "stdin",
    "hang_up_after",
    "env",
    "clean_env",
];

fn cluster() -> World {
    let mut world = World::default();
    let node = world.add_node(&["H100"; 2], 64, 64);
    world.add_node(&["H100"; 2], 64, 64);
    let partitioned = world.add_node(&["H100"; 2], 64, 64);
    world.nodes.get_mut(&partitioned).unwrap().give_memory(&[80]);
    world.nodes.get_mut(&partitioned).unwrap().split(0, &["1g.10gb"]);
    world.nodes.get_mut(&node).unwrap().hardware.labels = vec!["ib".to_owned()];
    world.scheduler.set_policy(Policy::parse("[[queue]]\nname = 'short'\ndefault_time = '1h'").unwrap());
    world.settle(|_| false);
    world
}

fn request(options: Value) -> JobRequest {
    let common = json!({ "name": "work", "user": "ada", "gpus": 1, "command": ["work"] });
    serde_json::from_value::<JobRequest>(options).unwrap().merge(serde_json::from_value(common).unwrap())
}

#[test]
fn every_option_comes_back_as_it_was_asked_and_no_default_is_added() {
    let requests = [
        json!({ "nodes": 1, "queue": "short" }),
        json!({ "nodes": 1, "terminal": { "rows": 24, "columns": 80 } }),
        json!({
            "nodes": 1, "cores": 3, "memory_bytes": 5, "gpu_model": "h100", "time": "2h", "grace": "9s", "bank": "default",
            "comment": "why", "nice": 7, "preemptible": true, "requeue": true, "retries": 2, "signal": "USR1@1m", "array": "1-4%2",
            "constraint": "ib", "directory": "/data", "script": "true", "umask": 63, "output": "o", "error": "e",
            "environment": [["A", "1"]], "chosen": { "set": ["A"] },
        }),
        json!({}),
        json!({ "notify": ["start", "fail"], "notify_to": ["ada@lab.example"] }),
        json!({ "nodes": 1, "gpus": 1, "gpu_memory_bytes": 5, "image": "ubuntu", "mount": ["/data"], "image_workdir": "/app" }),
        json!({ "nodes": 1, "mig": "1g.10gb" }),
        json!({ "gpus": 4, "run_once": true }),
        json!({
            "nodes": 1, "max_nodes": 2, "exclusive": true, "on_nodes": ["n1"], "exclude_nodes": ["n2"], "time": "1h",
            "begin": "2030-01-01T00:00:00Z", "singleton": true, "requeue_at_limit": true,
            "totals": { "processes": 2, "processes_per_node": 2, "cores_per_process": 3, "memory_per_core": 1 },
        }),
        json!({ "totals": { "total_gpus": 2, "gpus_per_process": 1, "cores_per_gpu": 2, "memory_per_gpu": 1 } }),
        json!({ "totals": { "processes_per_gpu": 2, "all_memory": true } }),
        json!({
            "kind": "inference", "nodes": 2, "range": { "min_replicas": 1, "max_replicas": 2 },
            "serving": {
                "ready": "/health", "startup_limit": "1m", "unready_limit": "2m", "drain": "3m", "max_wait": "4m",
                "public": true, "expose": ["/metrics"], "target_concurrency": 5, "cooldown": "6m", "spread": true,
                "share": ["bob"], "caller_limit": ["4", "bob=8"], "no_hand_over": true,
            },
        }),
    ];
    let mut tried: BTreeSet<&str> = NOT_KEPT.iter().chain(TaskOptions::FIELDS).copied().collect();
    for asked in requests.map(request) {
        let mut scheduler = cluster().scheduler;
        let job = scheduler.submit("ada", asked.clone()).unwrap();
        let stored: StoredRequest = codec::decode(&codec::encode(&stored_request(scheduler.state(), job))).unwrap();
        assert_eq!(stored.request, asked);
        tried.extend(asked.given().chain(asked.serving.given()).chain(asked.totals.given()));
    }
    let untried = [JobRequest::FIELDS, ServingRequest::FIELDS, Totals::FIELDS]
        .concat()
        .into_iter()
        .find(|field| !tried.contains(field));
    assert_eq!(untried, None, "add this option to a request above");
}

#[test]
fn the_archive_accepts_an_option_that_the_api_refuses() {
    let within = |group: &str| json!({ "gpus": 2, group: { "later": 1 } });
    for options in [json!({ "gpus": 2, "later": 1 }), within("serving"), within("totals")] {
        assert!(serde_json::from_value::<JobRequest>(options.clone()).is_err());
        assert!(serde_json::from_value::<Update>(options.clone()).is_err());
        let stored: StoredRequest = codec::decode(&codec::encode(&json!({ "job": 1, "submission": options }))).unwrap();
        assert_eq!(stored.request, JobRequest { gpus: Some(2), ..JobRequest::default() });
    }
}

#[test]
fn an_option_that_an_update_or_a_rerun_cannot_change_is_refused_by_name() {
    let mut world = cluster();
    let job = world.scheduler.submit("ada", request(json!({ "kind": "inference" }))).unwrap();
    let change = JobRequest { user: Some("root".to_owned()), ..JobRequest::default() };
    let refusal = Refusal::Invalid("`user` cannot be changed; leave it out, or submit a new job".to_owned());
    assert_eq!(world.scheduler.update(job, &change.clone().into()), Err(refusal.clone()));
    let (state, rerun) = (world.scheduler.state(), Rerun { request: change, ..Rerun::default() });
    assert_eq!(stored_request(state, job).rerun(&view::job_detail(state, job), rerun), Err(refusal));
}

#[test]
fn a_backup_taken_during_a_restore_has_its_new_jobs_in_doubt_too() {
    let mut world = World::default();
    world.add_node(&["H100"], 8, 0);
    world.settle(|_| false);
    world.scheduler.begin_restore(0, 1, world.now);
    let job = JobRequest { command: Some(vec!["true".into()]), ..JobRequest::default() };
    let job = world.scheduler.submit("ada", job).unwrap();
    world.scheduler.begin_restore(1, 9, world.now);
    world.scheduler.settle_restore(false);
    assert_eq!(view::job_view(world.scheduler.state(), job).state, JobState::Paused);
}

#[test]
fn a_task_that_is_first_heard_of_at_its_end_has_held_its_cores_since_it_was_placed() {
    let mut world = World::default();
    let name = world.add_node(&["H100"], 8, 0);
    world.settle(|_| false);
    let job = world.scheduler.submit("ada", request(json!({ "cores": 2 }))).unwrap();
    world.commit();
    world.deliver(&name);
    world.pass_time(Duration::from_secs(3));
    let node = world.nodes.get_mut(&name).unwrap();
    let used = Some(serde_json::from_value(json!({ "core_ms": 1000, "memory": 1 })).unwrap());
    node.end(*node.processes.keys().next().unwrap(), Exit { used, ..Exit::with_code(ExitCause::Exited, 0) });
    world.settle(|_| false);
    let efficiency = view::job_detail(world.scheduler.state(), job).efficiency.unwrap();
    assert_eq!((efficiency.core_seconds, efficiency.held_core_seconds), (Some(1.0), Some(6.0)));
}

#[test]
fn a_finished_job_that_is_requeued_keeps_the_time_of_its_end_in_its_history() {
    let mut world = cluster();
    let job = world.scheduler.submit("ada", request(json!({}))).unwrap();
    world.settle(|_| false);
    world.scheduler.cancel(job).unwrap();
    world.settle(|_| false);
    let finished_at = view::job_view(world.scheduler.state(), job).finished_at.unwrap();
    world.pass_time(Duration::from_secs(60));
    world.scheduler.requeue(job, false).unwrap();
    let history = view::job_detail(world.scheduler.state(), job).history;
    assert_eq!(history.iter().find(|each| each.event == Milestone::Cancelled).unwrap().at, finished_at);
}

#[test]
fn an_expedited_job_does_not_hide_the_longest_wait() {
    let mut world = World::default();
    world.add_node(&["H100"], 8, 0);
    world.settle(|_| false);
    let submit = |world: &mut World| {
        let job = world.scheduler.submit("ada", request(json!({ "gpus": 1 }))).unwrap();
        world.settle(|_| false);
        job
    };
    let (_running, _waiting) = (submit(&mut world), submit(&mut world));
    world.pass_time(Duration::from_secs(60));
    let newcomer = submit(&mut world);
    world.scheduler.expedite(newcomer, true).unwrap();
    assert_eq!(view::longest_wait(world.scheduler.state()), Duration::from_secs(60));
}
