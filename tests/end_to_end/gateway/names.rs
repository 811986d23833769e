//! The names that servers list, and which replica a conversation or a response is on.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use super::client::{GatewayClient, Reply};
use super::model_servers::{chat, with};
use super::token_of;
use crate::cluster::{Cluster, eventually, succeed};

fn ask_for(client: &GatewayClient, name: &str, user: &str) -> Reply {
    client.ask(&with(chat(user), json!({"model": name}))).finish()
}

#[track_caller]
fn await_names(client: &GatewayClient, wanted: &[&str]) {
    eventually(|| {
        let list = client.await_status("/v1/models", 200).json();
        let names = list["data"].as_array().unwrap().iter().map(|each| each["id"].as_str().unwrap());
        names.eq(wanted.iter().copied()).then_some(()).ok_or(list.to_string())
    });
}

#[test]
fn listed_names_reach_the_replicas_that_have_them_and_outlast_the_replicas() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    succeed(cluster.with_replica("serve m --min-gpu 2 --max-wait 0s", "one vllm m Lab/Model:q4"));
    let front = cluster.gateway_client();
    cluster.await_serving(&front, 2);
    fs::write(cluster.path("adapters.1"), "sql").unwrap();
    (0..2).for_each(|_| drop(front.post("/m/load_lora_adapter", "")));
    await_names(&front, &["Lab/Model:q4", "m", "sql"]);
    assert!(["Lab/Model:q4", "sql", "sql", "sql"].iter().all(|name| ask_for(&front, name, "a").status == 200));
    assert_eq!(front.get("/v1/models/Lab%2FModel:q4").json()["id"], "Lab/Model:q4");

    cluster.neap("pause m");
    cluster.expect("m", json!({"state": "paused"}));
    cluster.crash_gateway();
    await_names(&front, &["Lab/Model:q4", "m", "sql"]);
    cluster.remove("adapters.1");
    cluster.neap("resume m");
    await_names(&front, &["Lab/Model:q4", "m"]);
}

#[test]
fn a_name_of_two_models_is_refused_and_a_stranger_captures_none() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    let (admin, nobody) = (cluster.gateway_client(), cluster.gateway_client().with_token(""));
    let [alice, eve] = ["alice", "eve"].map(|user| admin.with_token(&token_of(&cluster, &format!("--user {user}"))));
    let served_by = |client: &GatewayClient, name| {
        assert_eq!(ask_for(client, name, "a").status, 200);
        cluster.generations("a").pop().unwrap().version
    };
    succeed(cluster.with_replica("serve m --user alice --public", "alices vllm m base taken"));
    await_names(&nobody, &["base", "m", "taken"]);
    succeed(cluster.with_replica("serve taken --user eve --public", "eves vllm taken base m own"));
    await_names(&nobody, &["m", "own", "taken"]);
    assert_eq!(["m", "base", "taken"].map(|name| served_by(&alice, name)), ["alices"; 3]);
    assert_eq!([served_by(&nobody, "m"), served_by(&eve, "base")], ["alices", "eves"]);
    for name in ["base", "taken"] {
        let refused = ask_for(&nobody, name, "a");
        refused.assert_refused(400, "ambiguous_model");
        assert!(refused.body.contains("m or taken") || refused.body.contains("taken or m"), "{refused:?}");
    }

    cluster.neap("cancel m");
    admin.await_status("/m/who", 404);
    for (client, name) in [(&alice, "base"), (&alice, "m"), (&nobody, "base"), (&admin, "base")] {
        ask_for(client, name, "a").assert_refused(404, "model_not_found");
    }
    cluster.neap("names release base");
    nobody.await_status("/v1/models/base", 200);
}

#[test]
fn conversations_stay_with_their_caches_and_a_system_prompt_does_not_gather_them() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    let front = cluster.serve_model("--min-gpu 3", "vllm", 3);
    let system = json!({"role": "system", "content": "Be brief. ".repeat(2000)});
    let converse = |user: String| {
        let mut messages = vec![system.clone()];
        for turn in 0..3 {
            messages.push(json!({"role": "user", "content": format!("{user} says {turn}. ").repeat(300)}));
            front.ask(&with(chat(&user), json!({"messages": messages, "max_tokens": 1}))).finish();
        }
        let pids: BTreeSet<u32> = cluster.generations(&user).iter().map(|each| each.pid).collect();
        assert_eq!(pids.len(), 1, "{user} moved");
        pids
    };
    assert_eq!((0..30).flat_map(|user| converse(format!("u{user:02}"))).collect::<BTreeSet<_>>().len(), 3);
}

#[test]
fn requests_that_waited_are_shared_with_a_replica_that_is_about_to_be_ready() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    ["unready.0", "unready.1"].into_iter().for_each(|file| cluster.touch(file));
    succeed(
        cluster.with_replica("serve m --min-gpu 0 --max-gpu 2 --target-concurrency 7 --ready /health", "one vllm m"),
    );
    let front = cluster.gateway_client();
    front.await_status("/v1/models/m", 200);
    let users: Vec<String> = (0..8).map(|user| format!("u{user}")).collect();
    users.iter().for_each(|user| cluster.touch(&format!("hold.{user}")));
    let _waiting: Vec<_> = users.iter().map(|user| front.ask(&chat(user))).collect();
    // Only the eighth request asks for a second replica.
    cluster.expect_replicas("m", "/replica/state", &["loading", "loading"]);
    cluster.remove("unready.0");
    cluster.lines("generations", 4);
    cluster.remove("unready.1");
    cluster.expect_replicas("m", "/replica/requests", &["4", "4"]);
}

#[test]
fn a_response_is_found_on_its_replica_even_by_a_new_gateway() {
    let cluster = Cluster::simulated("nodes=1,gpus=3");
    let front = cluster.serve_model("--min-gpu 3", "vllm", 3);
    let create = |previous: &Value| {
        front.post("/v1/responses", &json!({"model": "m", "previous_response_id": previous}).to_string()).json()
    };
    let ids = [(); 3].map(|()| create(&Value::Null)["id"].clone());
    cluster.crash_gateway();
    for id in ids.iter().flat_map(|id| [id, id]) {
        let path = format!("/v1/responses/{}", id.as_str().unwrap());
        assert_eq!(
            [&front.get(&path).json()["id"], &front.post(&format!("/m{path}/cancel"), "").json()["id"]],
            [id, id]
        );
        assert_eq!(front.send_head(&format!("DELETE {path}"), "").finish().status, 200);
        assert_eq!(&create(id)["previous_response_id"], id);
        front.with_token("").get(&path).assert_refused(401, "invalid_api_key");
    }
    front.get("/v1/responses/resp_other").assert_refused(404, "response_not_found");
}
