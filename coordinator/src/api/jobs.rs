//! `/v1/jobs`.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use bytes::Bytes;
use neap_common::api::{Explanation, JobDetail, JobView, RangeRequest, Submission};
use neap_common::ids::JobId;
use neap_scheduler::{Refusal, Scheduler};
use serde::Deserialize;

use super::caller::Caller;
use super::error::{ApiError, ApiResult, parse_json};
use super::{Api, Shared};

const LONGEST_WATCH: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct ListQuery {
    #[serde(default)]
    all: bool,
}

pub async fn list(State(api): Shared, Query(query): Query<ListQuery>) -> ApiResult<Vec<JobView>> {
    Ok(Json(api.engine.read(move |stored| Ok(stored.scheduler.state().job_views(query.all))).await?))
}

pub async fn submit(State(api): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> ApiResult<JobView> {
    Ok(Json(accept(&api, &caller, parse_json(&body)?).await?))
}

pub async fn accept(api: &Api, caller: &Caller, submission: Submission) -> Result<JobView, ApiError> {
    let user = caller.submitter(submission.user.as_deref())?;
    change(api, move |scheduler| scheduler.submit(&user, submission)).await
}

#[derive(Deserialize)]
pub struct ShowQuery {
    /// Holds the reply for a while, unless the job's revision differs from this.
    after: Option<u64>,
}

pub async fn show(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
    Query(query): Query<ShowQuery>,
) -> ApiResult<JobDetail> {
    let look = api.engine.read(move |stored| {
        let state = stored.scheduler.state();
        let detail = state.job_detail(state.find_job(&reference)?);
        let should_wait = query.after == Some(detail.job.revision) && !detail.job.state.is_finished();
        Ok((should_wait.then(|| stored.watch(detail.job.id)), detail))
    });
    let (change, mut detail) = look.await?;
    if let Some(mut change) = change {
        let _ = tokio::time::timeout(LONGEST_WATCH, change.changed()).await;
        detail = api.engine.read(move |stored| Ok(stored.scheduler.state().job_detail(detail.job.id))).await?;
    }
    if !caller.may_act_as(&detail.job.user) {
        (detail.command, detail.directory) = (None, None);
    }
    Ok(Json(detail))
}

pub async fn why(State(api): Shared, Path(reference): Path<String>) -> ApiResult<Explanation> {
    let explain =
        api.engine.read(move |stored| Ok(stored.scheduler.explain(stored.scheduler.state().find_job(&reference)?)));
    Ok(Json(explain.await?))
}

pub async fn cancel(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
) -> ApiResult<JobView> {
    control(&api, caller, job, Scheduler::cancel).await.map(Json)
}

pub async fn pause(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
) -> ApiResult<JobView> {
    control(&api, caller, job, Scheduler::pause).await.map(Json)
}

pub async fn resume(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
) -> ApiResult<JobView> {
    control(&api, caller, job, Scheduler::resume).await.map(Json)
}

pub async fn scale(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
    body: Bytes,
) -> ApiResult<JobView> {
    let range: RangeRequest = parse_json(&body)?;
    control(&api, caller, job, move |scheduler, job| scheduler.scale(job, range)).await.map(Json)
}

/// Acts on a job that the caller may control.
pub async fn control(
    api: &Api,
    caller: Caller,
    reference: String,
    act: impl FnOnce(&mut Scheduler, JobId) -> Result<(), Refusal> + Send + 'static,
) -> Result<JobView, ApiError> {
    change(api, move |scheduler| {
        let job = caller.own_job(scheduler.state(), &reference)?;
        act(scheduler, job).map(|()| job)
    })
    .await
}

async fn change(
    api: &Api,
    act: impl FnOnce(&mut Scheduler) -> Result<JobId, Refusal> + Send + 'static,
) -> Result<JobView, ApiError> {
    Ok(api.engine.change(act, |stored, job| Ok(stored.scheduler.state().job_view(job))).await?)
}
