//! Turns a plan into events.

use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;

use crate::decider::Decider;
use crate::plan::{self, Plan, Request};
use crate::state::{Allocation, Event, GpuSet, Node, NodeId, State, Task, TaskPhase, Victim};

/// Places a waiting job if a plan can be found, and returns whether it did.
pub fn try_to_place(decider: &mut Decider, job: JobId, tier: Tier) -> bool {
    let state = decider.state();
    for (minimum, surplus) in plan::find_swaps(state, &Request::job(state, &state.jobs()[&job])) {
        decider.emit(Event::Swapped { minimum, surplus });
    }
    let state = decider.state();
    let Some(plan) = plan::find(state, &Request::job(state, &state.jobs()[&job])) else { return false };
    place(decider, job, tier, plan);
    true
}

pub fn place(decider: &mut Decider, job: JobId, tier: Tier, mut plan: Plan) {
    swap_busy_victims(decider, &mut plan);
    let launch = decider.state().next_launch_id();
    let allocations = assign_task_ids(decider.state(), plan.allocations);
    decider.emit(Event::Placed { launch, job, tier, allocations, victims: plan.victims });
}

pub fn assign_task_ids(state: &State, planned: Vec<(NodeId, GpuSet)>) -> Vec<Allocation> {
    let allocation =
        |(task, (node, gpus))| Allocation { task: TaskId(task), node: state.nodes()[node].name.clone(), gpus };
    (state.last_ids().task + 1..).zip(planned).map(allocation).collect()
}

/// Returns the replica to stop in place of `victim`. If an equivalent minimum replica on the same node is less busy,
/// the two swap tiers and that one is stopped.
pub fn swap_for_less_busy(decider: &mut Decider, victim: TaskId) -> TaskId {
    let state = decider.state();
    let busy = &state.tasks()[&victim];
    // Another replica's share would free its part of another GPU.
    if state.jobs()[&busy.job].span() > 1 || state.spec(busy.job).shape.gpu_memory().is_some() {
        return victim;
    }
    let node: &Node = &state.nodes()[busy.node];
    let models = |task: &Task| task.resources.gpus.slots().map(|slot| &node.slots[slot].gpu.model).collect::<Vec<_>>();
    let is_equivalent = |task: &&Task| {
        (task.job, task.tier, &task.phase) == (busy.job, Tier::Minimum, &TaskPhase::Running)
            && state.health_rank(task) == state.health_rank(busy)
            && state.is_in_service(task)
            && models(task) == models(busy)
            && [task, busy].iter().all(|each| !state.jobs()[&busy.job].model.is_paired(each.id))
    };
    let idler = state
        .tasks_on(busy.node)
        .filter(|task| state.preemption_cost(task) < state.preemption_cost(busy))
        .filter(is_equivalent);
    let Some(idlest) = idler.min_by_key(|task| state.preemption_cost(task)).map(|task| task.id) else { return victim };
    decider.emit(Event::Swapped { minimum: idlest, surplus: victim });
    idlest
}

/// Applies [`swap_for_less_busy`] to each surplus victim, and moves the plan to the GPUs that will then be freed.
fn swap_busy_victims(decider: &mut Decider, plan: &mut Plan) {
    for victim in &mut plan.victims {
        let Victim::Surplus(task) = victim else { continue };
        let original = *task;
        *task = swap_for_less_busy(decider, original);
        let (from, to) = (&decider.state().tasks()[&original], &decider.state().tasks()[task]);
        let moved = |slot| from.resources.gpus.slots().zip(to.resources.gpus.slots()).find(|&(old, _)| old == slot);
        for (_, gpus) in plan.allocations.iter_mut().filter(|(node, _)| *node == from.node) {
            *gpus = gpus.slots().map(|slot| moved(slot).map_or(slot, |(_, new)| new)).collect();
        }
    }
}
