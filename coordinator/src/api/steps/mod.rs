//! `/v1/jobs/{job}/steps`: finds room for a step in its job, records it, and has the shims start its daemons.

mod choice;
mod queue;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Path, State};
use futures_util::future::join_all;
use neap_protocol::api::{
    ErrorCode, JobView, StepEnd, StepGrant, StepNode, StepReply, StepRequest, TaskState, TaskView,
};
use neap_protocol::step::{Call, Daemon, Room, Start};
use neap_scheduler::view::{self, StepSite};
use neap_scheduler::{Refusal, Scheduler};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::image::ImageOptions;
pub use queue::Queues;
use queue::Rooms;

use super::body::JsonBody;
use super::control::Grant;
use super::error::{ApiError, ApiResult};
use super::tasks::call_shim;
use super::{Api, Shared};

/// How long a request waits for room.
const WAIT: Duration = Duration::from_secs(3);
/// The first pause between tries. Room can come without a step's end being reported, as when a node becomes ready.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

pub async fn start(State(api): Shared, grant: Grant, JsonBody(request): JsonBody<StepRequest>) -> ApiResult<StepReply> {
    request.image.iter().try_for_each(ImageOptions::check).map_err(ApiError::invalid)?;
    let (queue, request) = (api.step_queues.of(grant.job), Arc::new(request));
    let (deadline, mut pause) = (Instant::now() + WAIT, FIRST_PAUSE);
    loop {
        let mut step_ended = std::pin::pin!(queue.step_ended.notified());
        step_ended.as_mut().enable();
        let step = try_start(&api, &grant, &request, &mut *queue.turn.lock().await).await?;
        if step.is_some() || request.immediate || Instant::now() >= deadline {
            return Ok(Json(StepReply { step }));
        }
        let wait = pause.min(deadline.saturating_duration_since(Instant::now()));
        pause = if tokio::time::timeout(wait, step_ended).await.is_ok() { FIRST_PAUSE } else { 2 * pause };
    }
}

pub async fn end(
    State(api): Shared,
    Path((_, step)): Path<(String, u32)>,
    Grant { job, .. }: Grant,
    JsonBody(end): JsonBody<StepEnd>,
) -> ApiResult<JobView> {
    record_ends(&api, job, vec![step], end).await?;
    api.step_queues.of(job).step_ended.notify_waiters();
    let view = api.engine.read_state(move |state| Ok(view::job_view(state, state.find_job(&job.to_string())?)));
    Ok(Json(view.await?))
}

/// Returns `None` if the step must wait.
async fn try_start(
    api: &Api,
    &Grant { ref caller, job }: &Grant,
    request: &Arc<StepRequest>,
    rooms: &mut Rooms,
) -> Result<Option<StepGrant>, ApiError> {
    let (client, asker) = (request.client, caller.clone());
    let site = api.engine.read_state(move |state| {
        view::step_site(state, job, client)
            .and_then(|site| asker.require_live_job(state, "start a step").map(|()| site))
    });
    let site = site.await?;
    // A step carries its client's environment into the job, where the owner could read an administrator's secrets.
    if site.owner != caller.user {
        let message = format!("only {} may start a step in job {job}; enter the job with `neap exec`", site.owner);
        return Err(Refusal::Forbidden(message).into());
    }
    let candidates = choice::candidates(job, &site.tasks, request).map_err(Refusal::Conflict)?;
    let (id, tasks): (u32, Vec<&TaskView>) = match site.running.iter().find(|(id, _)| Some(*id) == site.own) {
        Some((id, nodes)) => (*id, site.tasks.iter().filter(|task| nodes.contains(&task.node)).collect()),
        None => {
            let Some(tasks) = find_room(api, job, &site, &candidates, request, rooms).await? else { return Ok(None) };
            let (request, attempt) = (request.clone(), site.attempt);
            let nodes = tasks.iter().map(|task| task.node.clone()).collect();
            let record = move |scheduler: &mut Scheduler, _: &_| scheduler.start_step(job, attempt, &request, nodes);
            (api.engine.change(record, |_, id| Ok(id)).await?, tasks)
        }
    };
    rooms.forget();
    match start_daemons(api, id, &tasks, request).await {
        Ok(nodes) => Ok(Some(StepGrant { id, nodes, grace_ms: site.grace.as_millis() as u64 })),
        // The client asks again once the agent is back, and gets the daemons that have started.
        Err(error) if error.code == ErrorCode::NodeUnreachable => Err(error),
        Err(error) => {
            join_all(tasks.iter().map(|task| call_shim::<()>(api, task, Call::Abort { step: id }))).await;
            record_ends(api, job, vec![id], StepEnd::default()).await?;
            Err(error)
        }
    }
}

async fn find_room<'a>(
    api: &Api,
    job: JobId,
    site: &StepSite,
    candidates: &[&'a TaskView],
    request: &StepRequest,
    rooms: &mut Rooms,
) -> Result<Option<Vec<&'a TaskView>>, ApiError> {
    let stale: Vec<&TaskView> = candidates.iter().copied().filter(|task| !rooms.is_fresh(task.id)).collect();
    let answers = join_all(stale.iter().map(|task| call_shim::<Room>(api, task, Call::Room))).await;
    for (task, answer) in stale.iter().zip(answers) {
        match answer {
            Err(error) if error.code == ErrorCode::NodeFailed && task.state == TaskState::Running => return Err(error),
            answer => rooms.set(task.id, answer.ok()),
        }
    }
    let known: Vec<Option<Room>> = candidates.iter().map(|task| rooms.get(task.id)).collect();
    record_ends(api, job, vanished(site, candidates, &known), StepEnd::default()).await?;
    let lacks_images = |room: &Option<Room>| room.as_ref().is_some_and(|room| !room.runs_images);
    if request.image.is_some() && known.iter().any(lacks_images) {
        return Err(
            Refusal::Conflict(format!("job {job} was started by a neap that runs no images; submit it again")).into()
        );
    }
    let could_fit = |at: usize, share| known[at].as_ref().is_none_or(|room| room.could_hold(share));
    if choice::choose(candidates, request, could_fit).is_none() {
        return Err(Refusal::Conflict(choice::too_large(job, request, &known)).into());
    }
    // A node that is still starting is waited for, so that the choice does not depend on which one was quicker.
    let is_starting = |at: usize| candidates[at].state == TaskState::Starting;
    let fits =
        |at: usize, share| known[at].as_ref().map_or(is_starting(at), |room| room.can_hold(share, request.overlap));
    let chosen =
        choice::choose(candidates, request, fits).filter(|chosen| chosen.iter().all(|&at| known[at].is_some()));
    Ok(chosen.map(|chosen| chosen.into_iter().map(|at| candidates[at]).collect()))
}

/// The steps that are gone from all of their nodes, though no end is recorded. Their clients may have been killed.
fn vanished(site: &StepSite, tasks: &[&TaskView], rooms: &[Option<Room>]) -> Vec<u32> {
    let room_on = |node: &NodeName| tasks.iter().zip(rooms).find(|(task, _)| task.node == *node)?.1.as_ref();
    let mut ids = Vec::new();
    for (id, nodes) in &site.running {
        if nodes.iter().all(|node| room_on(node).is_some_and(|room| !room.steps.contains(id))) {
            ids.push(*id);
        }
    }
    ids
}

async fn start_daemons(
    api: &Api,
    step: u32,
    tasks: &[&TaskView],
    request: &StepRequest,
) -> Result<Vec<StepNode>, ApiError> {
    let &StepRequest { overlap, client, .. } = request;
    let starts = tasks.iter().zip(&request.shares).map(|(task, &share)| {
        let (address, image) = (task.address.clone(), request.image.clone());
        call_shim::<Daemon>(api, task, Call::Start(Start { step, share, overlap, client, address, image }))
    });
    let daemons = join_all(starts.collect::<Vec<_>>()).await;
    let nodes = tasks.iter().zip(daemons).map(|(task, daemon)| {
        let Daemon { port, key, gpus } = daemon?;
        Ok(StepNode { node: task.node.clone(), rank: task.index, address: task.address.clone(), port, key, gpus })
    });
    nodes.collect()
}

async fn record_ends(api: &Api, job: JobId, steps: Vec<u32>, end: StepEnd) -> Result<(), ApiError> {
    if steps.is_empty() {
        return Ok(());
    }
    let record = move |scheduler: &mut Scheduler, _: &_| {
        steps.into_iter().for_each(|step| scheduler.end_step(job, step, end));
        Ok(())
    };
    Ok(api.engine.change(record, |_, ()| Ok(())).await?)
}
