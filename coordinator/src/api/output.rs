//! `/v1/tasks/{task}/output`: fetched from the task's node over NATS, so no filesystem is shared.

use std::time::Duration;

use axum::Extension;
use axum::extract::{Query, State};
use neap_protocol::api::{ErrorCode, TaskState, output_header};
use neap_protocol::output::is_reader_name;
use neap_protocol::wire::{self, OutputChunk, OutputRequest, subject};
use neap_spec::exit::ExitCause;
use neap_spec::ids::JobId;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Shared;
use super::access::AuthorisedTask;
use super::body::{Binary, Raw};
use super::error::ApiError;
use super::tasks::ask_node;

/// How long to delay a follower's empty reply while the agent is unreachable.
const UNREACHABLE_DELAY: Duration = Duration::from_millis(250);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OutputQuery {
    offset: u64,
    /// Wait up to 5 s for new output.
    wait: bool,
    /// Instead of `offset`, start a little more than this many bytes before the end.
    tail: Option<u64>,
    /// A name for this follower, of up to 32 letters and digits. The task then waits for it instead of dropping output.
    reader: Option<String>,
    /// The task's job. Required once the job is archived.
    pub(super) job: Option<JobId>,
}

pub async fn read(
    State(api): Shared,
    Extension(AuthorisedTask { task, .. }): Extension<AuthorisedTask>,
    Query(OutputQuery { offset, wait, tail, reader, .. }): Query<OutputQuery>,
) -> Result<([(&'static str, String); 3], Raw<Binary>), ApiError> {
    if reader.as_deref().is_some_and(|name| !is_reader_name(name)) {
        return Err(ApiError::invalid("`reader` takes up to 32 letters and digits"));
    }
    let (has_ended, node) = (task.state == TaskState::Ended, &task.node);
    let (journal, wait) = (api.journal_id(), wait && !has_ended);
    let request = OutputRequest { format: wire::FORMAT, journal, task: task.id, offset, wait, tail, reader };
    let gone = |reason| ApiError::new(ErrorCode::OutputGone, format!("the output of task {} {reason}", task.id));
    let chunk = match ask_node::<OutputChunk>(&api, subject::output(node), node, &request).await {
        Ok(reply) => reply.map_err(|problem| ApiError::new(ErrorCode::NodeFailed, format!("{node}: {problem}")))?,
        // The follower keeps polling until the node returns or its task is written off.
        Err(_) if wait => {
            tokio::time::sleep(UNREACHABLE_DELAY).await;
            OutputChunk { next_offset: offset, ..OutputChunk::default() }
        }
        Err(_) if task.exit.as_ref().is_some_and(|exit| exit.cause == ExitCause::NodeLost) => {
            return Err(gone(format!("is on {node}, which was lost")));
        }
        Err(_) => {
            let message = format!("the output is on {node}, whose agent does not answer; try again when it is back");
            return Err(ApiError::new(ErrorCode::NodeUnreachable, message));
        }
    };
    if has_ended && chunk.absent {
        return Err(gone(format!("is no longer on {node}; its agent's keep_output says how long output is kept")));
    }
    let is_complete = chunk.complete || has_ended && chunk.next_offset == offset;
    let headers = [
        (output_header::NEXT_OFFSET, chunk.next_offset.to_string()),
        (output_header::DROPPED, chunk.dropped.to_string()),
        (output_header::COMPLETE, is_complete.to_string()),
    ];
    Ok((headers, Raw::new(chunk.frames.0)))
}
