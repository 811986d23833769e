//! New jobs: submitting, trying, and running again.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use neap_protocol::api::{DryRun, JobView, Rerun};
use neap_scheduler::{Refusal, Scheduler};
use neap_service::token;
use neap_spec::environment;
use neap_spec::ids::JobId;
use neap_spec::request::{JobName, JobRequest};
use neap_spec::states::JobState;

use super::access::Caller;
use super::body::{JsonBody, OptionalJsonBody};
use super::control::change;
use super::error::{ApiError, ApiResult};
use super::{Api, Shared, jobs};
use crate::archive;

pub type FinalStates = BTreeMap<JobId, JobState>;

pub async fn submit(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<JobRequest>,
) -> ApiResult<JobView> {
    Ok(Json(accept(&api, caller, request).await?))
}

pub async fn accept(api: &Api, caller: Caller, mut request: JobRequest) -> Result<JobView, ApiError> {
    let user = caller.on_behalf_of(request.user.as_deref(), "submit as another user")?;
    // The job's owner can read its environment.
    if let Some(variables) = request.environment.as_mut().filter(|_| user != caller.user) {
        variables.retain(|(name, _)| name.0 != token::VARIABLE.as_bytes());
    }
    loop {
        let archived = resolve_dependencies(api, &mut request).await?;
        let (user, asked) = (user.clone(), request.clone());
        let submit = move |scheduler: &mut Scheduler| scheduler.submit_after(&user, asked, &archived);
        match change(api, caller.clone(), "submit", submit).await? {
            // A dependency has been archived since it was looked up.
            Err(Refusal::Retired(_)) => {}
            answer => return Ok(answer?),
        }
    }
}

/// Replaces each dependency's name by its id, and returns the final states of those that are in the archive.
pub async fn resolve_dependencies(api: &Api, request: &mut JobRequest) -> Result<FinalStates, ApiError> {
    neap_scheduler::check_dependencies(request)?;
    let mut archived = FinalStates::new();
    for name in request.dependency_lists().into_iter().flatten() {
        let look = jobs::look_up(api, name.to_string(), |_, job| (job, None), |old| (old.job.id, Some(old.job.state)));
        let (job, ending) = look.await?;
        archived.extend(ending.map(|ending| (job, ending)));
        *name = JobName::Id(job);
    }
    Ok(archived)
}

pub async fn dry_run(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    JsonBody(mut request): JsonBody<JobRequest>,
) -> ApiResult<DryRun> {
    let user = caller.on_behalf_of(request.user.as_deref(), "submit as another user")?;
    let archived = resolve_dependencies(&api, &mut request).await?;
    Ok(Json(api.on_scheduler_copy(|copy| copy.try_submission(&user, request, &archived)).await??))
}

/// Checks the caller's rights itself, since a route's guard does not look for a job in the archive.
pub async fn rerun(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
    OptionalJsonBody(mut asked): OptionalJsonBody<Rerun>,
) -> ApiResult<JobView> {
    let detail = jobs::detail(&api, reference).await?;
    let (id, user) = (detail.job.id, detail.job.user.clone());
    caller.require_owner(id, &user)?;
    let array_or_self = detail.job.element.map_or(id, |element| element.array);
    let in_memory = api.engine.read_state(move |state| {
        let job = [id, array_or_self].into_iter().find(|&job| state.has_job(job));
        Ok(job.map(|job| neap_scheduler::stored_request(state, job)))
    });
    let stored = match in_memory.await? {
        Some(stored) => Some(stored),
        None => archive::find_request(&api.nats, array_or_self).await?,
    };
    let lost = || Refusal::Conflict(format!("the archive does not have job {id}'s environment; submit it anew"));
    let mut stored = stored.ok_or_else(lost)?;
    // The job's owner can read its environment.
    if let Some(surroundings) = asked.caller.as_mut().filter(|_| user != caller.user) {
        surroundings.environment = environment::cleaned(&surroundings.environment);
    }
    let submit = move |scheduler: &mut Scheduler| {
        neap_scheduler::guess_defaults(scheduler.state(), &mut stored);
        scheduler.submit(&user, stored.rerun(&detail, asked)?)
    };
    Ok(Json(change(&api, caller, "rerun", submit).await??))
}
