//! This build's services work with the messages that a release's services sent.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use neap_protocol::codec;
use neap_protocol::routes::{GatewayReport, Routes};
use neap_protocol::wire::{Commands, Report};
use serde_json::{Value, json};

use super::{RELEASES, includes, messages};
use crate::site::{Site, holds};

fn assert_fields_are_kept<T: serde::Serialize + serde::de::DeserializeOwned>(messages: Vec<Bytes>) {
    assert!(!messages.is_empty());
    for old in messages {
        let new = codec::encode(&codec::decode::<T>(&old).unwrap());
        assert!(includes(&codec::decode(&new).unwrap(), &codec::decode(&old).unwrap()));
    }
}

#[test]
fn messages_keep_every_field_that_a_released_service_reads() {
    for release in RELEASES {
        assert_fields_are_kept::<Commands>(messages(release, "commands"));
        assert_fields_are_kept::<Report>(messages(release, "reports"));
        assert_fields_are_kept::<Routes>(messages(release, "routes"));
        assert_fields_are_kept::<GatewayReport>(messages(release, "gateways"));
    }
}

/// Publishes on `subject` until a message on `replies` has the text. `body` is given the latest such message.
fn exchange(site: &Site, subject: &'static str, body: impl Fn(&Value) -> Value, replies: &'static str, text: &str) {
    site.with_journal(async |context, _| {
        let nats = context.client();
        let (mut subscriber, mut latest) = (nats.subscribe(replies).await.unwrap(), Value::Null);
        for _ in 0..120 {
            nats.publish(subject, codec::encode(&body(&latest)).into()).await.unwrap();
            if let Ok(reply) = tokio::time::timeout(Duration::from_millis(500), subscriber.next()).await {
                let payload = reply.unwrap().payload;
                if holds(&payload, text) {
                    return;
                }
                latest = codec::decode(&payload).unwrap();
            }
        }
        panic!("nothing on {replies} had {text:?}");
    });
}

#[test]
fn an_agent_obeys_a_released_coordinator() {
    for release in RELEASES {
        let mut site = Site::new(1, "");
        site.start("n1");
        let recorded: Value = codec::decode(&messages(release, "commands")[0]).unwrap();
        let answer = |report: &Value| {
            let mut list = recorded.clone();
            // A list names the report that it answers, and the recorded working directory is not here.
            list["heard"] = report["stamp"].clone();
            list["programs"][0][1]["directory"] = json!("/");
            list
        };
        exchange(&site, "neap.commands.n1", answer, "neap.reports.n1", "exited");
    }
}

/// A released agent's report, as it is before the agent has followed any journal.
fn first_report(release: &str) -> Value {
    let mut report: Value = codec::decode(&messages(release, "reports")[0]).unwrap();
    ["journal", "position", "last_start"].iter().for_each(|field| report[field] = Value::Null);
    (report["version"], report["tasks"]) = (json!(0), json!([]));
    report
}

#[test]
fn a_coordinator_commands_a_released_agent() {
    for release in RELEASES {
        let (site, report) = (Site::running(0, ""), first_report(release));
        site.expect_leader();
        exchange(&site, "neap.reports.n1", |_| report.clone(), "neap.commands.n1", "commands");
        site.neap("submit -g 2 -- true");
        exchange(&site, "neap.reports.n1", |_| report.clone(), "neap-programs.n1", "SIMULATED-n1-1");
    }
}

#[test]
fn a_job_that_a_released_agent_would_mishandle_waits_for_a_current_one() {
    let (mut site, report) = (Site::running(0, ""), first_report("3afa9a4"));
    site.expect_leader();
    exchange(&site, "neap.reports.n1", |_| report.clone(), "neap.commands.n1", "commands");
    site.neap("submit -g 2 --signal USR1 -- true");
    site.neap("submit -g 2 -- echo ordinary-job");
    exchange(&site, "neap.reports.n1", |_| report.clone(), "neap-programs.n1", "ordinary-job");
    site.expect("1", json!({"state": "queued"}));
    let why = site.neap("why 1");
    assert!(why.contains("1 node whose agent lacks --signal") && why.contains("upgrade neap"), "{why}");
    site.join("n2");
    site.expect("1", json!({"state": "succeeded"}));
}
