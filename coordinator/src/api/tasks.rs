//! Finding a task, and sending requests to its node.

use std::time::Duration;

use async_nats::Request;
use neap_protocol::api::{ErrorCode, TaskView};
use neap_protocol::codec;
use neap_protocol::step::{self, Call};
use neap_protocol::wire::{self, OUTPUT_WAIT, subject};
use neap_scheduler::{Refusal, view};
use neap_spec::ids::{JobId, NodeName, TaskId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::ApiError;
use super::{Api, jobs};
use crate::engine::Failure;

/// Sends a request to a node's agent. The outer error means that the agent did not answer.
pub async fn ask_node<T: DeserializeOwned>(
    api: &Api,
    subject: String,
    node: &NodeName,
    request: &(impl Serialize + Sync),
) -> Result<Result<T, String>, ApiError> {
    let request = Request::new()
        .inbox(format!("{}{}", subject::replies(node), uuid::Uuid::new_v4().simple()))
        .payload(codec::encode(request).into())
        .timeout(Some(OUTPUT_WAIT + Duration::from_secs(3)));
    let silent = |_| ApiError::new(ErrorCode::NodeUnreachable, format!("the agent of {node} does not answer"));
    let reply = api.nats.client.send_request(subject, request).await.map_err(silent)?;
    Ok(codec::decode(&reply.payload).unwrap_or_else(|error| Err(error.to_string())))
}

/// Makes a call to a task's shim.
pub async fn call_shim<T: DeserializeOwned>(api: &Api, task: &TaskView, call: Call) -> Result<T, ApiError> {
    let (journal, node) = (api.journal_id(), &task.node);
    let request = step::Request { format: wire::FORMAT, journal, task: task.id, call };
    let reply = ask_node(api, subject::programs(node), node, &request).await?;
    reply.map_err(|problem| ApiError::new(ErrorCode::NodeFailed, format!("on {node}, {problem}")))
}

/// Returns a task's job, the job's owner, and the task. An archived task is found only if `job` is given.
pub async fn find_task(api: &Api, id: TaskId, job: Option<JobId>) -> Result<(JobId, String, TaskView), ApiError> {
    let find = api.engine.read_state(move |state| {
        view::find_task(state, id).map(|(job, task)| (job, state.spec(job).association.user.to_string(), task))
    });
    Ok(match (find.await, job) {
        (Err(Failure::Refused(unknown @ Refusal::Unknown(_))), Some(job)) => {
            let detail = jobs::archived(api, job).await.map_err(|error| match error.code {
                ErrorCode::NotFound => unknown.clone().into(),
                _ => error,
            })?;
            (job, detail.job.user, detail.tasks.into_iter().find(|task| task.id == id).ok_or(unknown)?)
        }
        (found, _) => found?,
    })
}
