//! Takes work off GPUs that have failed.

use std::time::Duration;

use neap_spec::exit::StopReason;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use crate::Scheduler;
use crate::event::{Event, Fate, Outcome};
use crate::state::{Job, NodeId, Phase, State, Task};

/// A job under which this many GPUs fail in turn, within `FAULT_WINDOW`, is their likely cause.
const FAULTS_TO_BLAME_JOB: usize = 3;
const FAULT_WINDOW: Duration = Duration::from_secs(3600);

impl Scheduler {
    /// Comes before a report's exits, so that a task which died of the fault does not fail its job.
    pub(crate) fn evacuate(&mut self, node: NodeId) {
        if self.state.nodes[node].slots.iter().all(|slot| slot.failure().is_none()) {
            return;
        }
        let started = self.state.tasks_on(node).filter(|task| task.is_occupying());
        for id in started.map(|task| task.id).collect::<Vec<TaskId>>() {
            let (state, task) = (&self.state, &self.state.tasks[&id]);
            let (job, Some(message)) = (&state.jobs[&task.job], state.failure_under(task)) else { continue };
            let (own, origin, started) = (job.id, state.origin(job).id, task.running_since.unwrap_or(state.now));
            if job.range().is_some() && task.is_promised() {
                self.emit(Event::Evacuated { task: id, message: message.clone() });
            } else if job.range().is_none() && state.may_requeue(job) {
                let fate = Fate::Requeue { message: Some(message.clone()) };
                self.emit(Event::Stopped { job: own, reason: StopReason::GpuFailed, fate });
            } else {
                continue;
            }
            // Faults under tasks that ran side by side may have one cause, such as a switch.
            if self.state.jobs[&origin].gpu_faults.last().is_none_or(|&last| last <= started) {
                self.emit(Event::GpuFailedUnder {
                    job: origin,
                    since: Time(self.state.now.0.saturating_sub(FAULT_WINDOW.as_millis() as u64)),
                });
            }
            self.pause_if_to_blame(own, origin, &message);
        }
    }

    /// Or it would take out every GPU in turn. What still runs well is left alone.
    fn pause_if_to_blame(&mut self, own: JobId, origin: JobId, fault: &str) {
        let state = &self.state;
        let still_serves = state.replicas_of(&state.jobs[&own]).any(|task| state.is_ready(task));
        if state.jobs[&origin].gpu_faults.len() < FAULTS_TO_BLAME_JOB || still_serves {
            return;
        }
        let mut jobs = self.live_elements(origin, |element| matches!(element.phase, Phase::Waiting | Phase::Gated));
        jobs.retain(|&job| job != own);
        jobs.push(own);
        let message = format!(
            "it was paused, since {FAULTS_TO_BLAME_JOB} GPUs failed under job {origin} within an hour; if it is not \
             their cause, resume it. The last: {fault}"
        );
        self.emit(Event::PausedForGpuFaults { origin, jobs, message });
    }
}

impl State {
    fn failure_under(&self, task: &Task) -> Option<String> {
        task.resources.gpus.slots().map(|at| &self.nodes[task.node].slots[at]).find_map(|slot| {
            let reason = slot.failure()?;
            Some(format!("{}: GPU {} failed: {reason}", self.describe_task(task), slot.gpu.index))
        })
    }

    fn may_requeue(&self, job: &Job) -> bool {
        let may_still_run = |task: &TaskId| self.nodes[self.tasks[task].node].written_off.contains_key(task);
        match job.phase {
            Phase::Started => true,
            // A rank on another node may notice the fault, and fail, before this node reports it.
            Phase::Stopping(Fate::Finish(Outcome::Failed { .. })) => !job.ended_tasks.iter().any(may_still_run),
            _ => false,
        }
    }
}
