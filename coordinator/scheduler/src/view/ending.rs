//! Where a job's latest attempt ran, and why the job ended.

use std::collections::BTreeSet;

use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::NodeName;
use neap_spec::states::EndReason;

use crate::state::{Job, Outcome, Phase, State, Task};

/// The tasks of a job's latest attempt, in order of rank. A model has only its present replicas, and a job that is
/// waiting to start has none.
pub fn latest_tasks<'a>(state: &'a State, job: &'a Job) -> Vec<&'a Task> {
    if !matches!(job.phase, Phase::Started | Phase::Stopping(_) | Phase::Finished(_)) {
        return Vec::new();
    }
    let ended = job.ended_tasks.iter().rev().map(|task| &state.tasks()[task]);
    let ended = ended.take_while(|task| job.is_training() && task.attempt == job.attempt);
    let mut tasks: Vec<&Task> = state.tasks_of(job).filter(|task| task.is_occupying()).chain(ended).collect();
    tasks.sort_by_key(|task| task.index);
    tasks
}

/// The tasks' nodes, each once.
pub fn nodes_of(state: &State, tasks: &[&Task]) -> Vec<NodeName> {
    let mut seen = BTreeSet::new();
    tasks.iter().filter(|task| seen.insert(task.node)).map(|task| state.nodes()[task.node].name.clone()).collect()
}

/// How a finished job ended. It is all `None` for any other job.
#[derive(Default)]
pub struct Ending {
    pub reason: Option<EndReason>,
    pub exit_code: Option<i32>,
    pub exit_signal: Option<i32>,
    pub cancelled_by: Option<String>,
}

pub fn ending(job: &Job, latest_tasks: &[&Task]) -> Ending {
    let Phase::Finished(outcome) = &job.phase else { return Ending::default() };
    let exits: Vec<&Exit> = latest_tasks.iter().filter_map(|task| task.exit()).collect();
    let (reason, exit_code) = match outcome {
        Outcome::Succeeded => (EndReason::Exited, Some(0)),
        Outcome::Failed { exit_code, .. } => (cause_of_failure(&exits), *exit_code),
        Outcome::TimedOut { exit_code } => (EndReason::TimeLimit, *exit_code),
        Outcome::Cancelled => (EndReason::Cancelled, None),
        Outcome::Unmet { .. } => (EndReason::Dependency, None),
    };
    let decisive = exits.iter().find(|exit| exit_code.is_none() || exit.code == exit_code);
    Ending {
        reason: Some(reason),
        exit_code,
        exit_signal: decisive.and_then(|exit| exit.signal),
        cancelled_by: job.timeline.cancelled_by.as_deref().filter(|_| reason == EndReason::Cancelled).map(Into::into),
    }
}

/// The other ranks often fail because one has, so the cause that says most wins, and not the first.
fn cause_of_failure(exits: &[&Exit]) -> EndReason {
    let has = |causes: &[ExitCause]| exits.iter().any(|exit| causes.contains(&exit.cause));
    if exits.iter().any(|exit| exit.out_of_memory) {
        EndReason::OutOfMemory
    } else if has(&[ExitCause::NodeLost, ExitCause::Lost]) {
        EndReason::NodeLost
    } else if has(&[ExitCause::LaunchFailed]) {
        EndReason::LaunchFailed
    } else {
        EndReason::Exited
    }
}
