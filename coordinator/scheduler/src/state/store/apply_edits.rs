//! How an update changes a training job's options.

use neap_spec::ids::JobId;
use neap_spec::job::JobSpec;
use neap_spec::states::Milestone;

use super::State;
use crate::state::{Job, Phase, SchedulingGate, SingletonWait};

impl State {
    pub(super) fn edit_options(&mut self, id: JobId, spec: &JobSpec, changes: &str, loses_place: bool) {
        self.last.position += u64::from(loses_place);
        let (position, now) = (self.last.position, self.now);
        let change = |job: &mut Job| {
            let nodes = job.demand().count;
            job.spec = JobSpec { program: job.spec.program.clone(), element: job.spec.element, ..spec.clone() };
            if job.demand().count != nodes && !job.starts.is_empty() {
                // New ranks count their attempts as the others do.
                job.starts = vec![job.attempt; job.demand().count as usize];
                job.vacant = (0..job.demand().count).collect();
            }
            if matches!(job.gate.singleton, SingletonWait::Behind(_)) {
                job.gate.singleton = SingletonWait::Unchecked;
            }
            if loses_place {
                (job.position, job.resumed_at, job.is_expedited) = (position, Some(now), false);
            }
        };
        if loses_place {
            self.edit_job(id, change);
        } else {
            self.edit_held_job(id, change);
        }
        // It may no longer have the name for which singletons wait.
        for dependent in self.dependents_of(id) {
            if self.jobs[&dependent].gate.singleton == SingletonWait::Behind(id) {
                self.edit_job(dependent, |job| job.gate.singleton = SingletonWait::Unchecked);
            }
        }
        // The shims enforce the time limit, so their nodes need new commands.
        let nodes: Vec<_> = self.tasks_of(&self.jobs[&id]).map(|task| task.node).collect();
        self.touched.nodes.extend(nodes);
        self.note_milestone(id, Milestone::Changed, Some(changes.to_owned()));
    }

    pub(super) fn regate(&mut self, id: JobId) {
        for each in [id].into_iter().chain(self.live_elements(id, |_| true)) {
            self.edit_job(each, |job| {
                job.gate = SchedulingGate::of(&job.spec).into();
                // A job that waited at its gate still joins the queue at the back.
                job.gate.is_shut |= job.phase == Phase::Gated;
                if job.phase == Phase::Waiting && job.gate.is_shut {
                    job.phase = Phase::Gated;
                }
            });
        }
        self.connect_dependencies(id);
    }
}
