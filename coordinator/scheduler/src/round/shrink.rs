//! Stops surplus that a lower maximum, load or limit no longer allows.

use std::cmp::Reverse;

use neap_policy::Limit;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;

use super::minimums::{ReplacingJobs, make_healthiest_the_minimum};
use super::placement::swap_for_less_busy;
use super::spreading::spread_by_swapping;
use crate::decider::Decider;
use crate::limits::{self, LimitCheck};
use crate::plan::{self, Ledger};
use crate::state::{Event, Job, ReclaimLevel, Sign, UsageBasis, Victim};

/// Stops surplus beyond what the job wants now. Unready replicas go first, then those on the emptiest nodes, so that
/// whole nodes come free.
pub fn shrink_to_maximum(decider: &mut Decider, replacing: &mut ReplacingJobs, id: JobId) {
    make_healthiest_the_minimum(decider, replacing, id);
    spread_by_swapping(decider, replacing, id);
    let is_too_large =
        |job: &Job| job.minimum.len() + job.surplus.len() > job.wanted_replicas() as usize + job.model.replacing.len();
    let state = decider.state();
    let job = &state.jobs()[&id];
    if !is_too_large(job) {
        return;
    }
    let mut replicas: Vec<TaskId> = job.surplus.iter().copied().collect();
    replicas.sort_by_cached_key(|id| {
        let task = &state.tasks()[id];
        let room = |level| state.nodes()[task.node].room(level).gpus.count();
        let is_out_of_service = state.nodes_of_replica(task).any(|node| !state.nodes()[node].takes_tasks());
        let is_unready = !state.is_ready(task);
        let node_cost: u64 = state.tasks_on(task.node).map(|each| state.preemption_cost(each)).sum();
        let node = (room(ReclaimLevel::WithoutSurplus), room(ReclaimLevel::Unpromised), Reverse(node_cost), task.node);
        (
            state.is_replacement(task),
            Reverse((is_unready, is_out_of_service, node)),
            state.preemption_cost(task),
            Reverse(task.id),
        )
    });
    for task in replicas {
        if is_too_large(&decider.state().jobs()[&id]) {
            shrink(decider, task);
        }
    }
}

fn shrink(decider: &mut Decider, task: TaskId) {
    let task = swap_for_less_busy(decider, task);
    decider.emit(Event::Shrunk { task });
}

/// Stops as little of an association's surplus as brings it back within its limits.
pub fn shrink_to_limits(decider: &mut Decider, association: &Association) {
    let state = decider.state();
    if state.accounts()[association].with_surplus.is_empty() {
        return;
    }
    let mut ledger = Ledger::of_association(state, association);
    // If other work exceeds a limit by itself, the best result is that no surplus adds to it.
    let floor = |each: LimitCheck| {
        limits::limit_usage(state, association, each.scope, UsageBasis::PromisedWithoutSurplus).used(each.limit)
    };
    let ceilings: Vec<u64> = ledger.checks().map(|check| check.allowed.max(floor(check))).collect();
    let fits = |ledger: &Ledger| ledger.checks().zip(&ceilings).all(|(check, &most)| check.in_use <= most);
    if fits(&ledger) {
        return;
    }
    let lacks_hosts = ledger.checks().any(|check| check.limit == Limit::Nodes && check.in_use > check.allowed);
    let mut leaving = plan::reprieve_order(state, state.surplus_of(association), lacks_hosts);
    leaving.iter().for_each(|&task| ledger.count(Victim::Surplus(task), Sign::Add));
    leaving.retain(|&task| {
        ledger.count(Victim::Surplus(task), Sign::Remove);
        let must_leave = !fits(&ledger);
        if must_leave {
            ledger.count(Victim::Surplus(task), Sign::Add);
        }
        must_leave
    });
    leaving.into_iter().for_each(|task| shrink(decider, task));
}
