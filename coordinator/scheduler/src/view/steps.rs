//! A job's steps, and the tasks in which one can start.

use std::time::Duration;

use neap_protocol::api::{StepView, TaskView};
use neap_protocol::tunnel::Fingerprint;
use neap_spec::ids::{JobId, NodeName};

use super::jobs::task_view;
use crate::refusal::Refusal;
use crate::state::{Job, Phase, State, Step, TaskPhase};

/// A running job, as the start of a step needs it.
pub struct StepSite {
    pub owner: String,
    pub attempt: u32,
    pub grace: Duration,
    /// The tasks that have not ended, by rank.
    pub tasks: Vec<TaskView>,
    /// The steps that are not known to have ended.
    pub running: Vec<(u32, Vec<NodeName>)>,
    /// The one of those that the caller's key has started.
    pub own: Option<u32>,
}

pub fn step_site(state: &State, id: JobId, client: Fingerprint) -> Result<StepSite, Refusal> {
    let job = state.jobs().get(&id).ok_or(Refusal::Retired(id))?;
    let problem = match job.phase {
        _ if job.is_inference() => Some("is a model; enter a replica with `neap exec`".to_owned()),
        _ if job.elements.is_some() => Some(format!("is an array; name one of its elements, like {id}_INDEX")),
        Phase::Started => None,
        _ => Some(format!("is {}, and only a running job can start a step", state.job_state(job))),
    };
    if let Some(problem) = problem {
        return Err(Refusal::Conflict(format!("job {id} {problem}")));
    }
    let mut tasks: Vec<TaskView> = state.tasks_of(job).map(|task| task_view(state, task)).collect();
    tasks.sort_by_key(|task| task.index);
    let running = || job.timeline.steps.iter().filter(|step| step.end.is_none());
    Ok(StepSite {
        owner: job.association().user.to_string(),
        attempt: job.attempt,
        grace: job.spec.grace,
        tasks,
        running: running().map(|step| (step.id, step.nodes.clone())).collect(),
        own: running().find(|step| step.client == client_of(client)).map(|step| step.id),
    })
}

/// The started tasks of a job, or of an array's elements.
pub fn tasks_to_signal(state: &State, id: JobId) -> Result<Vec<TaskView>, Refusal> {
    let job = state.jobs().get(&id).ok_or(Refusal::Retired(id))?;
    let tasks = state.elements_of(job).chain([&**job]).flat_map(|job| state.tasks_of(job));
    let started = tasks.filter(|task| !matches!(task.phase, TaskPhase::Planned(_)));
    let started: Vec<TaskView> = started.map(|task| task_view(state, task)).collect();
    if started.is_empty() {
        let shown = state.job_state(job);
        return Err(Refusal::Conflict(format!("job {id} is {shown}, and only a running job can get a signal")));
    }
    Ok(started)
}

pub fn client_of(Fingerprint(key): Fingerprint) -> u64 {
    key[..8].iter().fold(0, |start, &byte| start << 8 | u64::from(byte))
}

pub fn step_views(job: &Job) -> Vec<StepView> {
    let view = |step: &Step| StepView {
        id: step.id,
        name: step.name.clone(),
        attempt: step.attempt,
        nodes: step.nodes.clone(),
        processes: step.total.processes,
        cores: step.total.cores,
        gpus: step.total.gpus,
        started_at: step.started_at.rfc3339(),
        finished_at: step.end.map(|(at, _)| at.rfc3339()),
        exit_code: step.end.and_then(|(_, end)| end.exit_code),
        signal: step.end.and_then(|(_, end)| end.signal),
    };
    job.timeline.steps.iter().map(view).collect()
}
