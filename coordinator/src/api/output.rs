//! `/v1/tasks/{task}/output`: fetched from the task's node over NATS, so no filesystem is shared.

use std::time::Duration;

use async_nats::{Request, RequestError};
use axum::Extension;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use neap_common::api::{TaskState, TaskView, output_header};
use neap_common::codec;
use neap_common::ids::{JobId, NodeName, TaskId};
use neap_common::job::ExitCause;
use neap_common::wire::{self, OUTPUT_WAIT, OutputChunk, OutputRequest, subject};
use neap_scheduler::Refusal;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::access::AllowedTask;
use super::body::{Binary, Raw};
use super::error::ApiError;
use super::{Api, Shared, jobs};
use crate::engine::Failure;

/// How long a follower waits before it asks again for an agent that is not there.
const AGENT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OutputQuery {
    offset: u64,
    /// Waits up to 5 s for more.
    wait: bool,
    /// In place of `offset`: start a little more than this many bytes before the end.
    tail: Option<u64>,
    /// Needed once the job is in the archive.
    job: Option<JobId>,
}

pub async fn read(
    State(api): Shared,
    Extension(AllowedTask { task, .. }): Extension<AllowedTask>,
    Query(OutputQuery { offset, wait, tail, .. }): Query<OutputQuery>,
) -> Result<([(&'static str, String); 3], Raw<Binary>), ApiError> {
    let (has_ended, node) = (task.state == TaskState::Ended, &task.node);
    let (journal, wait) = (api.engine.standing.borrow().journal.clone(), wait && !has_ended);
    let request = OutputRequest { format: wire::FORMAT, journal, task: task.id, offset, wait, tail };
    let gone = |reason| ApiError::new(StatusCode::GONE, format!("the output of task {} {reason}", task.id));
    let chunk = match ask_node::<OutputChunk>(&api, subject::output(node), node, &request).await {
        Ok(reply) => reply.map_err(|problem| ApiError::new(StatusCode::BAD_GATEWAY, format!("{node}: {problem}")))?,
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
    Ok((headers, Raw::new(chunk.frames.0)))
}

/// The outer error means that its agent did not answer.
pub async fn ask_node<T: DeserializeOwned>(
    api: &Api,
    subject: String,
    node: &NodeName,
    request: &(impl Serialize + Sync),
) -> Result<Result<T, String>, RequestError> {
    let request = Request::new()
        .inbox(format!("{}{}", subject::replies(node), uuid::Uuid::new_v4().simple()))
        .payload(codec::encode(request).into())
        .timeout(Some(OUTPUT_WAIT + Duration::from_secs(3)));
    let reply = api.nats.client.send_request(subject, request).await?;
    Ok(codec::decode(&reply.payload).unwrap_or_else(|error| Err(error.to_string())))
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
