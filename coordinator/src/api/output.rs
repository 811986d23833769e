//! `/v1/tasks/{task}/output`: fetched from the task's node over NATS, so no filesystem is shared.

use std::time::Duration;

use async_nats::Request;
use axum::Extension;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use neap_common::api::{TaskState, output_header};
use neap_common::codec;
use neap_common::ids::TaskId;
use neap_common::wire::{self, OUTPUT_WAIT, OutputReply, OutputRequest, subject};
use serde::Deserialize;

use super::Shared;
use super::caller::Caller;
use super::error::ApiError;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OutputQuery {
    offset: u64,
    wait: bool,
}

pub async fn read(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(task): Path<TaskId>,
    Query(OutputQuery { offset, wait }): Query<OutputQuery>,
) -> Result<impl IntoResponse, ApiError> {
    let find = api.engine.read(move |stored| {
        let (job, task) = stored.scheduler.state().find_task(task)?;
        caller.own_job(stored.scheduler.state(), &job.to_string()).map(|_| task)
    });
    let task = find.await?;
    let has_ended = task.state == TaskState::Ended;
    let request = OutputRequest {
        format: wire::FORMAT,
        journal: api.journal.clone(),
        task: task.id,
        offset,
        wait: wait && !has_ended,
    };
    let request =
        Request::new().payload(codec::encode(&request).into()).timeout(Some(OUTPUT_WAIT + Duration::from_secs(3)));
    let node = &task.node;
    let reply = api.nats.send_request(subject::output(node), request).await.map_err(|_| {
        let message = format!("the output is on {node}, whose agent does not answer; try again when it is back");
        ApiError::new(StatusCode::GATEWAY_TIMEOUT, message)
    })?;
    let chunk = (codec::decode::<OutputReply>(&reply.payload).unwrap_or_else(|error| Err(error.to_string())))
        .map_err(|problem| ApiError::new(StatusCode::BAD_GATEWAY, format!("{node}: {problem}")))?;
    let is_complete = chunk.complete || has_ended && chunk.next_offset == offset;
    let headers = [
        (output_header::NEXT_OFFSET, chunk.next_offset.to_string()),
        (output_header::DROPPED, chunk.dropped.to_string()),
        (output_header::COMPLETE, is_complete.to_string()),
    ];
    Ok((headers, chunk.frames.0))
}
