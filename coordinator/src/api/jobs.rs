//! `/v1/jobs`.

use std::time::Duration;

use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::{Extension, Json};
use bytes::Bytes;
use neap_common::api::{DryRun, Explanation, Forecast, JobDetail, JobView, RangeRequest, Submission, Update};
use neap_common::ids::{JobId, NodeName};
use neap_common::job::{JobSpec, Work};
use neap_common::text::counted;
use neap_common::token;
use neap_scheduler::{Act, Refusal, Scheduler};
use serde::Deserialize;

use super::access::{Allowed, Caller};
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
        let _turn = api.archive_readers.acquire().await;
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
    Ok(Json(accept(&api, caller, parse_json(&body)?).await?))
}

pub async fn dry_run(State(api): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> ApiResult<DryRun> {
    let submission: Submission = parse_json(&body)?;
    let user = caller.on_behalf_of(submission.user.as_deref(), "submit as another user")?;
    Ok(Json(api.on_a_copy(|copy| copy.try_submission(&user, submission)).await??))
}

pub async fn accept(api: &Api, caller: Caller, mut submission: Submission) -> Result<JobView, ApiError> {
    let user = caller.on_behalf_of(submission.user.as_deref(), "submit as another user")?;
    // The job's owner can read its environment.
    if let Some(variables) = submission.environment.as_mut().filter(|_| user != caller.user) {
        variables.retain(|(name, _)| name.0 != token::VARIABLE.as_bytes());
    }
    change(api, caller, "submit", move |scheduler| scheduler.submit(&user, submission)).await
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

/// A caller, and the job that they were allowed.
pub struct Grant {
    caller: Caller,
    job: JobId,
}

impl<S: Sync> FromRequestParts<S> for Grant {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let found = head.extensions.remove::<Caller>().zip(head.extensions.remove::<Allowed>());
        let unguarded = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "this route has no rule for its job");
        found.map(|(caller, Allowed(job))| Self { caller, job }).ok_or_else(unguarded)
    }
}

pub async fn cancel(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    control(&api, grant, "cancel", Scheduler::cancel).await
}

pub async fn pause(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    control(&api, grant, "pause", Scheduler::pause).await
}

pub async fn resume(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    // A restore pauses a job that may have started since the backup. It must not be resumed beside itself.
    let job = grant.job;
    let advice = move |node: &NodeName| {
        format!("job {job} is still running on {node}, and would run twice; let it end, then cancel it")
    };
    if let Some(advice) = api.engine.read(move |stored| Ok(stored.fleet.stray_of(job).map(advice))).await? {
        return Err(Refusal::Conflict(advice).into());
    }
    control(&api, grant, "resume", Scheduler::resume).await
}

pub async fn scale(State(api): Shared, grant: Grant, body: Bytes) -> ApiResult<JobView> {
    let range: RangeRequest = parse_json(&body)?;
    control(&api, grant, "scale", move |scheduler, job| scheduler.scale(job, range)).await
}

pub async fn update(State(api): Shared, grant: Grant, body: Bytes) -> ApiResult<JobView> {
    let (mut update, user): (Update, _) = (parse_json(&body)?, grant.caller.user.clone());
    let act = move |scheduler: &mut Scheduler, job| {
        // It goes on running as its owner, who must not be handed an administrator's secrets.
        if *scheduler.state().spec(job).association.user != user {
            (update.environment, update.directory, update.umask) = (None, None, None);
        }
        scheduler.update(job, &update)
    };
    control(&api, grant, "update", act).await
}

pub async fn abort_update(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    control(&api, grant, "abort-update", Scheduler::abort_update).await
}

pub async fn forecast(State(api): Shared, Grant { job, .. }: Grant, body: Bytes) -> ApiResult<Forecast> {
    let update: Update = parse_json(&body)?;
    let forecast = move |Stored { scheduler, .. }: &mut Stored| scheduler.forecast(in_memory(scheduler, job)?, &update);
    Ok(Json(api.engine.read(forecast).await?))
}

fn in_memory(scheduler: &Scheduler, job: JobId) -> Result<JobId, Refusal> {
    scheduler.state().find_job(&job.to_string())
}

pub async fn control(
    api: &Api,
    Grant { caller, job }: Grant,
    action: &str,
    act: impl FnOnce(&mut Scheduler, JobId) -> Result<(), Refusal> + Send + 'static,
) -> ApiResult<JobView> {
    let act = move |scheduler: &mut Scheduler| act(scheduler, in_memory(scheduler, job)?).map(|()| job);
    change(api, caller, action, act).await.map(Json)
}

async fn change(
    api: &Api,
    caller: Caller,
    action: &str,
    act: impl FnOnce(&mut Scheduler) -> Result<JobId, Refusal> + Send + 'static,
) -> Result<JobView, ApiError> {
    let record = caller.did(action, "");
    let recorded = move |scheduler: &mut Scheduler| {
        let job = act(scheduler)?;
        let JobSpec { name, association, work, .. } = scheduler.state().spec(job);
        let detail = match work {
            Work::Inference(range) => format!("{name}, {} to {}", range.min, counted(range.max, "replica")),
            Work::Training { .. } => name.clone(),
        };
        scheduler.record(Act { job: Some((job, association.clone())), detail, ..record });
        Ok(job)
    };
    let change = api.engine.change(
        move |scheduler, _| match caller.key {
            Some(key) => scheduler.once(&caller.user, &key.text, key.request, recorded),
            None => recorded(scheduler),
        },
        |Stored { scheduler, .. }, job| {
            Ok((job, in_memory(scheduler, job).ok().map(|job| scheduler.state().job_view(job))))
        },
    );
    match change.await? {
        (_, Some(view)) => Ok(view),
        // A key can outlast its job's time in memory.
        (job, None) => Ok(archived(api, job).await?.job),
    }
}
