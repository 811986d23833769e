//! Access control: every API route, called as each kind of user.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Installed;

/// The owner's bank is below the manager's. The other user shares the owner's bank, and manages another.
const POLICY: &str = "
[[bank]]\nname = 'lab'\nmanagers = ['manager']
[[bank]]\nname = 'ml'\nparent = 'lab'
[[bank]]\nname = 'elsewhere'\nmanagers = ['other']
[[association]]\nuser = 'owner'\nbank = 'ml'
[[association]]\nuser = 'other'\nbank = 'ml'
";
const RESERVATION: &str = r#"{"nodes": ["n2"], "maintenance": true, "until": "2100-01-01T00:00:00Z"}"#;
const USERS: [&str; 4] = ["owner", "other", "manager", "ada"];

/// Which users are allowed, in the order of [`USERS`]. A caller with no token is never allowed.
type Who = [bool; 4];
const ALL: Who = [true, true, true, true];
const CONTROL: Who = [true, false, true, true];
const OWN: Who = [true, false, false, true];
const OWNER_ALONE: Who = [true, false, false, false];
const ADMIN: Who = [false, false, false, true];

/// The route, the query, the body, who is allowed, and text that the reply to an allowed call must contain.
///
/// `{job}` is a running model of the owner's, `{task}` its task, and `{id}` a token of the owner's.
const TABLE: &[(&str, &str, &str, Who, &str)] = &[
    ("GET /v1/status", "", "", ALL, "journal"),
    ("GET /metrics", "", "", ALL, "neap_gpus"),
    ("GET /v1/overview", "", "", ALL, "n1"),
    ("GET /v1/jobs", "", "", ALL, "owner"),
    ("GET /v1/job-table", "", "", ALL, "owner"),
    ("GET /v1/job-rows", "", "", ALL, "owner"),
    ("GET /v1/job-rows", "?particulars=true", "", OWN, "the-command"),
    ("GET /v1/idle-jobs", "", "", ALL, "[]"),
    ("GET /v1/queues", "", "", ALL, "["),
    ("GET /v1/jobs/{job}", "", "", ALL, "running"),
    ("GET /v1/jobs/{job}", "", "", OWN, "the-command"),
    ("GET /v1/jobs/{job}/why", "", "", ALL, "reasons"),
    ("GET /v1/tasks/{task}/output", "?wait=true", "", OWN, "the-output"),
    ("POST /v1/tasks/{task}/sessions/{session}", "", r#"{"open": {"command": ["true"]}}"#, OWN, "written"),
    ("POST /v1/tasks/{task}/sessions/{session}", "", r#"{"connect": {"port": 1}}"#, OWNER_ALONE, "written"),
    ("GET /v1/tasks/{task}/sessions/{session}/stream", "", "", OWNER_ALONE, "Upgrade"),
    ("POST /v1/jobs/{job}/steps", "", "{}", OWN, "is a model"),
    ("POST /v1/jobs/{job}/steps/{step}/end", "", "{}", OWN, "running"),
    ("POST /v1/jobs/{job}/signal", "", r#"{"signal": "CONT", "to": "all"}"#, CONTROL, "running"),
    ("POST /v1/jobs/{job}/rerun", "", "", OWN, "would run twice"),
    ("POST /v1/cancel", "", r#"{"user": ["owner"], "name": ["m"]}"#, CONTROL, "id"),
    ("GET /v1/events", "?job={job}", "", CONTROL, "submit"),
    ("POST /v1/jobs", "", r#"{"command": ["true"]}"#, ALL, "id"),
    ("POST /v1/jobs", "", r#"{"command": ["true"], "user": "owner"}"#, OWN, "id"),
    ("POST /v1/dry-run", "", r#"{"command": ["true"]}"#, ALL, "effects"),
    ("POST /v1/dry-run", "", r#"{"command": ["true"], "user": "owner"}"#, OWN, "effects"),
    ("POST /v1/jobs/{job}/scale", "", r#"{"max_replicas": 1}"#, CONTROL, "id"),
    ("POST /v1/jobs/{job}/forecast", "", "{}", OWN, "lacks_room"),
    ("POST /v1/jobs/{job}/update", "", r#"{"serving": {"public": true}}"#, OWN, "id"),
    ("POST /v1/jobs/{job}/abort-update", "", "", CONTROL, "no version on trial"),
    ("POST /v1/jobs/{job}/resume", "", "", CONTROL, "only a paused job"),
    ("POST /v1/jobs/{job}/requeue", "", "", OWN, "is inference"),
    ("PUT /v1/jobs/{job}/expedite", "", "", ADMIN, "only a job that waits"),
    ("DELETE /v1/jobs/{job}/expedite", "", "", ADMIN, "nothing to undo"),
    ("POST /v1/jobs/{job}/pause-later", "", "", CONTROL, "is inference"),
    ("POST /v1/jobs/{job}/pause", "", "", CONTROL, "id"),
    ("POST /v1/jobs/{job}/cancel", "", "", CONTROL, "id"),
    ("GET /v1/tokens", "", "", OWN, "{id}"),
    ("POST /v1/tokens", "", "", ALL, "neap_"),
    ("POST /v1/tokens", "", r#"{"user": "owner"}"#, OWN, "neap_"),
    ("DELETE /v1/tokens/{id}", "", "", OWN, "expires_at"),
    ("GET /v1/names", "", "", ALL, "ended"),
    ("DELETE /v1/names/{name}", "", "", OWN, "until"),
    ("GET /v1/gateways", "", "", ALL, "[]"),
    ("PUT /v1/gateways/{name}", "", "", ADMIN, "credentials"),
    ("DELETE /v1/gateways/{name}", "", "", ADMIN, ""),
    ("PUT /v1/login-nodes/{name}", "", "", ADMIN, "key"),
    ("GET /v1/login-nodes", "", "", ALL, "g1"),
    ("DELETE /v1/login-nodes/{name}", "", "", ADMIN, ""),
    ("GET /v1/nodes", "", "", ALL, "n1"),
    ("PUT /v1/nodes/{target}", "", "", ADMIN, "credentials"),
    ("POST /v1/nodes/{target}/drain", "", "", ADMIN, "n2"),
    ("POST /v1/nodes/{target}/undrain", "", "", ADMIN, "n2"),
    ("PUT /v1/reservations/{name}", "", RESERVATION, ADMIN, "in_the_way"),
    ("GET /v1/reservations", "", "", ALL, "in_the_way"),
    ("DELETE /v1/reservations/{name}", "", "", ADMIN, ""),
    ("DELETE /v1/nodes/{target}", "", "", ADMIN, ""),
    ("GET /v1/limits", "", "", ALL, "associations"),
    ("GET /v1/shares", "", "", ALL, "owner"),
    ("GET /v1/usage", "", "", ALL, "owner"),
    ("GET /v1/usage/models", "", "", ALL, "[]"),
    ("PATCH /v1/limits", "", r#"{"user": "owner", "limits": {"max_gpus": 9}}"#, ADMIN, "max_gpus"),
    ("GET /v1/policy", "", "", ALL, "managers"),
    ("GET /v1/policy", "?previous=1", "", ADMIN, "scheduling"),
    ("PUT /v1/policy", "", POLICY, ADMIN, "applied"),
    ("GET /v1/backup", "", "", ADMIN, "taken_at"),
    ("POST /PostJob", "", r#"{"cmd": "true"}"#, ALL, "jobId"),
    ("POST /PostJob", "", r#"{"cmd": "true", "userName": "owner"}"#, OWN, "jobId"),
    ("GET /GetJobStatus", "?jobId={job}", "", ALL, "running"),
    ("POST /ScaleJob", "?jobId={job}&maxgpu=1", "", CONTROL, "Success"),
    ("POST /ScaleJob", "", "jobId={job}&maxgpu=1", CONTROL, "Success"),
    ("GET /ResumeJob", "?jobId={job}", "", CONTROL, "only a paused job"),
    ("GET /PauseJob", "?jobId={job}", "", CONTROL, "Success"),
    ("GET /KillJob", "?jobId={job}", "", CONTROL, "Success"),
];

/// Routes that are open to everyone, since they reveal nothing about the cluster.
const OPEN: [&str; 3] = ["GET /", "GET /dashboard/{file}", "GET /openapi.json"];
/// The event stream, whose reply to an allowed caller never ends. `integration.rs` reads it.
const ENDLESS: &str = "GET /v1/stream";

#[test]
fn every_route_lets_in_only_those_it_should() {
    let tried: BTreeSet<String> =
        TABLE.iter().map(|row| row.0).chain(OPEN).chain([ENDLESS]).map(str::to_owned).collect();
    assert_eq!(tried, neap_coordinator::route_names().into_iter().collect(), "the table must have every route");

    let mut site = Installed::running(1);
    assert_eq!(OPEN.map(|route| site.https(7410, "", &route.replace("{file}", "main.js"), "").0), [200; 3]);
    assert_eq!(site.https(7410, "", ENDLESS, "").0, 401);
    site.add_node("n2");
    site.neap("drain n2");
    site.apply_policy(POLICY);
    let tokens = USERS.map(|user| site.token_of(user));
    let as_owner = |request: &str, body: &str| site.api(&tokens[0], request, body).1;
    let serve = || {
        let command = ["sh", "-c", "echo the-output; exec sleep 600", "the-command"];
        let job = as_owner("POST /v1/jobs", &json!({"kind": "inference", "name": "m", "command": command}).to_string());
        site.expect(&job["id"].to_string(), json!({"state": "running"}))
    };
    let (mut job, mut id) = (serve(), Value::Null);
    for &(route, query, body, who, proof) in TABLE {
        let nobody = [("nobody", "", false), ("a stranger", "neap_0123456789abcdef", false)];
        let users = (0..4).map(|at| (USERS[at], tokens[at].as_str(), who[at]));
        for (user, token, is_allowed) in nobody.into_iter().chain(users) {
            if route.contains("tokens") && !site.neap("token list").contains(id.as_str().unwrap_or("no id")) {
                id = as_owner("POST /v1/tokens", "")["id"].clone();
            }
            if route.contains("names") && site.json("names") == json!([]) {
                let model = json!({"kind": "inference", "name": "ended", "command": ["true"]});
                let ended = as_owner("POST /v1/jobs", &model.to_string())["id"].to_string();
                site.neap(&format!("cancel {ended}"));
                site.expect(&ended, json!({"state": "cancelled"}));
            }
            let fill = |text: &str| {
                let text =
                    text.replace("{job}", &job["id"].to_string()).replace("{task}", &job["tasks"][0]["id"].to_string());
                text.replace("{session}", "s1")
                    .replace("{step}", "0")
                    .replace("{id}", id.as_str().unwrap_or_default())
                    .replace("{target}", "n2")
                    .replace("{name}", if route.contains("names") { "ended" } else { "g1" })
            };
            let record = || site.api(&tokens[3], "GET /v1/events?limit=1000", "").1.as_array().unwrap().len();
            let before = record();
            let (status, reply) = site.https(7410, token, &fill(&format!("{route}{query}")), &fill(body));
            let is_through = if proof.is_empty() {
                status == 204
            } else {
                reply.contains(&fill(proof)) && status != 403 && status != 401
            };
            assert_eq!(is_through, is_allowed, "{route} as {user}: {status} {reply}");
            assert_eq!(status == 401, !USERS.contains(&user), "{route} as {user}: {status} {reply}");
            assert!(is_allowed || record() == before, "{route} as {user} was refused, and did something");
            let has_stopped = !matches!(as_owner(&fill("GET /v1/jobs/{job}"), "")["state"].as_str(), Some("running"));
            assert!(is_allowed || !has_stopped, "{route} as {user} stopped the job");
            if has_stopped {
                as_owner(&fill("POST /v1/jobs/{job}/cancel"), "");
                site.expect(&job["id"].to_string(), json!({"state": "cancelled"}));
                job = serve();
            }
        }
    }
}
