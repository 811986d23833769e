//! `queues`.

use anyhow::Result;
use neap_protocol::api::QueueView;
use neap_spec::job::JobKind;

use super::Context;
use crate::print::{self, or_dash};

pub async fn list(context: &Context) -> Result<()> {
    let queues: Vec<QueueView> = context.client.get("/v1/queues").await?;
    context.show(&queues, |queues| {
        if queues.is_empty() {
            print::note("the policy has no queues, so every job may use every node");
            return Ok(());
        }
        let headings = ["QUEUE", "PRIORITY", "DEFAULT TIME", "MAX TIME", "NODES", "RUNNING", "WAITING", "NOTE"];
        print::table(&headings, queues.iter().map(row))
    })
}

fn row(queue: &QueueView) -> Vec<String> {
    let notes = [
        queue.default.then(|| "the default".to_owned()),
        queue.kind.map(|kind| format!("only {}", if kind == JobKind::Inference { "inference" } else { "training" })),
        (!queue.banks.is_empty()).then(|| format!("for {}", queue.banks.join(", "))),
        (!queue.labels.is_empty()).then(|| format!("on nodes labelled {}", queue.labels.join(" and "))),
    ];
    vec![
        queue.name.clone(),
        queue.priority.to_string(),
        or_dash(queue.default_time.clone()),
        or_dash(queue.max_time.clone()),
        queue.nodes.len().to_string(),
        queue.running.to_string(),
        queue.waiting.to_string(),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]
}
