//! Reading one job, from memory or from the archive.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use neap_protocol::api::{Explanation, JobDetail};
use neap_scheduler::{Refusal, find_element};
use neap_spec::array::Element;
use neap_spec::ids::JobId;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Caller;
use super::error::{ApiError, ApiResult};
use super::{Api, Shared};
use crate::archive;
use crate::engine::{Committed, Failure};

const WATCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Finds a job in memory, or else in the archive, and passes it to the matching function.
pub async fn look_up<R: Send + 'static>(
    api: &Api,
    reference: String,
    in_memory: impl FnOnce(&mut Committed, JobId) -> R + Send + 'static,
    in_archive: impl FnOnce(JobDetail) -> R,
) -> Result<R, ApiError> {
    let element = Element::parse(&reference);
    let look = api
        .engine
        .read(move |committed| committed.scheduler.state().find_job(&reference).map(|job| in_memory(committed, job)));
    let mut detail = match look.await {
        Err(Failure::Refused(Refusal::Retired(job))) => archived(api, job).await?,
        looked => return Ok(looked?),
    };
    if let Some(element) = element.filter(|element| element.array == detail.job.id) {
        let array = detail.job.array.and_then(|array| array.indices.parse().ok());
        detail = archived(api, find_element(array.as_ref(), element)?).await?;
    }
    Ok(in_archive(detail))
}

pub async fn detail(api: &Api, reference: String) -> Result<JobDetail, ApiError> {
    look_up(api, reference, |committed, job| committed.job_detail(job), |detail| detail).await
}

pub async fn archived(api: &Api, job: JobId) -> Result<JobDetail, ApiError> {
    let found = archive::read_pages(&api.nats.pages_in(archive::bucket_of(job)).await?).remove(&job);
    let reason = "it finished longer ago than keep_history, or a restore has lost it";
    Ok(found.ok_or_else(|| Refusal::Unknown(format!("there is no record of job {job}: {reason}")))?)
}

#[derive(Deserialize, JsonSchema)]
pub struct ShowQuery {
    /// If the job's revision equals this, wait up to 10 s for it to change.
    after: Option<u64>,
}

pub async fn show(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
    Query(query): Query<ShowQuery>,
) -> ApiResult<JobDetail> {
    let seen_by = |caller: Caller| {
        move |committed: &mut Committed, job| {
            let state = committed.scheduler.state();
            let mut detail = committed.job_detail(job);
            detail.may_control =
                !detail.job.state.is_finished() && caller.oversees(state.policy(), &state.spec(job).association);
            let should_wait = query.after == Some(detail.job.revision) && !detail.job.state.is_finished();
            (should_wait.then(|| committed.watch(job)), detail)
        }
    };
    let (change, mut detail) = look_up(&api, reference, seen_by(caller.clone()), |detail| (None, detail)).await?;
    if let Some(mut change) = change {
        let _ = tokio::time::timeout(WATCH_TIMEOUT, change.changed()).await;
        detail = look_up(&api, detail.job.id.to_string(), seen_by(caller.clone()), |detail| (None, detail)).await?.1;
    }
    if !caller.may_act_as(&detail.job.user) {
        (detail.command, detail.directory, detail.trial_command, detail.output, detail.error) = Default::default();
        (detail.image, detail.image_digest) = (None, None);
    } else if let Some(element) = detail.job.element.filter(|_| detail.command.as_ref().is_some_and(Vec::is_empty))
        && let Ok(array) = self::detail(&api, element.array.to_string()).await
    {
        (detail.command, detail.directory) = (array.command, array.directory);
        (detail.output, detail.error) = (array.output, array.error);
        (detail.image, detail.image_digest) = (array.image, array.image_digest);
    }
    Ok(Json(detail))
}

pub async fn why(State(api): Shared, Path(reference): Path<String>) -> ApiResult<Explanation> {
    let explain = |committed: &mut Committed, job| committed.scheduler.explain(job);
    Ok(Json(look_up(&api, reference, explain, |detail| neap_scheduler::explain_finished(&detail.job)).await?))
}
