//! `/v1/jobs`.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use bytes::Bytes;
use neap_common::api::{Explanation, Forecast, JobDetail, JobView, RangeRequest, Submission, Update};
use neap_common::ids::JobId;
use neap_scheduler::{Refusal, Scheduler};
use serde::Deserialize;

use super::caller::Caller;
use super::error::{ApiError, ApiResult, parse_json};
use super::{Api, Shared};
use crate::archive;
use crate::engine::{Failure, Stored};

const LONGEST_WATCH: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct ListQuery {
    #[serde(default)]
    all: bool,
}

pub async fn list(State(api): Shared, Query(query): Query<ListQuery>) -> ApiResult<Vec<JobView>> {
    let mut jobs = api.engine.read(move |stored| Ok(stored.scheduler.state().job_views(query.all))).await?;
    if query.all {
        // Read second, so that a job which leaves memory meanwhile is in both, not in neither.
        jobs.extend(archive::read_pages(&api.nats.all_pages().await?).into_values().map(|detail| detail.job));
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
    }
    Ok(Json(jobs))
}

/// Looks at a job in memory, or failing that in the archive.
pub async fn look_up<R: Send + 'static>(
    api: &Api,
    reference: String,
    in_memory: impl FnOnce(&mut Stored, JobId) -> R + Send + 'static,
    in_archive: impl FnOnce(JobDetail) -> R,
) -> Result<R, ApiError> {
    let look =
        api.engine.read(move |stored| stored.scheduler.state().find_job(&reference).map(|job| in_memory(stored, job)));
    match look.await {
        Err(Failure::Refused(Refusal::Retired(job))) => archived(api, job).await.map(in_archive),
        looked => Ok(looked?),
    }
}

pub async fn archived(api: &Api, job: JobId) -> Result<JobDetail, ApiError> {
    let found = archive::read_pages(&api.nats.pages_on(archive::shelf_of(job)).await?).remove(&job);
    let reason = "it finished longer ago than keep_history, or a restore has lost it";
    Ok(found.ok_or_else(|| Refusal::Unknown(format!("there is no record of job {job}: {reason}")))?)
}

pub async fn submit(State(api): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> ApiResult<JobView> {
    Ok(Json(accept(&api, &caller, parse_json(&body)?).await?))
}

pub async fn accept(api: &Api, caller: &Caller, submission: Submission) -> Result<JobView, ApiError> {
    let user = caller.submitter(submission.user.as_deref())?;
    change(api, caller.clone(), move |scheduler| scheduler.submit(&user, submission)).await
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
    let look = move |stored: &mut Stored, job| {
        let detail = stored.scheduler.state().job_detail(job);
        let should_wait = query.after == Some(detail.job.revision) && !detail.job.state.is_finished();
        (should_wait.then(|| stored.watch(job)), detail)
    };
    let (change, mut detail) = look_up(&api, reference, look, |detail| (None, detail)).await?;
    if let Some(mut change) = change {
        let _ = tokio::time::timeout(LONGEST_WATCH, change.changed()).await;
        let look = |stored: &mut Stored, job| stored.scheduler.state().job_detail(job);
        detail = look_up(&api, detail.job.id.to_string(), look, |detail| detail).await?;
    }
    if !caller.may_act_as(&detail.job.user) {
        (detail.command, detail.directory, detail.trial_command) = (None, None, None);
    }
    Ok(Json(detail))
}

pub async fn why(State(api): Shared, Path(reference): Path<String>) -> ApiResult<Explanation> {
    let explain = |stored: &mut Stored, job| stored.scheduler.explain(job);
    Ok(Json(look_up(&api, reference, explain, |detail| neap_scheduler::explain_finished(&detail.job)).await?))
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
    check_not_stray(&api, job.clone()).await?;
    control(&api, caller, job, Scheduler::resume).await.map(Json)
}

/// A restore pauses a job that may have started since the backup. It must not be resumed beside itself.
pub async fn check_not_stray(api: &Api, reference: String) -> Result<(), ApiError> {
    let check = api.engine.read(move |stored| {
        let job = stored.scheduler.state().find_job(&reference)?;
        let advice =
            |node| format!("job {job} is still running on {node}, and would run twice; let it end, then cancel it");
        stored.fleet.stray_of(job).map_or(Ok(()), |node| Err(Refusal::Conflict(advice(node))))
    });
    Ok(check.await?)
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

pub async fn update(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
    body: Bytes,
) -> ApiResult<JobView> {
    let update: Update = parse_json(&body)?;
    control(&api, caller, job, move |scheduler, job| scheduler.update(job, &update)).await.map(Json)
}

pub async fn abort_update(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
) -> ApiResult<JobView> {
    control(&api, caller, job, Scheduler::abort_update).await.map(Json)
}

pub async fn forecast(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
    body: Bytes,
) -> ApiResult<Forecast> {
    let update: Update = parse_json(&body)?;
    let forecast = move |Stored { scheduler, .. }: &mut Stored| {
        scheduler.forecast(caller.own_job(scheduler.state(), &job)?, &update)
    };
    Ok(Json(api.engine.read(forecast).await?))
}

/// Acts on a job that the caller may control.
pub async fn control(
    api: &Api,
    caller: Caller,
    reference: String,
    act: impl FnOnce(&mut Scheduler, JobId) -> Result<(), Refusal> + Send + 'static,
) -> Result<JobView, ApiError> {
    change(api, caller.clone(), move |scheduler| {
        let job = caller.own_job(scheduler.state(), &reference)?;
        act(scheduler, job).map(|()| job)
    })
    .await
}

async fn change(
    api: &Api,
    Caller { user, key, .. }: Caller,
    act: impl FnOnce(&mut Scheduler) -> Result<JobId, Refusal> + Send + 'static,
) -> Result<JobView, ApiError> {
    let change = api.engine.change(
        move |scheduler, _| match key {
            Some(key) => scheduler.once(&user, &key.text, key.request, act),
            None => act(scheduler),
        },
        |stored, job| {
            let state = stored.scheduler.state();
            Ok((job, state.find_job(&job.to_string()).ok().map(|job| state.job_view(job))))
        },
    );
    match change.await? {
        (_, Some(view)) => Ok(view),
        // A key can outlast its job's time in memory.
        (job, None) => Ok(archived(api, job).await?.job),
    }
}
