//! The output and errors of commands and API routes, for good and bad input.

use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, NEAP, assert_fails, text};

#[test]
fn a_job_as_json_has_the_promised_fields() {
    let cluster = Cluster::simulated("nodes=1");
    assert_eq!(cluster.script("serve llama --user alice -g 2 --min-gpu 4", "exec sleep 600"), "1");
    let fields = json!({"id": 1, "name": "llama", "kind": "inference", "user": "alice", "bank": "default",
        "state": "running", "holds": [], "gpus": 4, "replicas": 2, "attempt": 1, "exit_code": null,
        "endpoint": format!("{}/llama", cluster.read("state/gateway.url").trim())});
    cluster.expect("llama", fields.clone());
    let listed = &cluster.json("jobs")[0];
    assert!(fields.as_object().unwrap().iter().all(|(key, value)| listed.get(key) == Some(value)), "{listed}");
    assert!(
        cluster
            .neap("jobs")
            .lines()
            .nth(1)
            .unwrap()
            .starts_with("1   llama  alice  default  inference  running  4 (4-4)")
    );
}

#[test]
fn a_bad_policy_has_every_problem_reported_and_the_old_one_stays() {
    let cluster = Cluster::simulated("nodes=1");
    let before = cluster.neap("policy show");
    let bad = "[defaults]\nmax_gpu = 4\nmax_cores = \"many\"\n\n[[bank]]\nname = \"a\"\nparent = \"b\"\n";
    fs::write(cluster.path("bad.toml"), bad).unwrap();
    assert_fails(
        cluster.attempt("policy apply bad.toml"),
        1,
        &["3 problems", "line 2: unknown key", "line 3:", "line 7:"],
    );
    let (status, reply) = cluster.http("PUT /v1/policy", bad);
    assert_eq!((status, &reply["problems"][2]["line"]), (400, &json!(7)));
    fs::write(cluster.path("good.toml"), "\u{feff}[defaults]\r\nmax_gpus = 4\r\n").unwrap();
    assert_eq!(
        cluster.json("policy apply good.toml --dry-run"),
        json!({"changed": true, "applied": false, "warnings": [], "effects": []})
    );
    assert_eq!(cluster.neap("policy show"), before);

    cluster.neap("policy apply good.toml");
    assert!(
        text(&cluster.attempt("limits set ada --max-gpus unlimited --max-nodes 2").stderr).contains("new association")
    );
    cluster.neap("limits set ada --max-nodes default");
    assert_eq!(
        cluster.json("policy show")["association"],
        json!([{"user": "ada", "bank": "default", "max_gpus": "unlimited"}])
    );
    fs::write(cluster.path("shown.toml"), cluster.neap("policy show")).unwrap();
    assert_eq!(cluster.json("policy apply shown.toml")["changed"], false);
    fs::write(cluster.path("open.toml"), "[defaults]\n").unwrap();
    assert!(cluster.json("policy apply open.toml")["warnings"][0].as_str().unwrap().contains("lifts every limit"));
}

#[test]
fn mistakes_get_a_message_and_the_right_exit_code() {
    let cluster = Cluster::simulated("nodes=1,gpus=8");
    for verb in ["show", "why", "logs", "cancel", "pause", "resume", "wait"] {
        for job in ["99", "../nodes", "99999999999999999999999"] {
            assert_fails(cluster.attempt(&format!("{verb} {job}")), 1, &["there is no job", job]);
        }
    }
    assert_fails(cluster.attempt("submit -g 9 -- true"), 1, &["needs 9 GPUs", "most on a node is 8"]);
    assert_fails(cluster.attempt("submit -g 4294967295 -N 4294967295 -- true"), 1, &["could never run"]);
    assert_fails(cluster.attempt("serve 12 -- true"), 1, &["job id"]);
    assert_fails(cluster.attempt("submit --name \x1b[2J -- true"), 1, &["\\u{1b}[2J", "control character"]);
    assert_fails(cluster.attempt("submit -m 16 -- true"), 2, &["with a unit"]);
    assert_fails(cluster.attempt("submit -t 90 -- true"), 2, &["like 90s"]);
    assert_fails(cluster.attempt("submit -g -1 -- true"), 2, &["a whole number from 0"]);
    assert_fails(cluster.attempt("submit -g 0.5 -- true"), 2, &["--gpu-memory 10G"]);
    assert_fails(cluster.attempt("serve -- sleep 1"), 2, &["<NAME>"]);
    for verb in ["serve", "update"] {
        assert_fails(cluster.attempt(&format!("{verb} m vllm serve")), 2, &["'vllm'", "put `--` before the command"]);
    }
    assert_fails(cluster.attempt("submit"), 2, &["CMD"]);
    assert_fails(cluster.attempt("scale 1"), 2, &["--max-gpu"]);
    assert_fails(
        cluster.command("jobs").env("NEAP_URL", "neap.example").output().unwrap(),
        1,
        &["NEAP_URL", "unix:PATH"],
    );

    // The job that exists is cancelled all the same.
    let job = cluster.script("submit", "exec sleep 600");
    assert_fails(cluster.attempt(&format!("cancel 99 {job}")), 1, &["there is no job"]);
    cluster.expect(&job, json!({"state": "cancelled"}));
}

#[test]
fn malformed_requests_are_refused_in_json() {
    let cluster = Cluster::simulated("nodes=1");
    let coordinator = cluster.service("coordinator");
    for (request, body, status, phrase) in [
        ("POST /v1/jobs", "{", 400, "EOF"),
        ("POST /v1/jobs", r#"{"gpu": 1}"#, 400, "unknown field `gpu`"),
        ("POST /v1/jobs", r#"{"gpus": -1, "command": ["true"]}"#, 400, "-1"),
        ("POST /v1/jobs", "{}", 400, "no command"),
        ("POST /v1/jobs", r#"{"command": ["a\u0000b"]}"#, 400, "NUL"),
        ("POST /v1/jobs", r#"{"command": ["true"], "directory": "here"}"#, 400, "absolute"),
        ("POST /v1/jobs", r#"{"command": ["true"], "memory_bytes": 18446744073709551615}"#, 409, "never run"),
        ("GET /v1/jobs?all=perhaps", "", 400, "true"),
        ("GET /v1/tasks/x/output", "", 400, "x"),
        ("GET /v1/tasks/7/output", "", 404, "no task 7"),
        ("PUT /v1/policy?dryrun=true", "", 400, "dryrun"),
        ("DELETE /v1/jobs", "", 405, "method"),
        ("GET /v2/jobs", "", 404, "no such route"),
    ] {
        let reply = cluster.http(request, body);
        assert!(
            reply.0 == status && reply.1["error"].as_str().unwrap().contains(phrase),
            "{request} {body}: {reply:?}"
        );
    }
    assert_eq!(cluster.http("POST /v1/jobs", r#"{"command": ["true"]}"#).1["id"], 1);
    cluster.neap("wait 1");
    assert_eq!(cluster.service("coordinator"), coordinator);
}

#[test]
fn the_sample_configurations_are_read_and_a_misspelt_key_is_named() {
    let sample = |name| format!("{}/systemd/{name}", env!("CARGO_MANIFEST_DIR"));
    neap_files::text_file::read_toml::<neap_agent::Config>(sample("agent.toml").as_ref()).unwrap();
    neap_files::text_file::read_toml::<neap_coordinator::Config>(sample("coordinator.toml").as_ref()).unwrap();
    neap_files::text_file::read_toml::<neap_gateway::Config>(sample("gateway.toml").as_ref()).unwrap();
    let output =
        std::process::Command::new(NEAP).args(["agent", "--config", &sample("coordinator.toml")]).output().unwrap();
    assert_fails(output, 1, &["line 6", "unknown field `administrators`"]);
}
