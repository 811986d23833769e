//! The API routes that are compatible with DLWorkspace.

use serde_json::{Value, json};

use crate::cluster::{Cluster, eventually};

fn post(cluster: &Cluster, job: Value) -> Value {
    let (status, reply) = cluster.http("POST /PostJob", &job.to_string());
    assert_eq!(status, 200, "{reply}");
    reply
}

#[track_caller]
fn accepted(cluster: &Cluster, job: Value) -> String {
    let reply = post(cluster, job);
    reply["jobId"].as_str().unwrap_or_else(|| panic!("{reply}")).to_owned()
}

#[track_caller]
fn await_status(cluster: &Cluster, job: &str, wanted: &str) -> Value {
    eventually(|| {
        let (_, reply) = cluster.http(&format!("GET /GetJobStatus?jobId={job}"), "");
        if reply["jobStatus"] == wanted { Ok(reply) } else { Err(format!("wanted {wanted}: {reply}")) }
    })
}

fn result(cluster: &Cluster, route: &str, job: &str) -> String {
    let (status, reply) = cluster.http(&format!("GET /{route}?jobId={job}"), "");
    assert_eq!(status, 200);
    reply["result"].as_str().unwrap().to_owned()
}

fn inference(name: &str, mut fields: Value) -> Value {
    (fields["jobName"], fields["jobtrainingtype"]) = (name.into(), "InferenceJob".into());
    fields["cmd"] = "sleep 600".into();
    fields
}

#[test]
fn training_jobs_go_through_their_statuses() {
    let cluster = Cluster::simulated("nodes=2,gpus=2");
    let policy = "[[bank]]\nname = 'vision'\n[[association]]\nuser = 'ada'\nbank = 'vision'\nmax_running_jobs = 1";
    cluster.apply_policy(policy);
    let gang = accepted(
        &cluster,
        json!({"jobName": "my gang", "vcName": "vision", "userName": "ada", "cmd": "sleep 600",
        "jobtrainingtype": "PSDistJob", "numpsworker": "2", "resourcegpu": 2, "cpurequest": "1500m", "memoryrequest": "4Gi",
        "preemptionAllowed": "True", "image": ""}),
    );
    assert!(await_status(&cluster, &gang, "running")["jobTime"].is_string());
    let request = &cluster.expect(&gang, json!({"gpus": 4, "bank": "vision", "name": "my gang"}))["request"];
    assert_eq!(
        [&request["cores"], &request["memory_bytes"], &request["preemptible"]],
        [&json!(2), &json!(4u64 << 30), &json!(true)]
    );

    let held =
        accepted(&cluster, json!({"userName": "ada", "cmd": "echo a | tr a b; exit 3", "preemptionAllowed": true}));
    await_status(&cluster, &held, "unapproved");
    assert!(result(&cluster, "PauseJob", &gang).starts_with("Success"));
    await_status(&cluster, &gang, "paused");
    assert!(await_status(&cluster, &held, "failed")["errorMsg"].as_str().unwrap().contains("code 3"));
    assert_eq!(cluster.neap(&format!("logs {held}")), "b");
    assert!(result(&cluster, "ResumeJob", &gang).starts_with("Success"));
    assert!(result(&cluster, "ResumeJob", &gang).starts_with("Cannot"));
    assert!(result(&cluster, "KillJob", &gang).starts_with("Success"));
    await_status(&cluster, &gang, "killed");
    assert!(result(&cluster, "KillJob", "99").starts_with("Cannot"));
    await_status(&cluster, &accepted(&cluster, json!({"cmd": "true", "jobtrainingtype": "RegularJob"})), "finished");
}

#[test]
fn the_gpu_fields_give_the_range() {
    let cluster = Cluster::simulated("nodes=2,gpus=8");
    cluster.neap("drain sim-1");
    cluster.neap("drain sim-2");
    let cases = [
        (json!({"mingpu": 1, "maxgpu": "4", "resourcegpu": 7}), (1, 4)),
        (json!({"mingpu": "0", "maxgpu": 2, "gpulimit": 5}), (0, 2)),
        (json!({"resourcegpu": 2, "gpulimit": "3"}), (3, 3)),
        (json!({"resourcegpu": 1, "gpu_limit": 2, "maxgpu": 6}), (2, 6)),
        (json!({"maxgpu": 3}), (0, 3)),
    ];
    for (number, (fields, (min, max))) in cases.into_iter().enumerate() {
        let job = accepted(&cluster, inference(&format!("model{number}"), fields.clone()));
        let request = &cluster.json(&format!("show {job}"))["request"];
        assert_eq!([&request["gpus"], &request["min_replicas"], &request["max_replicas"]], [1, min, max], "{fields}");
    }
    let cpu = json!({"jobName": "cpu", "jobtrainingtype": "CPUInferenceJob", "numOfCPUWorker": "3", "numOfCPUPerWorker": 2, "cmd": "sleep 600"});
    let request = &cluster.json(&format!("show {}", accepted(&cluster, cpu)))["request"];
    assert_eq!([&request["gpus"], &request["cores"], &request["min_replicas"], &request["max_replicas"]], [0, 2, 3, 3]);

    for (fields, reason) in [
        (json!({"mingpu": -1, "maxgpu": 2}), "mingpu must be"),
        (json!({"mingpu": 1, "resourcegpu": "-2"}), "resourcegpu must be"),
        (json!({"mingpu": 3, "maxgpu": 2}), "below the minimum"),
        (json!({}), "maximum of 0"),
        (json!({"mingpu": 1, "image": "no such name"}), "names no image"),
        (json!({"mingpu": 1, "vcName": "nowhere"}), "nowhere"),
    ] {
        let reply = post(&cluster, inference("bad", fields));
        let error = reply["error"].as_str().unwrap();
        assert!(error.starts_with("Cannot create job! ") && error.contains(reason), "{error}");
    }
}

#[test]
fn scaling_answers_with_the_promised_statuses() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    let model = accepted(&cluster, inference("model", json!({"mingpu": 1, "maxgpu": 4})));
    let training = accepted(&cluster, json!({"cmd": "sleep 600"}));
    cluster.expect(&model, json!({"gpus": 4}));
    assert_eq!(cluster.http(&format!("POST /ScaleJob?jobId={model}&mingpu=1&maxgpu=2"), ""), (200, json!("Success")));
    cluster.expect(&model, json!({"gpus": 2}));
    for (form, status) in [
        (format!("jobId={model}&maxgpu=3"), 200),
        (format!("jobId={model}&mingpu=2&maxgpu=3"), 403),
        (format!("jobId={training}&mingpu=1&maxgpu=3"), 403),
        (format!("jobId={model}&mingpu=1&maxgpu=0"), 400),
        (format!("jobId={model}&maxgpu=many"), 400),
        (format!("jobId={model}"), 400),
        ("jobId=99&maxgpu=3".to_owned(), 404),
    ] {
        assert_eq!(cluster.http("POST /ScaleJob", &form).0, status, "{form}");
    }
    cluster.expect(&model, json!({"gpus": 3}));
}
