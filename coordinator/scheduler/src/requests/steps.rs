//! Records a job's steps. The shims count their room, so nothing here decides where one runs.

use neap_protocol::api::{Share, StepEnd, StepRequest};
use neap_spec::ids::{JobId, NodeName};

use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::state::{Event, Step};
use crate::view::{client_of, step_site};

/// Records a step on these nodes of the job's `attempt`, and returns its id.
pub fn start_step(
    decider: &mut Decider,
    job: JobId,
    attempt: u32,
    request: &StepRequest,
    nodes: Vec<NodeName>,
) -> Result<u32, Refusal> {
    let state = decider.state();
    if step_site(state, job, request.client)?.attempt != attempt {
        return Err(Refusal::Conflict(format!("job {job} has been started again, perhaps on other nodes")));
    }
    let sum = |amount: fn(&Share) -> u32| request.shares.iter().map(amount).fold(0, u32::saturating_add);
    let id = state.jobs()[&job].timeline.steps.back().map_or(0, |last| last.id.saturating_add(1));
    let step = Step {
        id,
        name: request.name.clone(),
        attempt,
        client: client_of(request.client),
        nodes,
        total: Share {
            processes: sum(|each| each.processes),
            cores: sum(|each| each.cores),
            gpus: sum(|each| each.gpus),
        },
        started_at: state.wall_time(),
        end: None,
    };
    decider.emit(Event::StepStarted { job, step });
    Ok(id)
}

/// Records a step's end, unless its exit code is known, or its job has finished and so may not change.
pub fn end_step(decider: &mut Decider, job: JobId, step: u32, end: StepEnd) {
    let owner = decider.state().jobs().get(&job).filter(|job| !job.is_finished());
    let found = owner.and_then(|job| job.timeline.steps.iter().rfind(|each| each.id == step));
    if found.is_some_and(|step| step.end.is_none_or(|(_, known)| known.exit_code.is_none() && known != end)) {
        decider.emit(Event::StepEnded { job, step, end });
    }
}
