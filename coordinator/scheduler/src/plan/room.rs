//! How many tasks the hardware takes, before limits and filters.

use neap_spec::states::Tier;

use crate::state::{Demand, NodeId, ReclaimLevel, Resources, State};

/// A sort key that puts the fullest node first: the room that work of this tier could get there by preemption.
pub fn fullness(state: &State, node: NodeId, tier: Tier) -> (u32, u64) {
    let room = state.nodes()[node].room(ReclaimLevel::within_reach_of(tier));
    (room.gpus.count(), room.cores)
}

/// Whether the nodes have room for the demand, ignoring limits and filters.
pub fn has_room(state: &State, demand: &Demand, level: ReclaimLevel) -> bool {
    has_room_within(state, demand, level, |_| u64::MAX)
}

/// Like [`has_room`], but with at most `most(node)` tasks on each node.
pub fn has_room_within(state: &State, demand: &Demand, level: ReclaimLevel, most: impl Fn(NodeId) -> u64) -> bool {
    let tasks_on = |node| tasks_fitting(state, demand, node, state.nodes()[node].room(level)).min(most(node));
    if !state.nodes().all_required(&demand.shape, |node| tasks_on(node) > 0) {
        return false;
    }
    let mut missing = u64::from(demand.count);
    let mut nodes = state.nodes().fitting(&demand.shape, level);
    while missing > 0 {
        let Some(node) = nodes.next() else { return false };
        missing = missing.saturating_sub(tasks_on(node));
    }
    true
}

/// How many of the demand's tasks fit in this room on a node.
pub fn tasks_fitting(state: &State, demand: &Demand, node: NodeId, room: Resources) -> u64 {
    state.nodes()[node].capacity(&demand.shape, room).min(demand.most_per_node())
}
