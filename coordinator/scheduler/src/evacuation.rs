//! Takes work off GPUs that have failed.

use neap_common::ids::TaskId;
use neap_common::job::StopReason;

use crate::Scheduler;
use crate::event::{Event, Fate, Outcome};
use crate::state::{Job, NodeId, Phase, State, Task};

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
            if job.range().is_some() && task.is_promised() {
                self.emit(Event::Evacuated { task: id, message });
            } else if job.range().is_none() && state.may_requeue(job) {
                let fate = Fate::Requeue { message: Some(message) };
                self.emit(Event::Stopped { job: job.id, reason: StopReason::GpuFailed, fate });
            }
        }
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
