//! How much of a limit a job needs that takes whole nodes, whose sizes are not known until it is placed.
//!
//! The job is held until its limits have room for the smallest nodes that suit it. It is then placed only on nodes for
//! which they have room, and is charged for those that it gets.

use neap_policy::{Limit, TaskSize};
use neap_spec::amount::Amount;
use neap_spec::job::NodeSize;

use super::checks::LimitCheck;
use crate::state::{Demand, NodeType, State};

/// The size that each of the demand's tasks counts for.
pub fn task_size(state: &State, demand: &Demand) -> TaskSize {
    let whole = || demand.shape.largest_node.as_deref().copied().or_else(|| smallest_nodes(state, demand));
    demand.shape.exclusive.then(whole).flatten().map_or((&demand.shape).into(), as_task)
}

fn as_task(NodeSize { gpus, cores, memory }: NodeSize) -> TaskSize {
    TaskSize { gpus: Amount::whole(gpus), cores, memory }
}

/// A size that covers the required nodes, and enough of the smallest others. `None` if too few nodes suit the demand.
fn smallest_nodes(state: &State, demand: &Demand) -> Option<NodeSize> {
    let required = demand.shape.required_nodes().filter_map(|name| state.nodes().registered(name));
    let mut size =
        required.map(|id| NodeType::of(&state.nodes()[id]).size()).fold(NodeSize::default(), NodeSize::covering);
    let sizes = suitable_sizes(state, demand);
    let is_enough = |size: NodeSize| {
        let covered = sizes.iter().filter(|(each, _)| each.is_within(size));
        covered.map(|(_, nodes)| nodes).sum::<u64>() >= demand.count.into()
    };
    for &(next, _) in &sizes {
        if is_enough(size) {
            break;
        }
        size = size.covering(next);
    }
    is_enough(size).then_some(size)
}

/// The sizes of the nodes that suit the demand, smallest first, each with a number of nodes.
fn suitable_sizes(state: &State, demand: &Demand) -> Vec<(NodeSize, u64)> {
    let node_types = state.nodes().node_types_for(&demand.shape);
    let suitable = node_types.iter().filter(|(node_type, _)| node_type.capacity(&demand.shape) > 0);
    let mut sizes: Vec<_> = suitable.map(|(node_type, &nodes)| (node_type.size(), nodes)).collect();
    sizes.sort();
    sizes
}

/// A size that covers every suitable node for which the checks have room. `None` if none of them depends on sizes.
pub fn largest_node(state: &State, demand: &Demand, checks: &[LimitCheck]) -> Option<NodeSize> {
    // The GPUs of a model whose limit is exceeded are avoided altogether.
    let binding = || {
        let by_size = checks.iter().filter(|check| !matches!(check.limit, Limit::RunningJobs | Limit::Nodes));
        by_size.filter(|check| check.model().is_none() || !check.is_over())
    };
    binding().next()?;
    let has_room = |&size: &NodeSize| {
        let needed = |check: &LimitCheck| check.limit.per_task(as_task(size)).saturating_mul(demand.count.into());
        binding().all(|check| !LimitCheck { needed: needed(check), ..*check }.is_over())
    };
    let sizes = suitable_sizes(state, demand).into_iter().map(|(size, _)| size);
    Some(sizes.filter(has_room).fold(NodeSize::default(), NodeSize::covering))
}
