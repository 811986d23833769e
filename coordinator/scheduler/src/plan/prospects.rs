//! The nodes in the order in which they should have room, kept for each demand that has gathered since the last tick.
//! So only the first gathering compares every node, and the later ones only those that have changed.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::units::Time;

use super::Request;
use super::gathering::{Gathering, Prospect, all_prospects, gather_from, prospect};
use crate::state::{Demand, NodeId, State};

/// Each takes memory for every node.
const MOST_DEMANDS: usize = 32;

#[derive(Clone, Default)]
pub struct Prospects {
    tick: Time,
    by_demand: BTreeMap<Demand, Order>,
}

#[derive(Clone)]
struct Order {
    soonest_first: BTreeSet<Prospect>,
    by_node: BTreeMap<NodeId, Prospect>,
    stale: BTreeSet<NodeId>,
}

impl Prospects {
    /// Call it after any event, before [`Self::gather`].
    pub fn catch_up(&mut self, state: &mut State) {
        if std::mem::replace(&mut self.tick, state.tick()) != self.tick || self.by_demand.len() > MOST_DEMANDS {
            self.by_demand.clear();
        }
        let changed = std::mem::take(&mut state.touched.rooms);
        self.by_demand.values_mut().for_each(|order| order.stale.extend(&changed));
    }

    /// The same as [`super::gather`].
    pub fn gather(&mut self, state: &State, request: &Request) -> Option<Gathering> {
        let demand = &request.demand;
        // A node takes one task of training, however many the job has.
        let key = Demand { count: if demand.is_training() { 1 } else { demand.count }, queue: None, ..demand.clone() };
        let order = self.by_demand.entry(key).or_insert_with(|| {
            let soonest_first = all_prospects(state, demand);
            let by_node = soonest_first.iter().map(|&each| (each.1, each)).collect();
            Order { soonest_first, by_node, stale: BTreeSet::new() }
        });
        for node in std::mem::take(&mut order.stale) {
            order.by_node.remove(&node).map(|old| order.soonest_first.remove(&old));
            let new = prospect(state, demand, node);
            order.by_node.extend(new.map(|new| (node, new)));
            order.soonest_first.extend(new);
        }
        let gathering = gather_from(state, request, &order.soonest_first);
        debug_assert_eq!(gathering, super::gather(state, request), "a change to a node went unnoticed");
        gathering
    }
}
