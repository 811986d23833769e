//! How a job is queued again on demand or at its time limit, even after it has finished.

use neap_spec::array::Element;
use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;
use neap_spec::states::{JobState, Milestone};

use super::State;
use crate::state::{AfterStop, Job, Outcome, Phase, SingletonWait};

impl State {
    pub(super) fn defer_pause(&mut self, id: JobId, is_wanted: bool) {
        self.job_mut(id).pauses_later = is_wanted;
        match is_wanted {
            true => self.note_milestone(id, Milestone::Changed, Some("to be paused if it is queued again".to_owned())),
            false => self.note_milestone(id, Milestone::Resumed, None),
        }
    }

    /// The job loses its age, or one that kept coming back would outrank all others for ever.
    pub(super) fn requeue(&mut self, id: JobId, reason: StopReason) {
        if self.jobs[&id].is_finished() {
            self.reopen(id);
        }
        self.last.position += 1;
        let (position, now, is_asked) = (self.last.position, self.now, reason == StopReason::Requeued);
        self.edit_job(id, |job| (job.position, job.resumed_at, job.must_run_again) = (position, Some(now), is_asked));
        let message = if is_asked { "it was queued again on request" } else { "it reached its time limit" };
        self.stop_job(id, reason, AfterStop::Requeue { message: Some(message.to_owned()) });
    }

    /// Makes a finished job paused, and takes its outcome out of its array's counts.
    fn reopen(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let (state, element) = (self.job_state(job), job.spec.element);
        if let Some((at, milestone)) = job.final_milestone() {
            self.note_milestone_at(at, id, milestone, None);
        }
        if let Some(element) = element {
            self.reopen_array(element, state);
        }
        self.edit_job(id, |job| {
            (job.phase, job.finished_at, job.retries_used) = (Phase::Paused, None, 0);
            if job.spec.timing.singleton && element.is_none() {
                job.gate.singleton = SingletonWait::Unchecked;
            }
            job.gate.is_shut |= element.is_some() || !job.gate.is_clear();
        });
    }

    fn reopen_array(&mut self, Element { array, index }: Element, state: JobState) {
        let other_failure = |job: &Job| match (job.spec.element?.index, &job.phase) {
            (other, Phase::Finished(Outcome::Failed { exit_code, .. } | Outcome::TimedOut { exit_code })) => {
                (other != index).then_some((other, *exit_code))
            }
            _ => None,
        };
        let first = self.jobs[&array].elements.as_ref().and_then(|elements| elements.first_failure);
        let first = first.filter(|&(failed, _)| failed != index || state != JobState::Failed);
        let needs_another = first.is_none() && state == JobState::Failed;
        let next = needs_another.then(|| self.elements_of(&self.jobs[&array]).find_map(other_failure)).flatten();
        self.edit_job(array, |job| {
            (job.phase, job.finished_at) = (Phase::Array, None);
            let elements = job.elements.get_or_insert_default();
            elements.succeeded -= u32::from(state == JobState::Succeeded);
            elements.failed -= u32::from(state == JobState::Failed);
            elements.unsuccessful.remove(&index);
            // The other failures may have left memory, with their exit codes.
            let retired = elements.unsuccessful.first().map(|&index| (index, None));
            elements.first_failure = first.or(next).or(retired).filter(|_| elements.failed > 0);
        });
    }
}
