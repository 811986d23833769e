//! DLWorkspace's job routes, with the replies that its clients expect.

mod params;

use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use bytes::Bytes;
use neap_common::api::{JobState, JobView, RangeRequest};
use neap_common::ids::JobId;
use neap_scheduler::{Refusal, Scheduler};
use params::Params;
use serde_json::{Value, json};

use super::caller::Caller;
use super::error::{ApiError, ApiResult, parse_json};
use super::{Api, Shared, jobs};
use crate::engine::Stored;

pub async fn post_job(State(api): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> ApiResult<Value> {
    let accepted = async {
        let submission = Params(parse_json(&body)?).submission().map_err(ApiError::invalid)?;
        jobs::accept(&api, &caller, submission).await
    };
    Ok(Json(match refusal_as_text(accepted.await)? {
        Ok(job) => json!({ "jobId": job.id.to_string() }),
        Err(reason) => json!({ "error": format!("Cannot create job! {reason}") }),
    }))
}

pub async fn scale_job(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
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
    jobs::control(&api, caller, job_id(&params)?, scale).await?;
    Ok(Json("Success"))
}

pub async fn pause_job(State(api): Shared, Extension(caller): Extension<Caller>, query: RawQuery) -> ApiResult<Value> {
    control(&api, caller, query, ("pause", "paused"), Scheduler::pause).await
}

pub async fn resume_job(State(api): Shared, Extension(caller): Extension<Caller>, query: RawQuery) -> ApiResult<Value> {
    control(&api, caller, query, ("resume", "resumed"), Scheduler::resume).await
}

pub async fn kill_job(State(api): Shared, Extension(caller): Extension<Caller>, query: RawQuery) -> ApiResult<Value> {
    control(&api, caller, query, ("kill", "killed"), Scheduler::cancel).await
}

async fn control(
    api: &Api,
    caller: Caller,
    RawQuery(query): RawQuery,
    (verb, done): (&str, &str),
    act: fn(&mut Scheduler, JobId) -> Result<(), Refusal>,
) -> ApiResult<Value> {
    let acted = async {
        let job = job_id(&Params::from_forms(query.as_deref(), &[]))?;
        if verb == "resume" {
            jobs::check_not_stray(api, job.clone()).await?;
        }
        jobs::control(api, caller, job, act).await
    };
    let result = match refusal_as_text(acted.await)? {
        Ok(job) => format!("Success, job {} is being {done}.", job.id),
        Err(reason) => format!("Cannot {verb} the job: {reason}"),
    };
    Ok(Json(json!({ "result": result })))
}

pub async fn job_status(State(api): Shared, RawQuery(query): RawQuery) -> ApiResult<Value> {
    let reference = job_id(&Params::from_forms(query.as_deref(), &[]))?;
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

fn job_id(params: &Params) -> Result<String, ApiError> {
    params.text("jobId").map_err(ApiError::invalid)?.ok_or_else(|| ApiError::invalid("give jobId"))
}

/// These routes refuse with status 200. An outage stays an error, since its outcome is unknown.
fn refusal_as_text<T>(result: Result<T, ApiError>) -> Result<Result<T, String>, ApiError> {
    match result {
        Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => Err(error),
        other => Ok(other.map_err(|error| error.body.error)),
    }
}
