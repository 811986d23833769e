//! Brings a minimum that has become crowded back apart, under `--spread`.
//!
//! It swaps tiers with surplus on an emptier node if it can, which restarts nothing. Otherwise it replaces one replica
//! at a time. Each step takes a replica off the fullest of the nodes concerned, so the steps end.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;

use super::minimums::ReplacingJobs;
use crate::decider::Decider;
use crate::limits;
use crate::plan::{self, Plan, Request};
use crate::state::{Event, Job, NodeId, Stage, State, Task};

pub fn spread_by_swapping(decider: &mut Decider, replacing: &mut ReplacingJobs, id: JobId) {
    while let Some((minimum, surplus)) = next_swap(decider.state(), &decider.state().jobs()[&id]) {
        decider.emit(Event::Swapped { minimum, surplus });
    }
    // Look again in each round, since room may come free without any event about this job.
    if !crowded_replicas(decider.state(), &decider.state().jobs()[&id]).is_empty() {
        replacing.insert(id);
    }
}

fn next_swap(state: &State, job: &Job) -> Option<(TaskId, TaskId)> {
    crowded_replicas(state, job).into_iter().find_map(|old| {
        let spreads = spreads_in_place_of(state, old);
        let may_stand_in = |new: &&Task| {
            new.stage() == Some(Stage::Started)
                && !job.model.is_paired(new.id)
                && state.health_rank(new) >= state.health_rank(old)
                && state.nodes_of_replica(new).all(|node| is_lasting(state, node))
                && spreads(new)
                && limits::may_join_minimum(state, new, Some(old))
        };
        job.surplus.iter().map(|new| &state.tasks()[new]).find(may_stand_in).map(|new| (old.id, new.id))
    })
}

/// The started replicas of a minimum that is to be spread which share a node with another, most crowded first.
pub fn crowded_replicas<'a>(state: &'a State, job: &'a Job) -> Vec<&'a Task> {
    if !job.spec.serving.spread {
        return Vec::new();
    }
    let counts = plan::minimum_by_node(state, job, None);
    let sharing = |task: &Task| plan::crowding(state, &counts, task);
    let mut crowded: Vec<&Task> = job.minimum.iter().rev().map(|task| &state.tasks()[task]).collect();
    crowded.retain(|task| task.stage() == Some(Stage::Started) && !job.model.is_paired(task.id) && sharing(task) > 1);
    crowded.sort_by_cached_key(|task| Reverse(sharing(task)));
    crowded
}

/// A test of whether a minimum that is to be spread would be less crowded with another replica in place of `old`.
pub fn spreads_in_place_of<'a>(state: &'a State, old: &Task) -> impl Fn(&Task) -> bool + use<'a> {
    let job = &state.jobs()[&old.job];
    let applies = job.spec.serving.spread && old.tier == Tier::Minimum;
    let others = if applies { plan::minimum_by_node(state, job, Some(old.id)) } else { BTreeMap::new() };
    let before = plan::crowding(state, &others, old);
    move |new| plan::crowding(state, &others, new) < before
}

/// Finds room for a replacement of `old` on emptier nodes. The move is optional, so it leaves `frozen` nodes alone.
pub fn room_apart(state: &State, request: &Request, old: &Task, frozen: &[NodeId]) -> Option<Plan> {
    let closed = || state.nodes().ids().filter(|&node| !is_lasting(state, node)).chain(frozen.iter().copied());
    let search = |capped: &Request| plan::for_replacement(state, &capped.without_nodes(closed()), true);
    let others = plan::crowding(state, &plan::minimum_by_node(state, request.job, Some(old.id)), old);
    let better = search(&plan::at_most_per_node(state, request, Some(old.id), others))?;
    Some(plan::spread_out(state, request, Some(old.id), better, search))
}

/// Whether a minimum on the node would be in nobody's way, and would not soon have to move again.
fn is_lasting(state: &State, node: NodeId) -> bool {
    state.nodes()[node].takes_tasks()
        && state.reserved_for(node).is_none()
        && !state.planned_drains().contains_key(&node)
}
