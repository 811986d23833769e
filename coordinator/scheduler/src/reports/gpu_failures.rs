//! Stops the tasks on GPUs that have failed, and pauses a job that seems to cause the failures.

use std::time::Duration;

use neap_spec::exit::StopReason;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use crate::decider::Decider;
use crate::state::{AfterStop, Event, Job, NodeId, Outcome, Phase, State, Task};

/// If this many GPUs fail under a job, one after another within `FAULT_WINDOW`, the job is the likely cause.
const FAULTS_TO_BLAME_JOB: usize = 3;
const FAULT_WINDOW: Duration = Duration::from_secs(3600);

/// Stops the node's tasks that have a failed GPU. Call it before handling the report's exits, so that a task which the
/// fault killed does not fail its job.
pub fn evacuate(decider: &mut Decider, node: NodeId) {
    if decider.state().nodes()[node].slots.iter().all(|slot| slot.failure().is_none()) {
        return;
    }
    let started = decider.state().tasks_on(node).filter(|task| task.is_occupying());
    for id in started.map(|task| task.id).collect::<Vec<TaskId>>() {
        let state = decider.state();
        let task = &state.tasks()[&id];
        let (job, Some(message)) = (&state.jobs()[&task.job], failure_under(state, task)) else { continue };
        let (own, origin, started) = (job.id, state.array_or_self(job).id, task.running_since.unwrap_or(state.now()));
        if job.is_inference() && task.is_promised() {
            decider.emit(Event::Evacuated { task: id, message: message.clone() });
        } else if job.is_training() && may_requeue(state, job) {
            let after_stop = AfterStop::Requeue { message: Some(message.clone()) };
            decider.emit(Event::Stopped { job: own, reason: StopReason::GpuFailed, after_stop });
        } else {
            continue;
        }
        // Faults under tasks that ran at the same time count once. They may have one cause, such as a switch.
        if decider.state().jobs()[&origin].gpu_faults.last().is_none_or(|&last| last <= started) {
            let since = Time(decider.state().now().0.saturating_sub(FAULT_WINDOW.as_millis() as u64));
            decider.emit(Event::GpuFailedUnder { job: origin, since });
        }
        pause_if_to_blame(decider, own, origin, &message);
    }
}

/// Pauses a job that would otherwise break every GPU in turn. Running elements and serving models are left alone.
fn pause_if_to_blame(decider: &mut Decider, own: JobId, origin: JobId, fault: &str) {
    let state = decider.state();
    let still_serves = state.replicas_of(&state.jobs()[&own]).any(|task| state.is_ready(task));
    if state.jobs()[&origin].gpu_faults.len() < FAULTS_TO_BLAME_JOB || still_serves {
        return;
    }
    let mut jobs = state.live_elements(origin, |element| matches!(element.phase, Phase::Waiting | Phase::Gated));
    jobs.retain(|&job| job != own);
    jobs.push(own);
    let message = format!(
        "it was paused, since {FAULTS_TO_BLAME_JOB} GPUs failed under job {origin} within an hour; if it is not \
         their cause, resume it. The last: {fault}"
    );
    decider.emit(Event::PausedForGpuFaults { origin, jobs, message });
}

fn failure_under(state: &State, task: &Task) -> Option<String> {
    task.resources.slots().slots().map(|at| &state.nodes()[task.node].slots[at]).find_map(|slot| {
        let reason = slot.failure()?;
        Some(format!("{}: GPU {} failed: {reason}", state.describe_task(task), slot.gpu.index))
    })
}

fn may_requeue(state: &State, job: &Job) -> bool {
    match job.phase {
        Phase::Started => true,
        // A rank on another node may notice the fault, and fail, before this node reports it.
        Phase::Stopping(AfterStop::Finish(Outcome::Failed { .. })) => {
            !job.spec.timing.run_once && !state.has_written_off_task(job)
        }
        _ => false,
    }
}
