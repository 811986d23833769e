//! Lets jobs into the queue once their dependencies are met and their arrays have room, and ends those that never can.

use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;

use crate::decider::Decider;
use crate::state::{AfterStop, Elements, Event, Outcome};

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
            (None, Some(_)) => decider.emit(Event::Admitted { jobs: job.admissible().collect() }),
            (None, None) => decider.emit(Event::Admitted { jobs: vec![id] }),
        }
    }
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
