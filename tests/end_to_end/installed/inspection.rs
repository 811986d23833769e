//! The manual's recipes for the `nats` command, reproduced with a client library and the context from `neap init`.

use std::fs::{self, File};
use std::time::Duration;

use async_nats::Client;
use futures_util::StreamExt;
use serde_json::{Value, json};

use super::Installed;
use crate::cluster::succeed;
use crate::site::holds;

async fn by_context(site: &Installed) -> Client {
    let context: Value = serde_json::from_str(&site.read("s1/operator/context.json")).unwrap();
    let field = |key: &str| context[key].as_str().unwrap();
    let options = async_nats::ConnectOptions::with_credentials_file(field("creds")).await.unwrap();
    options.add_root_certificates(field("ca").into()).connect(field("url")).await.unwrap()
}

async fn ask(nats: &Client, subject: &'static str) -> Value {
    for _ in 0..600 {
        match nats.request(subject, "".into()).await {
            Ok(reply) => return serde_json::from_slice(&reply.payload).unwrap(),
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
    panic!("nobody answers on {subject}");
}

#[tokio::test]
async fn an_operator_sees_reports_commands_and_answers_and_never_an_environment() {
    let site = Installed::running(1);
    let nats = by_context(&site).await;
    let mut everything = nats.subscribe("neap.>").await.unwrap();
    // `nats micro ls`. Its answer also shows that the subscription is in place.
    let service = ask(&nats, "$SRV.INFO").await;
    let mut subjects: Vec<&str> =
        service["endpoints"].as_array().unwrap().iter().map(|each| each["subject"].as_str().unwrap()).collect();
    subjects.sort();
    assert_eq!(
        (&service["name"], subjects),
        (&json!("neap"), vec!["neap.inspect.jobs", "neap.inspect.limits", "neap.inspect.nodes"])
    );

    site.neap("limits set alice --max-gpus 2");
    let flags = "submit -g 1 --user alice --name trial --env PASSWORD";
    let mut submit = site.with_script(flags, "echo $PASSWORD; exec sleep 600");
    submit.env("PASSWORD", "hunter2");
    succeed(submit);
    site.expect("1", json!({"state": "running"}));
    crate::cluster::eventually(|| (site.neap("logs 1") == "hunter2").then_some(()).ok_or("no output".to_owned()));

    let (jobs, nodes, limits) = (
        ask(&nats, "neap.inspect.jobs").await,
        ask(&nats, "neap.inspect.nodes").await,
        ask(&nats, "neap.inspect.limits").await,
    );
    assert_eq!((&jobs["jobs"][0]["name"], &jobs["next"]), (&json!("trial"), &Value::Null));
    assert_eq!(nodes["nodes"][0]["gpus"][0]["job"], 1);
    assert_eq!(limits["associations"][0]["limits"]["max_gpus"], json!({"used": 1, "limit": 2}));
    assert!(!json!([jobs, nodes, limits]).to_string().contains("hunter2"));
    let refusal = nats.request("neap.inspect.jobs", "nonsense".into()).await.unwrap();
    assert_eq!(refusal.headers.unwrap().get("Nats-Service-Error-Code").unwrap().as_str(), "400");

    // `nats sub 'neap.>' --translate 'neap decode'`, up to the last of those requests.
    let mut shown = String::new();
    while let Some(message) = everything.next().await.filter(|message| message.payload != "nonsense") {
        assert!(!holds(&message.payload, "hunter2") && !holds(&message.payload, "PASSWORD"), "{}", message.subject);
        fs::write(site.path("body"), &message.payload).unwrap();
        let mut decode = site.command("decode");
        decode.stdin(File::open(site.path("body")).unwrap());
        shown += &format!("{} {}\n", message.subject, succeed(decode));
    }
    let has = |subject: &str, text: &str| shown.lines().any(|line| line.starts_with(subject) && line.contains(text));
    assert!(
        has("neap.commands.n1", r#"{"start":{"task":1"#) && has("neap.reports.n1", r#""status":"running""#),
        "{shown}"
    );
}

#[tokio::test]
async fn a_reply_cannot_be_steered_onto_another_subject() {
    let site = Installed::running(0);
    let nats = by_context(&site).await;
    let mut commands = nats.subscribe("neap.commands.n1").await.unwrap();
    ask(&nats, "neap.inspect.jobs").await;
    nats.publish_with_reply("neap.inspect.jobs", "neap.commands.n1", "".into()).await.unwrap();
    ask(&nats, "neap.inspect.jobs").await;
    assert!(futures_util::FutureExt::now_or_never(commands.next()).is_none());
    site.await_text("s1/coordinator.log", "neap.commands.n1");
}
