//! Adds to a job's history as events are applied.

use neap_spec::ids::JobId;
use neap_spec::states::Milestone;

use super::State;
use crate::state::Timeline;

const FIRST_KEPT: usize = 10;
const MAX_MILESTONES: usize = 100;
const MAX_SIZES: usize = 500;

impl State {
    /// The timeline only describes other changes, so changing it does not raise the job's revision.
    fn timeline(&mut self, job: JobId) -> &mut Timeline {
        &mut self.jobs.get_mut(&job).expect("events name known jobs").timeline
    }

    pub(super) fn note_milestone(&mut self, job: JobId, milestone: Milestone, detail: Option<String>) {
        let entry = (self.wall_time(), milestone, detail);
        let milestones = &mut self.timeline(job).milestones;
        if milestones.last() != Some(&entry) {
            milestones.reserve_exact(1);
            milestones.push(entry);
        }
        if milestones.len() > MAX_MILESTONES {
            milestones.remove(FIRST_KEPT);
        }
    }

    pub(super) fn note_size(&mut self, id: JobId) {
        let (job, now) = (&self.jobs[&id], self.wall_time());
        let Some(range) = job.replica_range() else { return };
        let replicas = self.running_tasks(job);
        if job.timeline.sizes.back().is_none_or(|last| (last.1, last.2) != (range, replicas)) {
            let sizes = &mut self.timeline(id).sizes;
            if sizes.back().is_some_and(|last| last.0 == now) {
                sizes.pop_back();
            } else if sizes.len() == MAX_SIZES {
                sizes.pop_front();
            }
            sizes.push_back((now, range, replicas));
        }
    }
}
