//! Adds to a job's history as events are applied.

use neap_protocol::api::Milestone;
use neap_spec::ids::JobId;

use super::State;
use crate::state::Story;

const FIRST_KEPT: usize = 10;
const MOST_HAPPENINGS: usize = 100;
const MOST_SIZES: usize = 500;

impl State {
    /// It only tells of other changes, so it is no revision of its own.
    fn story(&mut self, job: JobId) -> &mut Story {
        &mut self.jobs.get_mut(&job).expect("events name known jobs").story
    }

    pub(super) fn tell(&mut self, job: JobId, milestone: Milestone, detail: Option<String>) {
        let happening = (self.moment().wall, milestone, detail);
        let happenings = &mut self.story(job).happenings;
        if happenings.last() != Some(&happening) {
            happenings.reserve_exact(1);
            happenings.push(happening);
        }
        if happenings.len() > MOST_HAPPENINGS {
            happenings.remove(FIRST_KEPT);
        }
    }

    pub(super) fn note_size(&mut self, id: JobId) {
        let (job, now) = (&self.jobs[&id], self.moment().wall);
        let Some(range) = job.range() else { return };
        let replicas = self.running_tasks(job);
        if job.story.sizes.back().is_none_or(|last| (last.1, last.2) != (range, replicas)) {
            let sizes = &mut self.story(id).sizes;
            if sizes.back().is_some_and(|last| last.0 == now) {
                sizes.pop_back();
            } else if sizes.len() == MOST_SIZES {
                sizes.pop_front();
            }
            sizes.push_back((now, range, replicas));
        }
    }
}
