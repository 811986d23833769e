//! How events change arrays and dependencies.

use std::sync::Arc;

use neap_spec::array::Element;
use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;
use neap_spec::job::{DependencyKind, JobSpec};
use neap_spec::states::{JobState, Milestone};

use super::State;
use crate::state::{AfterStop, Job, Outcome, Phase, set_member};

/// The most jobs whose unknown outcome is remembered: more than `max_active_jobs` allows by default. Beyond that, the
/// oldest count as failures.
const MAX_IN_DOUBT: usize = 250_000;

impl State {
    pub(super) fn add_submitted(&mut self, id: JobId, spec: &JobSpec) {
        self.add_new(id, spec.clone());
        self.note_size(id);
        let Some(array) = &spec.array else { return };
        let each = JobSpec { program: Arc::default(), after: Vec::new(), array: None, ..spec.clone() };
        for (element, index) in (id.0 + 1..).zip(array.indices.iter()) {
            self.add_new(JobId(element), JobSpec { element: Some(Element { array: id, index }), ..each.clone() });
        }
    }

    fn add_new(&mut self, id: JobId, spec: JobSpec) {
        self.last.job = id.0;
        self.last.position += 1;
        self.add_job(Job::new(id, spec, self.last.position, self.moment()).into());
    }

    /// Time spent gated earns a job no place in the queue, and no priority.
    pub(super) fn admit_to_queue(&mut self, id: JobId) {
        self.last.position += 1;
        let (position, now) = (self.last.position, self.now);
        self.edit_job(id, |job| {
            (job.phase, job.gate.is_shut) = (Phase::Waiting, false);
            (job.position, job.resumed_at) = (position, Some(now));
        });
        if self.jobs[&id].submitted_at.steady < now {
            self.note_milestone(id, Milestone::Released, None);
        }
    }

    /// Passes a job's outcome to its array, and to the jobs that depend on it.
    pub(super) fn notify_dependents(&mut self, id: JobId, outcome: &Outcome) {
        // A job whose dependency cannot be met has not run.
        if matches!(outcome, Outcome::Succeeded | Outcome::Unmet { .. }) {
            self.in_doubt.remove(&id);
        }
        let is_in_doubt = self.in_doubt.contains(&id);
        if let Some(Element { array, index }) = self.jobs[&id].spec.element {
            let elements = self.job_mut(array).elements.get_or_insert_default();
            elements.succeeded += u32::from(*outcome == Outcome::Succeeded);
            elements.in_doubt += u32::from(is_in_doubt);
            elements.unsuccessful.extend((*outcome != Outcome::Succeeded).then_some(index));
            if let Outcome::Failed { exit_code, .. } | Outcome::TimedOut { exit_code } = outcome {
                elements.failed += 1;
                elements.first_failure.get_or_insert((index, *exit_code));
            }
        }
        let waiting = self.index.awaited.range((id, JobId(0))..=(id, JobId(u64::MAX)));
        for dependent in waiting.map(|&(_, dependent)| dependent).collect::<Vec<_>>() {
            self.resolve_dependency(dependent, id, outcome.state());
        }
    }

    pub(super) fn mark_in_doubt(&mut self, jobs: &[JobId]) {
        self.in_doubt.extend(jobs);
        while self.in_doubt.len() > MAX_IN_DOUBT {
            self.in_doubt.pop_first();
        }
    }

    pub(super) fn pause_for_doubt(&mut self, id: JobId) {
        let mut message = None;
        self.edit_job(id, |job| message = job.gate.doubt.take());
        let elements = self.jobs[&id].elements.as_ref().map(|elements| elements.live.all().collect());
        for job in elements.unwrap_or_else(|| vec![id]) {
            if self.jobs[&job].phase != Phase::Paused {
                self.stop_job(job, StopReason::Paused, AfterStop::Pause);
            }
            self.job_mut(job).message.clone_from(&message);
        }
    }

    pub(super) fn resolve_dependency(&mut self, dependent: JobId, awaited: JobId, state: JobState) {
        // Not `edit_job`, which would index each of its other dependencies again.
        self.index.awaited.remove(&(awaited, dependent));
        let is_in_doubt = self.in_doubt.contains(&awaited);
        let job = self.job_mut(dependent);
        let gate = &mut *job.gate;
        for dependency in gate.awaits.extract_if(.., |dependency| dependency.job == awaited) {
            if dependency.on != DependencyKind::Any && is_in_doubt {
                gate.doubt.get_or_insert(format!(
                    "it was paused, since it waited for {dependency}, and whether that succeeded is not known; look at \
                     its results, then resume this job to run it, or cancel it"
                ));
            } else if dependency.on != DependencyKind::Any
                && (dependency.on == DependencyKind::Success) != (state == JobState::Succeeded)
            {
                let was = if state == JobState::Cancelled { "was " } else { "" };
                gate.unmet.get_or_insert(format!("it waited for {dependency}, and that {was}{state}"));
            }
        }
        let is_due = job.is_gate_due();
        set_member(&mut self.index.gates_due, dependent, is_due);
    }
}
