//! Checks a job's dependencies against the jobs that they name.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::ids::JobId;
use neap_spec::job::{Dependency, DependencyKind};
use neap_spec::states::JobState;

use crate::refusal::Refusal;
use crate::state::{Event, State};

/// How the awaited jobs that have left memory ended.
pub type FinalStates = BTreeMap<JobId, JobState>;

/// The events that tell `job` how its finished dependencies ended. One that is nowhere is [`Refusal::Retired`].
pub fn ended_dependencies(
    state: &State,
    job: JobId,
    after: &[Dependency],
    archived: &FinalStates,
) -> Result<Vec<Event>, Refusal> {
    let mut ended = Vec::new();
    for &Dependency { job: awaited, on } in after {
        let ending = match state.jobs().get(&awaited) {
            Some(awaited) => state.job_state(awaited),
            None => *archived.get(&awaited).ok_or(Refusal::Retired(awaited))?,
        };
        if on == DependencyKind::Each && !state.has_job(awaited) && ending != JobState::Succeeded {
            return Err(Refusal::Conflict(format!(
                "job {awaited} is in the archive, and not all of it succeeded; leave out --after-each, and give \
                 --array the indices that `neap show {awaited}` does not list as unsuccessful"
            )));
        }
        ended.extend(ending.is_finished().then_some(Event::DependencyEnded { job, awaited, state: ending }));
    }
    Ok(ended)
}

/// Refuses dependencies that lead back to the job. Only an update can make such a circle.
pub fn check_for_circle(state: &State, id: JobId, after: &[Dependency]) -> Result<(), Refusal> {
    let mut seen = BTreeSet::new();
    for first in after.iter().map(|dependency| dependency.job) {
        let mut next = vec![first];
        while let Some(each) = next.pop() {
            let Some(job) = state.jobs().get(&each).filter(|job| !job.is_finished() && seen.insert(each)) else {
                continue;
            };
            let whole = state.array_or_self(job);
            if whole.id == id {
                return Err(Refusal::Conflict(format!(
                    "job {id} would wait for itself, by way of job {first}, and never start; leave that one out"
                )));
            }
            next.extend(job.gate.awaited_jobs().chain(whole.gate.awaited_jobs()));
            next.extend(job.elements.iter().flat_map(|elements| elements.live.all()));
        }
    }
    Ok(())
}
