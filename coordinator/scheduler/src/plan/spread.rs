//! `--spread`: how crowded a model's minimum is, and searches that keep it apart.

use std::collections::BTreeMap;

use neap_spec::ids::TaskId;

use super::Plan;
use super::request::{NodeCaps, Request};
use crate::state::{Job, NodeId, State, Task};

/// How many tasks of the job's minimum each node has, not counting the replica `except`. A replica that is being
/// replaced counts where its replacement is.
pub fn minimum_by_node(state: &State, job: &Job, except: Option<TaskId>) -> BTreeMap<NodeId, u64> {
    let successor = |old: TaskId| job.model.replacing.iter().find(|pair| *pair.1 == old).map_or(old, |pair| *pair.0);
    let mut counts = BTreeMap::new();
    for &replica in job.minimum.iter().filter(|&&replica| Some(replica) != except) {
        state
            .nodes_of_replica(&state.tasks()[&successor(replica)])
            .for_each(|node| *counts.entry(node).or_default() += 1);
    }
    counts
}

/// The most tasks that `counts` has on any of the replica's nodes.
pub fn crowding(state: &State, counts: &BTreeMap<NodeId, u64>, replica: &Task) -> u64 {
    state.nodes_of_replica(replica).filter_map(|node| counts.get(&node).copied()).max().unwrap_or(0)
}

/// The request, capped so that no node which it uses has more than `most` tasks of the minimum.
pub fn at_most_per_node<'a>(state: &State, request: &Request<'a>, except: Option<TaskId>, most: u64) -> Request<'a> {
    let held = minimum_by_node(state, request.job, except).into_iter();
    let by_node = held.map(|(node, tasks)| (node, most.saturating_sub(tasks))).collect();
    Request { caps: Some(NodeCaps { by_node, elsewhere: most }), ..request.clone() }
}

/// The most evenly spread plan that `search` finds, or else `packed`, which it found with no cap.
pub fn spread_out(
    state: &State,
    request: &Request,
    except: Option<TaskId>,
    packed: Plan,
    search: impl Fn(&Request) -> Option<Plan>,
) -> Plan {
    let mut counts = minimum_by_node(state, request.job, except);
    packed.allocations.iter().for_each(|(node, _)| *counts.entry(*node).or_default() += 1);
    let fullest = packed.allocations.iter().map(|(node, _)| counts[node]).max().unwrap_or(0);
    (1..fullest).find_map(|most| search(&at_most_per_node(state, request, except, most))).unwrap_or(packed)
}
