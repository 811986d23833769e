//! Each task's output: written by its shim, and read by the agent for the coordinator.

mod readers;
mod reserve;
mod retention;
mod segments;
mod writer;

use std::time::Duration;

use neap_protocol::codec;
use neap_protocol::output::is_reader_name;
use neap_protocol::wire::{self, OUTPUT_WAIT, OutputChunk, OutputReply, OutputRequest};
pub use reserve::{DEFAULT_OUTPUT_RESERVE, maintain_reserve};
pub use retention::expire_old_output;
use tokio::time::Instant;
pub use writer::Writer;

use crate::store::{Store, is_journal_id};

pub async fn answer(store: &Store, payload: &[u8]) -> OutputReply {
    let request: OutputRequest =
        codec::decode_format(payload, wire::FORMAT).map_err(|error| format!("cannot read the request: {error}"))?;
    if !is_journal_id(&request.journal) {
        return Err("the request's journal id is malformed".to_owned());
    }
    let folder = store.output(&request.journal, request.task);
    let unreadable = |error| format!("cannot read its output: {error}");
    let offset =
        request.tail.map_or(Ok(request.offset), |tail| segments::tail_offset(&folder, tail)).map_err(unreadable)?;
    let reader = request.reader.as_deref().filter(|name| is_reader_name(name));
    reader.inspect(|reader| readers::note(&folder, reader, offset));
    let (deadline, mut pause) = (Instant::now() + OUTPUT_WAIT, Duration::from_millis(1));
    loop {
        // Check for the end before reading, or the last output could be missed.
        let has_ended = folder.exists() && !store.is_live(request.task);
        let chunk = segments::read(&folder, offset).map_err(unreadable)?;
        let is_news = chunk.next_offset != offset;
        if is_news || has_ended || !request.wait || Instant::now() >= deadline {
            reader.filter(|_| has_ended && !is_news).inspect(|reader| readers::forget(&folder, reader));
            return Ok(OutputChunk { complete: has_ended && !is_news, absent: !folder.exists(), ..chunk });
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
