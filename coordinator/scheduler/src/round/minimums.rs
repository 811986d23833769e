//! Chooses which of a job's replicas are its minimum, and replaces minimum replicas that were lost.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;

use super::placement::place;
use crate::decider::Decider;
use crate::limits;
use crate::plan::{self, Request};
use crate::state::{Event, State, Task};

/// The inference jobs with a replacement under way, or waiting for room or quota. Every round looks at them again.
pub type ReplacingJobs = BTreeSet<JobId>;

/// Promotes surplus, or places new replicas, for each job below its minimum. The quota was kept for them.
pub fn restore_lost_minimums(decider: &mut Decider) {
    // Promote for all jobs first, or one job's plan could preempt the surplus that another needs for its minimum.
    for job in decider.state().index().below_minimum.clone() {
        while decider.state().jobs()[&job].is_below_minimum()
            && let Some(task) = (fittest_surplus(decider.state(), job).into_iter())
                .find(|task| limits::may_join_minimum(decider.state(), &decider.state().tasks()[task], None))
        {
            decider.emit(Event::Promoted { task });
        }
    }
    for job in decider.state().index().below_minimum.clone() {
        while decider.state().jobs()[&job].is_below_minimum()
            && let Some(plan) = plan::find(
                decider.state(),
                &Request::replica(decider.state(), &decider.state().jobs()[&job], Tier::Minimum),
            )
        {
            place(decider, job, Tier::Minimum, plan);
        }
    }
}

/// The job's surplus replicas, healthiest first and replacements last.
fn fittest_surplus(state: &State, job: JobId) -> Vec<TaskId> {
    let mut surplus: Vec<&Task> = state.jobs()[&job].surplus.iter().map(|task| &state.tasks()[task]).collect();
    surplus.sort_by_key(|task| (state.is_replacement(task), Reverse(state.fitness(task))));
    surplus.into_iter().map(|task| task.id).collect()
}

/// Swaps tiers so that the healthiest replicas are the minimum. Only surplus is preempted, so that many stay ready.
pub fn make_fittest_the_minimum(decider: &mut Decider, replacing: &mut ReplacingJobs, job: JobId) {
    let fitness = |state: &State, task: &TaskId| state.fitness(&state.tasks()[task]);
    let unfit =
        decider.state().jobs()[&job].minimum.iter().filter(|task| fitness(decider.state(), task) < (true, true));
    let mut unfit: Vec<TaskId> = unfit.copied().collect();
    unfit.sort_by_key(|task| fitness(decider.state(), task));
    let fittest = if unfit.is_empty() { Vec::new() } else { fittest_surplus(decider.state(), job) };
    for (minimum, surplus) in unfit.into_iter().zip(fittest) {
        let task = &decider.state().tasks()[&surplus];
        if fitness(decider.state(), &surplus) <= fitness(decider.state(), &minimum)
            || decider.state().is_replacement(task)
        {
            continue;
        }
        if limits::may_join_minimum(decider.state(), task, decider.state().tasks().get(&minimum)) {
            decider.emit(Event::Swapped { minimum, surplus });
        } else {
            // Look again in each round, since the quota may come free without any event about this job.
            replacing.insert(job);
        }
    }
}
