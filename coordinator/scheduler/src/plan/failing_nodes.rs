//! The nodes that a job avoids because its user's jobs have been failing there.

use std::time::Duration;

use super::room::has_room_within;
use crate::state::{Demand, FAILURES_TO_AVOID, FailureStreak, Job, NodeId, ReclaimLevel, State};

/// Jobs placed within this long of each other are assumed to belong to one sweep.
const SWEEP_WINDOW: Duration = Duration::from_secs(10);
/// Bounds the cost of [`runs_elsewhere`].
const JOBS_COMPARED: usize = 256;

/// The nodes that a job must not use, even if it has to wait for others.
pub fn avoided_nodes(state: &State, job: &Job, demand: &Demand) -> Vec<NodeId> {
    let streaks = || state.failures().of(&job.association().user, state.now());
    let cannot_launch = streaks().filter(|(_, streak)| streak.faults >= FAILURES_TO_AVOID);
    let fails = streaks().filter(|&(node, streak)| {
        let is_enough = streak.failures >= FAILURES_TO_AVOID || streak.failures > 0 && job.failed_on.contains(&node);
        demand.is_training() && is_enough && (streak.works_elsewhere || runs_elsewhere(state, job, streak))
    });
    let mut avoided: Vec<NodeId> = fails.map(|(node, _)| node).collect();
    // A job that could not run without those nodes may try them.
    let is_open = |node| u64::from(!avoided.contains(&node));
    if !avoided.is_empty() && !has_room_within(state, demand, ReclaimLevel::WithoutTraining, is_open) {
        avoided.clear();
    }
    avoided.extend(cannot_launch.map(|(node, _)| node));
    avoided
}

/// The nodes that a job uses only if no others have room.
pub fn suspect_nodes(state: &State, job: &Job) -> Vec<NodeId> {
    let streaks = state.failures().of(&job.association().user, state.now());
    let failing = streaks.filter(|(_, streak)| streak.failures >= FAILURES_TO_AVOID && job.is_training());
    failing.map(|(node, _)| node).chain(job.failed_on.iter().chain(&job.faulty_nodes).copied()).collect()
}

/// Whether a job like those that failed is still running on nodes where its user has had no failure.
///
/// Waiting for a success instead would let a node that fails jobs at once consume a whole sweep.
fn runs_elsewhere(state: &State, job: &Job, streak: &FailureStreak) -> bool {
    let Some(account) = state.accounts().get(job.association()) else { return false };
    let has_no_failures = |node| state.failures().streak(&job.association().user, node).is_none();
    account.placed.iter().rev().take(JOBS_COMPARED).map(|other| &state.jobs()[other]).any(|other| {
        let is_alike = *other.spec.name == *streak.name || other.placed_at + SWEEP_WINDOW >= streak.first;
        is_alike
            && other.is_placed()
            && other.is_training()
            && other.submitted_at.steady <= streak.last
            && state.tasks_of(other).all(|task| has_no_failures(task.node))
    })
}
