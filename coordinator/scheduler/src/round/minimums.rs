//! Chooses which of a job's replicas are its minimum, and replaces minimum replicas that were lost.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;

use super::placement::place;
use crate::decider::Decider;
use crate::limits;
use crate::plan::{self, Plan, Request};
use crate::state::{Event, State, Task};

/// The inference jobs with a replacement under way, or waiting for room or quota. Every round looks at them again.
pub type ReplacingJobs = BTreeSet<JobId>;

/// Promotes surplus, or places new replicas, for each job below its minimum. The quota was kept for them.
pub fn restore_lost_minimums(decider: &mut Decider) {
    // Promote for all jobs first, or one job's plan could preempt the surplus that another needs for its minimum.
    for job in decider.state().index().below_minimum.clone() {
        while let Some(task) = next_to_promote(decider.state(), job) {
            decider.emit(Event::Promoted { task });
        }
    }
    for job in decider.state().index().below_minimum.clone() {
        while let Some(plan) = plan_missing_replica(decider.state(), job) {
            place(decider, job, Tier::Minimum, plan);
        }
    }
}

fn next_to_promote(state: &State, job: JobId) -> Option<TaskId> {
    let surplus = state.jobs()[&job].is_below_minimum().then(|| healthiest_surplus(state, job))?;
    surplus.into_iter().find(|task| limits::may_join_minimum(state, &state.tasks()[task], None))
}

fn plan_missing_replica(state: &State, job: JobId) -> Option<Plan> {
    let job = Some(&state.jobs()[&job]).filter(|job| job.is_below_minimum())?;
    let (request, mut reserved) =
        (Request::replica(state, job, Tier::Minimum), state.reserved_nodes(job, false).peekable());
    let elsewhere = reserved.peek().is_some().then(|| request.without_nodes(reserved));
    elsewhere.and_then(|elsewhere| plan::find(state, &elsewhere)).or_else(|| plan::find(state, &request))
}

/// The job's surplus replicas, healthiest first and replacements last.
fn healthiest_surplus(state: &State, job: JobId) -> Vec<TaskId> {
    let mut surplus: Vec<&Task> = state.jobs()[&job].surplus.iter().map(|task| &state.tasks()[task]).collect();
    surplus.sort_by_key(|task| (state.is_replacement(task), Reverse(state.health_rank(task))));
    surplus.into_iter().map(|task| task.id).collect()
}

/// Swaps tiers so that the healthiest replicas are the minimum. Preemption takes only surplus, so these stay.
pub fn make_healthiest_the_minimum(decider: &mut Decider, replacing: &mut ReplacingJobs, job: JobId) {
    let health_rank = |state: &State, task: &TaskId| state.health_rank(&state.tasks()[task]);
    let state = decider.state();
    let unhealthy = state.jobs()[&job].minimum.iter().filter(|task| health_rank(state, task) < (true, true));
    let mut unhealthy: Vec<TaskId> = unhealthy.copied().collect();
    unhealthy.sort_by_key(|task| health_rank(state, task));
    let healthiest = if unhealthy.is_empty() { Vec::new() } else { healthiest_surplus(state, job) };
    for (minimum, surplus) in unhealthy.into_iter().zip(healthiest) {
        let state = decider.state();
        let task = &state.tasks()[&surplus];
        if health_rank(state, &surplus) <= health_rank(state, &minimum) || state.is_replacement(task) {
            continue;
        }
        if limits::may_join_minimum(state, task, state.tasks().get(&minimum)) {
            decider.emit(Event::Swapped { minimum, surplus });
        } else {
            // Look again in each round, since the quota may come free without any event about this job.
            replacing.insert(job);
        }
    }
}
