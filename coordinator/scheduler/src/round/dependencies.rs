//! Lets jobs into the queue once their dependencies are met and their arrays have room, and ends those that never can.

use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;

use crate::decider::Decider;
use crate::state::{AfterStop, Elements, Event, Job, Outcome, State};

/// Handles the oldest job first, since ending one may settle later jobs' dependencies.
pub fn resolve_dependencies(decider: &mut Decider) {
    while let Some(&id) = decider.state().index().gates_due.first() {
        let job = &decider.state().jobs()[&id];
        match (&job.gate.unmet, &job.elements) {
            (Some(message), elements) => {
                let outcome = Outcome::Unmet { message: message.clone() };
                let ending: Vec<JobId> = elements.iter().flat_map(|each| each.live.all()).chain([id]).collect();
                ending.into_iter().for_each(|job| end_job(decider, job, outcome.clone()));
            }
            (None, _) if job.gate.doubt.is_some() => decider.emit(Event::PausedForDoubt { job: id }),
            (None, Some(elements)) if elements.live.all().next().is_none() => {
                let outcome = array_outcome(id, elements);
                if elements.in_doubt > 0 && elements.in_doubt as usize == elements.unsuccessful.len() {
                    decider.emit(Event::MarkedInDoubt { jobs: vec![id] });
                }
                end_job(decider, id, outcome);
            }
            (None, _) if job.gate.needs_singleton_check() => {
                decider.emit(Event::SingletonChecked { job: id, behind: namesake(decider.state(), job) })
            }
            (None, Some(_)) => decider.emit(Event::Admitted { jobs: job.admissible().collect() }),
            (None, None) => decider.emit(Event::Admitted { jobs: vec![id] }),
        }
    }
}

/// A job of the same user and name that a singleton must wait for: the latest earlier one, or else one that is placed.
///
/// This may visit every job. An index by name would instead slow down each change to any job.
fn namesake(state: &State, job: &Job) -> Option<JobId> {
    let is_namesake = |other: &&Job| {
        other.spec.name == job.spec.name
            && other.association().user == job.association().user
            && !other.is_finished()
            && other.spec.element.is_none_or(|element| element.array != job.id)
    };
    let earlier = state.jobs().range(..job.id).rev().map(|(_, other)| &**other);
    let accounts = state.accounts().iter().filter(|(owner, _)| owner.user == job.association().user);
    let placed = accounts.flat_map(|(_, account)| &account.placed).map(|other| &*state.jobs()[other]);
    earlier.chain(placed).find(is_namesake).map(|other| other.id)
}

fn end_job(decider: &mut Decider, job: JobId, outcome: Outcome) {
    decider.emit(Event::Stopped { job, reason: StopReason::Cancelled, after_stop: AfterStop::Finish(outcome) });
}

fn array_outcome(array: JobId, elements: &Elements) -> Outcome {
    let size = elements.succeeded as usize + elements.unsuccessful.len();
    match elements.first_failure {
        Some((index, exit_code)) => {
            let message = format!("{} of its {size} elements failed, starting with {array}_{index}", elements.failed);
            Outcome::Failed { exit_code, message }
        }
        None if elements.unsuccessful.is_empty() => Outcome::Succeeded,
        None => Outcome::Cancelled,
    }
}
