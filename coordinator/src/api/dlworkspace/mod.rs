//! DLWorkspace's job routes, with the replies that its clients expect.

mod params;

use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use neap_common::api::{JobState, JobView, RangeRequest};
use neap_scheduler::{Refusal, Scheduler};
use params::Params;
use serde_json::{Value, json};

use super::Shared;
use super::access::Caller;
use super::error::{ApiError, ApiResult, parse_json};
use super::jobs::{self, Grant};
use crate::engine::Stored;

pub async fn post_job(State(api): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> ApiResult<Value> {
    let submission = Params(parse_json(&body)?).submission().map_err(ApiError::invalid)?;
    Ok(Json(json!({ "jobId": jobs::accept(&api, caller, submission).await?.id.to_string() })))
}

pub async fn scale_job(
    State(api): Shared,
    grant: Grant,
    RawQuery(query): RawQuery,
    form: Bytes,
) -> ApiResult<&'static str> {
    let params = Params::from_forms(query.as_deref(), &form);
    let number = |key| params.number(key).map_err(ApiError::invalid);
    let range = RangeRequest { min_gpu: number("mingpu")?, max_gpu: number("maxgpu")?, ..RangeRequest::default() };
    if range == RangeRequest::default() {
        return Err(ApiError::invalid("give mingpu, maxgpu or both, in the query or a URL-encoded form"));
    }
    let scale = move |scheduler: &mut Scheduler, job| match scheduler.scale(job, range) {
        Err(Refusal::Conflict(reason)) => Err(Refusal::Forbidden(reason)),
        other => other,
    };
    jobs::control(&api, grant, "scale", scale).await.map(|_| Json("Success"))
}

pub async fn pause_job(api: Shared, grant: Grant) -> ApiResult<Value> {
    jobs::pause(api, grant).await.map(|job| success(&job, "paused"))
}

pub async fn resume_job(api: Shared, grant: Grant) -> ApiResult<Value> {
    jobs::resume(api, grant).await.map(|job| success(&job, "resumed"))
}

pub async fn kill_job(api: Shared, grant: Grant) -> ApiResult<Value> {
    jobs::cancel(api, grant).await.map(|job| success(&job, "killed"))
}

fn success(job: &JobView, done: &str) -> Json<Value> {
    Json(json!({ "result": format!("Success, job {} is being {done}.", job.id) }))
}

pub async fn job_status(State(api): Shared, RawQuery(query): RawQuery) -> ApiResult<Value> {
    let reference = job_id(query.as_deref(), &[])?;
    let look = |stored: &mut Stored, job| {
        let state = stored.scheduler.state();
        describe(state.job_view(job), state.is_requeueing(job), state.is_pausing(job))
    };
    Ok(Json(jobs::look_up(&api, reference, look, |detail| describe(detail.job, false, false)).await?))
}

fn describe(job: JobView, is_requeueing: bool, is_pausing: bool) -> Value {
    let status = match job.state {
        JobState::Held => "unapproved",
        JobState::Queued => "queued",
        JobState::Starting => "scheduling",
        JobState::Running => "running",
        JobState::Stopping if is_requeueing => "running",
        JobState::Stopping if is_pausing => "pausing",
        JobState::Stopping => "killing",
        JobState::Paused => "paused",
        JobState::Succeeded => "finished",
        JobState::Failed => "failed",
        JobState::Cancelled => "killed",
    };
    let error = job.message.filter(|_| job.state == JobState::Failed);
    json!({ "jobStatus": status, "jobTime": job.submitted_at, "errorMsg": error })
}

pub fn job_id(query: Option<&str>, form: &[u8]) -> Result<String, ApiError> {
    let id = Params::from_forms(query, form).text("jobId").map_err(ApiError::invalid)?;
    id.ok_or_else(|| ApiError::invalid("give jobId"))
}

/// Gives a refusal status 200. An outage stays an error, since its outcome is unknown.
pub fn reword(reply: Response, key: &str, start: &str) -> Response {
    match reply.extensions().get::<ApiError>() {
        Some(error) if error.status != StatusCode::SERVICE_UNAVAILABLE => {
            Json(json!({ key: format!("{start} {}", error.body.error) })).into_response()
        }
        _ => reply,
    }
}
