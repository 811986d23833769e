//! `/v1/tasks/{task}/output`: fetched from the task's node over NATS, so no filesystem is shared.

use std::time::Duration;

use async_nats::Request;
use axum::Extension;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use neap_common::api::{TaskState, TaskView, output_header};
use neap_common::codec;
use neap_common::ids::{JobId, TaskId};
use neap_common::job::ExitCause;
use neap_common::wire::{self, OUTPUT_WAIT, OutputChunk, OutputReply, OutputRequest, subject};
use neap_scheduler::Refusal;
use serde::Deserialize;

use super::error::ApiError;
use super::{Api, Shared, jobs};
use crate::engine::Failure;

/// How long a follower waits before it asks again for an agent that is not there.
const AGENT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OutputQuery {
    offset: u64,
    wait: bool,
    /// Needed once the job is in the archive.
    job: Option<JobId>,
}

pub async fn read(
    State(api): Shared,
    Extension(task): Extension<TaskView>,
    Query(OutputQuery { offset, wait, .. }): Query<OutputQuery>,
) -> Result<impl IntoResponse, ApiError> {
    let (has_ended, node) = (task.state == TaskState::Ended, &task.node);
    let (journal, wait) = (api.engine.standing.borrow().journal.clone(), wait && !has_ended);
    let request = OutputRequest { format: wire::FORMAT, journal, task: task.id, offset, wait };
    let request = Request::new()
        .inbox(format!("{}{}", subject::replies(node), uuid::Uuid::new_v4().simple()))
        .payload(codec::encode(&request).into())
        .timeout(Some(OUTPUT_WAIT + Duration::from_secs(3)));
    let gone = |reason| ApiError::new(StatusCode::GONE, format!("the output of task {} {reason}", task.id));
    let chunk = match api.nats.client.send_request(subject::output(node), request).await {
        Ok(reply) => (codec::decode::<OutputReply>(&reply.payload).unwrap_or_else(|error| Err(error.to_string())))
            .map_err(|problem| ApiError::new(StatusCode::BAD_GATEWAY, format!("{node}: {problem}")))?,
        // The node comes back, or its task is given up.
        Err(_) if wait => {
            tokio::time::sleep(AGENT_PAUSE).await;
            OutputChunk { next_offset: offset, ..OutputChunk::default() }
        }
        Err(_) if task.exit.as_ref().is_some_and(|exit| exit.cause == ExitCause::NodeLost) => {
            return Err(gone(format!("is on {node}, which was lost")));
        }
        Err(_) => {
            let message = format!("the output is on {node}, whose agent does not answer; try again when it is back");
            return Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, message));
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
    Ok((headers, chunk.frames.0))
}

/// With its job, and the job's owner.
pub async fn find_task(api: &Api, id: TaskId, query: OutputQuery) -> Result<(JobId, String, TaskView), ApiError> {
    let find = api.engine.read(move |stored| {
        let state = stored.scheduler.state();
        state.find_task(id).map(|(job, task)| (job, state.spec(job).association.user.to_string(), task))
    });
    Ok(match (find.await, query.job) {
        (Err(Failure::Refused(unknown @ Refusal::Unknown(_))), Some(job)) => {
            let detail = jobs::archived(api, job).await.map_err(|error| match error.status {
                StatusCode::NOT_FOUND => unknown.clone().into(),
                _ => error,
            })?;
            (job, detail.job.user, detail.tasks.into_iter().find(|task| task.id == id).ok_or(unknown)?)
        }
        (found, _) => found?,
    })
}
