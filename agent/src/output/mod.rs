//! Each task's output: written by its shim, and read by the agent for the coordinator.

mod cleaning;
mod log;

use std::time::Duration;

use async_nats::{Client, Subscriber};
pub use cleaning::keep_clean;
use futures_util::StreamExt;
pub use log::Writer;
use neap_common::codec;
use neap_common::ids::NodeName;
use neap_common::wire::{self, OUTPUT_WAIT, OutputChunk, OutputReply, OutputRequest, subject};
use tokio::time::Instant;

use crate::store::{Store, is_journal_id};

pub async fn serve(nats: Client, mut requests: Subscriber, node: NodeName, store: Store) {
    let own_replies = subject::replies(&node);
    while let Some(message) = requests.next().await {
        // NATS never checks where a requester sends its reply, and this must not become a way to publish elsewhere.
        let Some(inbox) = message.reply.filter(|inbox| inbox.starts_with(&own_replies)) else { continue };
        let (nats, store) = (nats.clone(), store.clone());
        tokio::spawn(async move {
            let reply = answer(&store, &message.payload).await;
            // The requester times out, and asks again.
            let _ = nats.publish(inbox, codec::encode(&reply).into()).await;
        });
    }
}

async fn answer(store: &Store, payload: &[u8]) -> OutputReply {
    let request: OutputRequest =
        codec::decode_format(payload, wire::FORMAT).map_err(|error| format!("cannot read the request: {error}"))?;
    if !is_journal_id(&request.journal) {
        return Err("the request's journal id is malformed".to_owned());
    }
    let folder = store.output(&request.journal, request.task);
    let (deadline, mut pause) = (Instant::now() + OUTPUT_WAIT, Duration::from_millis(1));
    loop {
        // Before reading, or the last words could fall between the two.
        let has_ended = folder.exists() && !store.is_live(request.task);
        let chunk = log::read(&folder, request.offset).map_err(|error| format!("cannot read its output: {error}"))?;
        let is_news = chunk.next_offset != request.offset;
        if is_news || has_ended || !request.wait || Instant::now() >= deadline {
            return Ok(OutputChunk { complete: has_ended && !is_news, absent: !folder.exists(), ..chunk });
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
