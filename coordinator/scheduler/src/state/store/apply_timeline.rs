//! Adds to a job's history as events are applied.

use std::sync::Arc;

use neap_protocol::api::StepEnd;
use neap_spec::ids::JobId;
use neap_spec::states::Milestone;
use neap_spec::units::Time;

use super::{State, edit_shared};
use crate::state::{Step, Timeline};

const FIRST_KEPT: usize = 10;
const MAX_MILESTONES: usize = 100;
const MAX_SIZES: usize = 500;
/// A job keeps this many ended steps, or fewer if they name many nodes.
const MAX_STEPS: usize = 1000;
const MAX_STEP_NODES: usize = 5000;

impl State {
    /// The timeline only describes other changes, so changing it does not raise the job's revision.
    fn timeline(&mut self, job: JobId) -> &mut Timeline {
        &mut edit_shared(&mut self.jobs, job).timeline
    }

    pub(super) fn note_milestone(&mut self, job: JobId, milestone: Milestone, detail: Option<String>) {
        self.note_milestone_at(self.wall_time(), job, milestone, detail);
    }

    pub(super) fn note_milestone_at(&mut self, at: Time, job: JobId, milestone: Milestone, detail: Option<String>) {
        let entry = (at, milestone, detail);
        let milestones = &mut self.timeline(job).milestones;
        if milestones.last() != Some(&entry) {
            milestones.reserve_exact(1);
            milestones.push(entry);
        }
        if milestones.len() > MAX_MILESTONES {
            milestones.remove(FIRST_KEPT);
        }
    }

    pub(super) fn explain_last_milestone(&mut self, job: JobId, detail: &str) {
        if let Some(last) = self.timeline(job).milestones.last_mut() {
            last.2 = Some(detail.to_owned());
        }
    }

    pub(super) fn note_canceller(&mut self, jobs: &[JobId], user: &str) {
        let user: Arc<str> = user.into();
        jobs.iter().for_each(|&job| self.timeline(job).cancelled_by = Some(user.clone()));
    }

    pub(super) fn note_step(&mut self, job: JobId, step: &Step) {
        let steps = &mut self.timeline(job).steps;
        let mut nodes: usize = steps.iter().map(|step| step.nodes.len()).sum();
        while (steps.len() >= MAX_STEPS || nodes > MAX_STEP_NODES)
            && let Some(oldest) = steps.iter().position(|step| step.end.is_some()).and_then(|at| steps.remove(at))
        {
            nodes -= oldest.nodes.len();
        }
        steps.push_back(step.clone());
    }

    pub(super) fn note_step_end(&mut self, job: JobId, id: u32, end: StepEnd) {
        let now = self.wall_time();
        if let Some(step) = self.timeline(job).steps.iter_mut().rfind(|step| step.id == id) {
            step.end = Some((step.end.map_or(now, |(at, _)| at), end));
        }
    }

    /// Ends the steps of a job that has no task left.
    pub(super) fn close_steps(&mut self, id: JobId) {
        let (job, now) = (&self.jobs[&id], self.wall_time());
        if job.tasks.is_empty() && !job.timeline.steps.is_empty() {
            self.timeline(id).steps.iter_mut().for_each(|step| _ = step.end.get_or_insert((now, StepEnd::default())));
        }
    }

    pub(super) fn note_size(&mut self, id: JobId) {
        let (job, now) = (&self.jobs[&id], self.wall_time());
        let Some(range) = job.replica_range() else { return };
        let replicas = self.running_replicas(job);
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
