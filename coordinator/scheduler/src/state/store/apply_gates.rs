//! How events change arrays and dependencies.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_spec::array::Element;
use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;
use neap_spec::job::{Dependency, DependencyKind, JobSpec, Terms};
use neap_spec::states::{JobState, Milestone};

use super::State;
use crate::state::{AfterStop, Job, Outcome, Phase, SingletonWait, set_member};

/// The most jobs whose unknown outcome is remembered: more than `max_active_jobs` allows by default. Beyond that, the
/// oldest count as failures.
const MAX_IN_DOUBT: usize = 250_000;

impl State {
    pub(super) fn add_submitted(&mut self, id: JobId, spec: &JobSpec) {
        self.add_new(id, spec.clone());
        self.note_size(id);
        if let Some(array) = &spec.array {
            let terms = Terms { after: Vec::new(), array: None, comment: None, notify: None, ..Terms::clone(spec) };
            let each = JobSpec { program: Arc::default(), ..spec.with_terms(terms) };
            for (element, index) in (id.0 + 1..).zip(array.indices.iter()) {
                self.add_new(JobId(element), JobSpec { element: Some(Element { array: id, index }), ..each.clone() });
            }
        }
        self.connect_dependencies(id);
    }

    /// Meets the dependencies on starts that have happened, and gives each element its own part of those on elements.
    pub(super) fn connect_dependencies(&mut self, id: JobId) {
        for Dependency { job: awaited, on } in self.jobs[&id].spec.after.clone() {
            // Admission has made sure that an awaited array which has left memory succeeded.
            let Some(other) = self.jobs.get(&awaited) else { continue };
            match on {
                DependencyKind::Start if other.has_started() => self.meet_start(id, awaited),
                DependencyKind::Each => self.pair_elements(id, awaited),
                _ => {}
            }
        }
    }

    /// Makes each element wait for the one with its index in `awaited`, or if there is none, for all of `awaited`.
    fn pair_elements(&mut self, array: JobId, awaited: JobId) {
        let indices = self.jobs[&awaited].spec.array.iter().flat_map(|array| array.indices.iter());
        let ids: BTreeMap<u32, JobId> = indices.zip((awaited.0 + 1..).map(JobId)).collect();
        for element in self.live_elements(array, |_| true) {
            let index = self.jobs[&element].spec.element.map_or(0, |element| element.index);
            let job = ids.get(&index).copied().unwrap_or(awaited);
            self.edit_job(element, |each| each.gate.awaits.push(Dependency { job, on: DependencyKind::Success }));
            let has_failed = self.jobs[&awaited].elements.as_ref().is_some_and(|all| all.unsuccessful.contains(&index));
            let retired = if has_failed { JobState::Failed } else { JobState::Succeeded };
            let state = self.jobs.get(&job).map_or(retired, |job| self.job_state(job));
            if state.is_finished() {
                self.resolve_dependency(element, job, state);
            }
        }
    }

    pub(super) fn dependents_of(&self, id: JobId) -> Vec<JobId> {
        self.index.awaited.range((id, JobId(0))..=(id, JobId(u64::MAX))).map(|&(_, dependent)| dependent).collect()
    }

    /// Tells the jobs that wait for the start of this one or of its array, if that has happened.
    pub(super) fn notify_of_start(&mut self, id: JobId) {
        let array = self.jobs[&id].spec.element.map(|element| element.array);
        for awaited in array.into_iter().chain([id]) {
            if self.jobs[&awaited].has_started() {
                self.dependents_of(awaited).into_iter().for_each(|dependent| self.meet_start(dependent, awaited));
            }
        }
    }

    fn meet_start(&mut self, dependent: JobId, awaited: JobId) {
        let met = Dependency { job: awaited, on: DependencyKind::Start };
        if self.jobs[&dependent].gate.awaits.contains(&met) {
            self.edit_job(dependent, |job| job.gate.awaits.retain(|each| *each != met));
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
        for dependent in self.dependents_of(id) {
            self.resolve_dependency(dependent, id, outcome.state());
        }
        self.notify_of_start(id);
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
        let is_in_doubt = self.in_doubt.contains(&awaited);
        if self.jobs[&dependent].spec.element.is_some() {
            return self.edit_job(dependent, |job| note_ending(job, awaited, state, is_in_doubt));
        }
        // Not `edit_job`, which would index each of its other dependencies again.
        self.index.awaited.remove(&(awaited, dependent));
        let job = self.job_mut(dependent);
        note_ending(job, awaited, state, is_in_doubt);
        let is_due = job.is_gate_due();
        set_member(&mut self.index.gates_due, dependent, is_due);
    }
}

fn note_ending(dependent: &mut Job, awaited: JobId, state: JobState, is_in_doubt: bool) {
    let gate = &mut *dependent.gate;
    if gate.singleton == SingletonWait::Behind(awaited) {
        gate.singleton = SingletonWait::Unchecked;
    }
    for dependency in gate.awaits.extract_if(.., |dependency| dependency.job == awaited) {
        let needs_success = match dependency.on {
            DependencyKind::Any | DependencyKind::Start => continue,
            DependencyKind::Success | DependencyKind::Each => true,
            DependencyKind::Failure => false,
        };
        if is_in_doubt {
            gate.doubt.get_or_insert(format!(
                "it was paused, since it waited for {dependency}, and whether that succeeded is not known; look at \
                 its results, then resume this job to run it, or cancel it"
            ));
        } else if needs_success != (state == JobState::Succeeded) {
            let was = if state == JobState::Cancelled { "was " } else { "" };
            gate.unmet.get_or_insert(format!("it waited for {dependency}, and that {was}{state}"));
        }
    }
}
