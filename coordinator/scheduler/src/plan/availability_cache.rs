//! A cache of when each node should have room, for each demand that has reserved since the last tick.
//!
//! Only the first choice for a demand compares every node. Later ones recalculate just the nodes that have changed.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::units::Time;

use super::request::Request;
use super::reserve::{Availability, NodeChoice, all_availabilities, availability, choose_from, choose_nodes};
use crate::state::{Demand, NodeId, State};

/// Each cached demand takes memory for every node.
const MAX_DEMANDS: usize = 32;

#[derive(Clone, Default)]
pub struct AvailabilityCache {
    tick: Time,
    by_demand: BTreeMap<Demand, SortedNodes>,
}

#[derive(Clone)]
struct SortedNodes {
    soonest_first: BTreeSet<Availability>,
    by_node: BTreeMap<NodeId, Availability>,
    stale: BTreeSet<NodeId>,
}

impl AvailabilityCache {
    /// Marks the `changed` nodes stale, or clears the cache at a new tick. Call it after events, before choosing.
    pub fn invalidate(&mut self, tick: Time, changed: &BTreeSet<NodeId>) {
        if std::mem::replace(&mut self.tick, tick) != tick || self.by_demand.len() > MAX_DEMANDS {
            self.by_demand.clear();
        }
        self.by_demand.values_mut().for_each(|order| order.stale.extend(changed));
    }

    /// Gives the same result as [`choose_nodes`].
    pub fn choose_nodes(&mut self, state: &State, request: &Request) -> Option<NodeChoice> {
        let demand = &request.demand;
        // Training has one task per node, so demands that differ only in their count share an entry.
        let key = Demand { count: if demand.is_training() { 1 } else { demand.count }, queue: None, ..demand.clone() };
        let order = self.by_demand.entry(key).or_insert_with(|| {
            let soonest_first = all_availabilities(state, demand);
            let by_node = soonest_first.iter().map(|&each| (each.1, each)).collect();
            SortedNodes { soonest_first, by_node, stale: BTreeSet::new() }
        });
        for node in std::mem::take(&mut order.stale) {
            order.by_node.remove(&node).map(|old| order.soonest_first.remove(&old));
            let new = availability(state, demand, node);
            order.by_node.extend(new.map(|new| (node, new)));
            order.soonest_first.extend(new);
        }
        let choice = choose_from(state, request, &order.soonest_first);
        debug_assert_eq!(choice, choose_nodes(state, request), "a change to a node went unnoticed");
        choice
    }
}
