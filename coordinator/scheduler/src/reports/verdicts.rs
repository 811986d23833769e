//! Turns what gateways learn from requests into events: which replicas and versions work, their names, and their use.

use std::collections::BTreeSet;

use neap_protocol::routes::{MAX_LISTED_NAME_BYTES, MAX_LISTED_NAMES, UsageBatch};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::text::printable;

use crate::decider::Decider;
use crate::round;
use crate::state::{Job, ServingEvent, State};

const MAX_PROBLEM_CHARACTERS: usize = 300;

fn live_model(state: &State, id: JobId) -> Option<&Job> {
    state.jobs().get(&id).map(|job| &**job).filter(|job| job.is_inference() && !job.is_finished())
}

/// Has a ready replica replaced, or calls off the rollout if it is on trial.
pub fn replica_failing(decider: &mut Decider, id: TaskId, problem: &str) {
    let state = decider.state();
    let Some(task) = state.tasks().get(&id).filter(|task| state.is_ready(task)) else { return };
    let (job, problem) = (task.job, printable(&problem.chars().take(MAX_PROBLEM_CHARACTERS).collect::<String>()));
    if state.jobs()[&job].model.candidate() == Some(task.replica.version) {
        let problem = format!("{}: {problem}", state.describe_task(task));
        round::abandon_version(decider, job, &problem);
    }
    decider.emit(ServingEvent::Sickened { task: id, problem });
}

/// Adopts each new version whose replica `has_passed`.
pub fn pass_trials(decider: &mut Decider, has_passed: impl Fn(TaskId) -> bool) {
    let state = decider.state();
    let trials = state.models().filter_map(|job| state.trial_of(&state.jobs()[&job]));
    for job in trials.filter(|task| has_passed(task.id)).map(|task| task.job).collect::<Vec<_>>() {
        decider.emit(ServingEvent::Adopted { job });
    }
}

/// Keeps a version that has answered its first client, and takes back one that has failed them.
pub fn end_probation(decider: &mut Decider, id: JobId, version: u32, works: bool) {
    let model =
        live_model(decider.state(), id).map(|job| &job.model).filter(|model| model.probation() == Some(version));
    let Some(&fallback) = model.and_then(|model| model.fallbacks.last()) else { return };
    let (new, old) = (version + 1, fallback + 1);
    let reason = format!("version {new} failed its first requests, so version {old} is back");
    decider.emit(if works { ServingEvent::Proven { job: id } } else { ServingEvent::Reverted { job: id, reason } });
}

pub fn ability_found(decider: &mut Decider, id: JobId, version: u32, can_continue: bool) {
    let is_new = |job: &Job| job.model.version == version && job.model.can_continue != Some(can_continue);
    if live_model(decider.state(), id).is_some_and(is_new) {
        decider.emit(ServingEvent::AbilityFound { job: id, can_continue });
    }
}

pub fn names_listed(decider: &mut Decider, id: JobId, names: &BTreeSet<String>) {
    let is_within_limits =
        names.len() <= MAX_LISTED_NAMES && names.iter().all(|name| name.len() <= MAX_LISTED_NAME_BYTES);
    if is_within_limits && live_model(decider.state(), id).is_some_and(|job| job.model.listed != *names) {
        decider.emit(ServingEvent::Listed { job: id, names: names.clone() });
    }
}

/// Stores a batch once, however often it is reported.
pub fn calls_counted(decider: &mut Decider, run: &str, batch: &UsageBatch) {
    if decider.state().calls().last_batch(run) < Some(batch.number) {
        decider.emit(ServingEvent::Called { run: run.to_owned(), batch: batch.clone() });
    }
}
