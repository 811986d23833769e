//! Letting jobs into the queue, once their dependencies are met and their arrays have room.

use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;

use crate::Scheduler;
use crate::event::{Event, Fate, Outcome};
use crate::state::Elements;

impl Scheduler {
    /// Oldest first. A job that ends here may make later ones due.
    pub(super) fn open_gates(&mut self) {
        while let Some(&id) = self.state.index.gates_due.first() {
            let job = &self.state.jobs[&id];
            match (&job.gate.unmet, &job.elements) {
                (Some(message), elements) => {
                    let outcome = Outcome::Unmet { message: message.clone() };
                    let doomed: Vec<JobId> = elements.iter().flat_map(|each| each.live.all()).chain([id]).collect();
                    doomed.into_iter().for_each(|job| self.finish(job, outcome.clone()));
                }
                (None, _) if job.gate.doubt.is_some() => self.emit(Event::PausedForDoubt { job: id }),
                (None, Some(elements)) if elements.live.all().next().is_none() => {
                    let outcome = sum_up(id, elements);
                    if elements.in_doubt > 0 && elements.in_doubt as usize == elements.unsuccessful.len() {
                        self.emit(Event::Doubted { jobs: vec![id] });
                    }
                    self.finish(id, outcome);
                }
                (None, Some(_)) => self.emit(Event::Admitted { jobs: job.admissible().collect() }),
                (None, None) => self.emit(Event::Admitted { jobs: vec![id] }),
            }
        }
    }

    fn finish(&mut self, job: JobId, outcome: Outcome) {
        self.emit(Event::Stopped { job, reason: StopReason::Cancelled, fate: Fate::Finish(outcome) });
    }
}

fn sum_up(array: JobId, elements: &Elements) -> Outcome {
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
