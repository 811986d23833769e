//! Changing jobs.

use std::collections::BTreeSet;

use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::{Extension, Json};
use neap_protocol::api::{ErrorCode, Forecast, JobFilter, JobView, Requeue, Update};
use neap_scheduler::{AuditEvent, Leeway, Listing, Refusal, Scheduler, view};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::job::{JobSpec, Work};
use neap_spec::request::RangeRequest;
use neap_spec::text::counted;

use super::access::{AuthorisedJob, Caller};
use super::body::{JsonBody, OptionalJsonBody};
use super::error::{ApiError, ApiResult};
use super::jobs::archived;
use super::submissions::resolve_dependencies;
use super::{Api, Shared};
use crate::engine::{Committed, Failure};

/// A caller, and the job that they are authorised for.
pub struct Grant {
    pub caller: Caller,
    pub job: JobId,
}

impl<S: Sync> FromRequestParts<S> for Grant {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let found = head.extensions.remove::<Caller>().zip(head.extensions.remove::<AuthorisedJob>());
        let unguarded = || ApiError::new(ErrorCode::Internal, "this route has no rule for its job");
        found.map(|(caller, AuthorisedJob(job))| Self { caller, job }).ok_or_else(unguarded)
    }
}

pub async fn cancel(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    let user = grant.caller.user.clone();
    control(&api, grant, "cancel", move |scheduler, job| scheduler.cancel_as(job, &user)).await
}

/// Cancels all matching jobs, or none if any is refused. A filter without users matches only the caller's jobs.
pub async fn cancel_matching(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    JsonBody(mut filter): JsonBody<JobFilter>,
) -> ApiResult<Vec<JobView>> {
    if filter == JobFilter::default() {
        return Err(ApiError::invalid(
            "an empty filter is taken for a mistake; to cancel all of your jobs, give your `user`",
        ));
    }
    filter.check().map_err(ApiError::invalid)?;
    if filter.user.is_empty() {
        filter.user.push(caller.user.clone());
    }
    let cancel = move |scheduler: &mut Scheduler, _: &_| {
        let (state, listing) = (scheduler.state(), Listing { filter, ..Listing::default() });
        caller.require_live_job(state, "cancel")?;
        let jobs: Vec<JobView> = view::list_jobs(state, &listing).collect();
        jobs.iter().try_for_each(|job| caller.require_control(state, job.id))?;
        jobs.iter().try_for_each(|job| scheduler.cancel_as(job.id, &caller.user))?;
        let submitted: BTreeSet<JobId> = jobs.iter().map(|job| job.element.map_or(job.id, |each| each.array)).collect();
        submitted.into_iter().for_each(|job| record(scheduler, caller.audit_event("cancel", ""), job));
        Ok(jobs)
    };
    let views = |committed: &mut Committed, jobs: Vec<JobView>| {
        let state = committed.scheduler.state();
        Ok(jobs
            .into_iter()
            .map(|job| if state.has_job(job.id) { view::job_view(state, job.id) } else { job })
            .collect())
    };
    Ok(Json(api.engine.change(cancel, views).await?))
}

pub async fn pause(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    control(&api, grant, "pause", Scheduler::pause).await
}

pub async fn pause_later(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    control(&api, grant, "pause", Scheduler::pause_later).await
}

pub async fn requeue(
    State(api): Shared,
    grant: Grant,
    OptionalJsonBody(Requeue { paused }): OptionalJsonBody<Requeue>,
) -> ApiResult<JobView> {
    control(&api, grant, "requeue", move |scheduler, job| scheduler.requeue(job, paused)).await
}

pub async fn resume(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    // A restore pauses jobs that may have started since the backup. One that is still running must not start twice.
    let job = grant.job;
    let advice = move |(job, node): (JobId, &NodeName)| {
        format!("job {job} is still running on {node}, and would run twice; let it end, then cancel it")
    };
    let find = move |committed: &mut Committed| {
        let state = committed.scheduler.state();
        let is_element = |each| state.has_job(each) && state.spec(each).element.is_some_and(|own| own.array == job);
        Ok(committed.agents.strays().find(|&(each, _)| each == job || is_element(each)).map(advice))
    };
    if let Some(advice) = api.engine.read(find).await? {
        return Err(Refusal::Conflict(advice).into());
    }
    control(&api, grant, "resume", Scheduler::resume).await
}

pub async fn expedite(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
) -> ApiResult<JobView> {
    set_expedited(&api, caller, job, true).await
}

pub async fn undo_expedite(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(job): Path<String>,
) -> ApiResult<JobView> {
    set_expedited(&api, caller, job, false).await
}

async fn set_expedited(api: &Api, caller: Caller, reference: String, is_wanted: bool) -> ApiResult<JobView> {
    let act = move |scheduler: &mut Scheduler| {
        let job = scheduler.state().find_job(&reference)?;
        scheduler.expedite(job, is_wanted).map(|()| job)
    };
    Ok(Json(change(api, caller, if is_wanted { "expedite" } else { "undo-expedite" }, act).await??))
}

pub async fn scale(State(api): Shared, grant: Grant, JsonBody(range): JsonBody<RangeRequest>) -> ApiResult<JobView> {
    control(&api, grant, "scale", move |scheduler, job| scheduler.scale(job, range)).await
}

pub async fn update(State(api): Shared, grant: Grant, JsonBody(mut update): JsonBody<Update>) -> ApiResult<JobView> {
    let Caller { user, is_administrator, .. } = grant.caller.clone();
    let archived = resolve_dependencies(&api, &mut update.request).await?;
    let act = move |scheduler: &mut Scheduler, job| {
        if let Work::Training { .. } = scheduler.state().spec(job).work {
            let leeway = if is_administrator { Leeway::MayDelayOthers } else { Leeway::KeepPromises };
            return scheduler.amend_after(job, &update, leeway, &archived);
        }
        withhold_from_others(&mut update, scheduler, job, &user);
        scheduler.update(job, &update)
    };
    control(&api, grant, "update", act).await
}

pub async fn abort_update(State(api): Shared, grant: Grant) -> ApiResult<JobView> {
    control(&api, grant, "abort-update", Scheduler::abort_update).await
}

pub async fn forecast(State(api): Shared, grant: Grant, JsonBody(mut update): JsonBody<Update>) -> ApiResult<Forecast> {
    let forecast = move |Committed { scheduler, .. }: &mut Committed| {
        let job = in_memory(scheduler, grant.job)?;
        withhold_from_others(&mut update, scheduler, job, &grant.caller.user);
        scheduler.forecast(job, &update)
    };
    Ok(Json(api.engine.read(forecast).await?))
}

/// Drops the caller's environment if they do not own the job, since its owner must not see an administrator's secrets.
fn withhold_from_others(update: &mut Update, scheduler: &Scheduler, job: JobId, caller: &str) {
    if *scheduler.state().spec(job).association.user != *caller {
        update.caller = None;
        if update.request.environment.take().is_some() {
            (update.request.directory, update.request.umask) = (None, None);
        }
    }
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
    Ok(Json(change(api, caller, action, act).await??))
}

fn record(scheduler: &mut Scheduler, event: AuditEvent, job: JobId) {
    let JobSpec { name, association, terms, .. } = scheduler.state().spec(job);
    let work = &terms.work;
    let detail = match work {
        Work::Inference(range) => format!("{name}, {} to {}", range.min, counted(range.max, "replica")),
        Work::Training { .. } => name.to_string(),
    };
    scheduler.record(AuditEvent { job: Some((job, association.clone())), detail, ..event });
}

/// Changes a job, honouring the idempotency key and recording an audit event. The inner error is the scheduler's
/// refusal.
pub async fn change(
    api: &Api,
    caller: Caller,
    action: &str,
    act: impl FnOnce(&mut Scheduler) -> Result<JobId, Refusal> + Send + 'static,
) -> Result<Result<JobView, Refusal>, ApiError> {
    let event = caller.audit_event(action, "");
    let asker = caller.clone();
    let recorded = move |scheduler: &mut Scheduler| {
        asker.require_live_job(scheduler.state(), &event.action)?;
        act(scheduler).inspect(|&job| record(scheduler, event, job))
    };
    let change = api.engine.change(
        move |scheduler, _| match caller.key {
            Some(key) => scheduler.once(&caller.user, &key.text, key.request, recorded),
            None => recorded(scheduler),
        },
        |Committed { scheduler, .. }, job| {
            Ok((job, in_memory(scheduler, job).ok().map(|job| view::job_view(scheduler.state(), job))))
        },
    );
    Ok(match change.await {
        Ok((_, Some(view))) => Ok(view),
        // An idempotency key can outlast its job's time in memory.
        Ok((job, None)) => Ok(archived(api, job).await?.job),
        Err(Failure::Refused(refusal)) => Err(refusal),
        Err(failure) => return Err(failure.into()),
    })
}
