//! DLWorkspace's job routes, with the replies that its clients expect.

mod params;

use std::collections::BTreeMap;
use std::convert::Infallible;

use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use neap_protocol::api::JobView;
use neap_scheduler::{Refusal, Scheduler, view};
use neap_spec::request::RangeRequest;
use neap_spec::states::JobState;
use params::Params;
use serde_json::{Map, Value, json};

use super::Shared;
use super::access::Caller;
use super::body::JsonBody;
use super::control::{self, Grant};
use super::error::{ApiError, ApiResult};
use super::middleware::WholeBody;
use super::openapi::{Input, Operation};
use super::{jobs, submissions};
use crate::engine::Committed;

/// The body of every reply but `/ScaleJob`'s.
type StringMap = BTreeMap<&'static str, Option<String>>;

/// A request's parameters, from its query or a URL-encoded form.
pub struct Fields(Params);

impl<S: Sync> FromRequestParts<S> for Fields {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let form = head.extensions.get::<WholeBody>().map(|body| &body.0[..]).unwrap_or_default();
        Ok(Self(Params::from_forms(head.uri.query(), form)))
    }
}

impl Input for Fields {
    fn describe(operation: &mut Operation) {
        let text = |description: &str| json!({ "type": "string", "description": description });
        operation.parameter("jobId", "query", false, text("Needed, here or in a URL-encoded form."));
        for name in ["mingpu", "maxgpu"] {
            operation.parameter(name, "query", false, text("For /ScaleJob."));
        }
    }
}

pub async fn post_job(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    JsonBody(params): JsonBody<Map<String, Value>>,
) -> ApiResult<StringMap> {
    let request = Params(params).request().map_err(ApiError::invalid)?;
    Ok(Json([("jobId", Some(submissions::accept(&api, caller, request).await?.id.to_string()))].into()))
}

pub async fn scale_job(State(api): Shared, grant: Grant, Fields(params): Fields) -> ApiResult<&'static str> {
    let number = |key| params.number(key).map_err(ApiError::invalid);
    let range = RangeRequest { min_gpu: number("mingpu")?, max_gpu: number("maxgpu")?, ..RangeRequest::default() };
    if range == RangeRequest::default() {
        return Err(ApiError::invalid("give mingpu, maxgpu or both, in the query or a URL-encoded form"));
    }
    let scale = move |scheduler: &mut Scheduler, job| match scheduler.scale(job, range) {
        Err(Refusal::Conflict(reason)) => Err(Refusal::Forbidden(reason)),
        other => other,
    };
    control::control(&api, grant, "scale", scale).await.map(|_| Json("Success"))
}

pub async fn pause_job(api: Shared, grant: Grant, _: Fields) -> ApiResult<StringMap> {
    control::pause(api, grant).await.map(|job| success(&job, "paused"))
}

pub async fn resume_job(api: Shared, grant: Grant, _: Fields) -> ApiResult<StringMap> {
    control::resume(api, grant).await.map(|job| success(&job, "resumed"))
}

pub async fn kill_job(api: Shared, grant: Grant, _: Fields) -> ApiResult<StringMap> {
    control::cancel(api, grant).await.map(|job| success(&job, "killed"))
}

fn success(job: &JobView, done: &str) -> Json<StringMap> {
    Json([("result", Some(format!("Success, job {} is being {done}.", job.id)))].into())
}

pub async fn job_status(State(api): Shared, Fields(params): Fields) -> ApiResult<StringMap> {
    let reference = job_in(&params)?;
    let look = |committed: &mut Committed, job| {
        let state = committed.scheduler.state();
        describe(view::job_view(state, job), state.is_requeueing(job), state.is_pausing(job))
    };
    Ok(Json(jobs::look_up(&api, reference, look, |detail| describe(detail.job, false, false)).await?))
}

fn describe(job: JobView, is_requeueing: bool, is_pausing: bool) -> StringMap {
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
    [("jobStatus", Some(status.to_owned())), ("jobTime", Some(job.submitted_at)), ("errorMsg", error)].into()
}

pub fn job_id(query: Option<&str>, form: &[u8]) -> Result<String, ApiError> {
    job_in(&Params::from_forms(query, form))
}

fn job_in(params: &Params) -> Result<String, ApiError> {
    let id = params.text("jobId").map_err(ApiError::invalid)?;
    id.ok_or_else(|| ApiError::invalid("give jobId"))
}

/// Gives a refusal status 200. An outage stays an error, since its outcome is unknown.
pub fn reword(reply: Response, key: &str, start: &str) -> Response {
    match reply.extensions().get::<ApiError>() {
        Some(error) if error.status() != StatusCode::SERVICE_UNAVAILABLE => {
            Json(json!({ key: format!("{start} {}", error.message) })).into_response()
        }
        _ => reply,
    }
}
