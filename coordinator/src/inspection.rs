//! The NATS service that answers operators in JSON. Only the leader runs it.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow};
use async_nats::Client;
use async_nats::service::{Request, ServiceExt, error};
use futures_util::StreamExt;
use futures_util::stream::select_all;
use neap_scheduler::view;
use neap_service::bus::NatsConfig;
use neap_spec::text::printable_json;
use serde::Serialize;
use serde_json::{Value, json};

use crate::engine::{Committed, Handle};
use crate::keys::{Keys, Role};

pub const SUBJECT: &str = "neap.inspect";
/// The size at which a page ends, well under NATS's limit on a message.
const MAX_PAGE_BYTES: usize = 512 << 10;
const LEADERSHIP_CHECK_INTERVAL: Duration = Duration::from_millis(250);

type Query = fn(&mut Committed, usize) -> Value;

const QUERIES: [(&str, Query); 3] = [
    ("nodes", |committed, start| page("nodes", committed.node_views(), start)),
    ("jobs", |committed, start| page("jobs", view::job_views(committed.scheduler.state(), false), start)),
    ("limits", |committed, start| {
        let mut limits = view::limits_view(committed.scheduler.state(), "");
        limits.associations.retain(|association| !association.user.is_empty());
        let mut answer = page("associations", limits.associations, start);
        answer["banks"] = json!(limits.banks);
        answer
    }),
];

pub async fn run(nats: &NatsConfig, keys: Option<&Keys>, mut engine: Handle) -> Result<Infallible> {
    let dialer = Role::Inspector.dialer(nats, keys)?;
    let client = dialer.connect(|| {}).await?;
    loop {
        engine.leadership.wait_for(|leadership| leadership.is_leading()).await?;
        serve_while_leading(&client, &engine).await.map_err(|error| anyhow!(error))?;
    }
}

async fn serve_while_leading(client: &Client, engine: &Handle) -> Result<(), async_nats::Error> {
    let builder = client.service_builder().description("neap's nodes, unfinished jobs and limits");
    let (service, mut endpoints) = (builder.start("neap", env!("CARGO_PKG_VERSION")).await?, Vec::new());
    for (name, query) in QUERIES {
        let endpoint = service.endpoint_builder().name(name).add(format!("{SUBJECT}.{name}")).await?;
        endpoints.push(endpoint.map(move |request| (request, query)));
    }
    let mut requests = select_all(endpoints);
    while engine.leadership.borrow().is_leading() {
        if let Ok(Some((request, query))) = tokio::time::timeout(LEADERSHIP_CHECK_INTERVAL, requests.next()).await {
            let answer = answer(&request, query, engine).await;
            // If this fails, the sender either wanted no reply or will time out.
            let _ = request.respond(answer.map(|answer| printable_json(&answer.to_string()).into())).await;
        }
    }
    service.stop().await
}

async fn answer(request: &Request, query: Query, engine: &Handle) -> Result<Value, error::Error> {
    let refusal = |code, status: &str| error::Error { code, status: status.to_owned() };
    let start = match String::from_utf8_lossy(&request.message.payload).trim() {
        "" | "{}" => 0,
        number => number.parse().map_err(|_| refusal(400, "send nothing, or the `next` of the last answer"))?,
    };
    let answer = engine.read(move |committed| Ok(query(committed, start))).await;
    answer.map_err(|_| refusal(503, "this coordinator no longer leads; ask again"))
}

/// Returns as many items as fit, from `start`. `next` is the start of the next page, or `null`.
fn page<T: Serialize>(key: &str, all: Vec<T>, start: usize) -> Value {
    let mut size = 0;
    let fits = |item: &Value| {
        let has_room = size < MAX_PAGE_BYTES;
        size += item.to_string().len();
        has_room
    };
    let items: Vec<Value> = all.iter().skip(start).map(|item| json!(item)).take_while(fits).collect();
    json!({key: items, "next": Some(start + items.len()).filter(|&next| next < all.len())})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_fit_in_a_message_and_leave_nothing_out() {
        let all: Vec<String> = (0..3000).map(|number| format!("{number:500}")).collect();
        let (mut seen, mut next) = (Vec::new(), Some(0));
        while let Some(start) = next {
            let answer = page("items", all.clone(), start as usize);
            assert!(answer.to_string().len() < 1 << 20);
            seen.extend(answer["items"].as_array().unwrap().clone());
            next = answer["next"].as_u64();
        }
        assert_eq!(seen, all);
    }
}
