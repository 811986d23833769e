//! Chooses the nodes that a waiting job should gather: those that are expected to have its room soonest.
//!
//! The answers here depend on the time only through the tick.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::{Ledger, Request};
use crate::state::{Demand, Job, Level, NodeId, Resources, State, TICK, Task, Total};

/// Nothing that the job cannot preempt is in its way.
pub(super) const READY: Time = Time(0);

#[derive(Debug, PartialEq)]
pub struct Gathering {
    pub seats: BTreeMap<NodeId, u64>,
    pub start: Time,
}

/// When a node should have room for a demand, and for how many of its tasks.
pub(super) type Prospect = (Time, NodeId, u64);

/// `None` if no end of training would make room. It compares every node; see [`super::Prospects`].
pub fn gather(state: &State, request: &Request) -> Option<Gathering> {
    gather_from(state, request, &all_prospects(state, &request.demand))
}

pub(super) fn all_prospects(state: &State, demand: &Demand) -> BTreeSet<Prospect> {
    let nodes = state.nodes.fitting(&demand.shape, in_prospect(demand));
    nodes.filter_map(|node| prospect(state, demand, node)).collect()
}

pub(super) fn prospect(state: &State, demand: &Demand, node: NodeId) -> Option<Prospect> {
    let tasks = most_seats(state, demand, node, state.nodes[node].room(in_prospect(demand)));
    Some((vacated_at(state, demand, node, tasks).filter(|_| tasks > 0)?, node, tasks))
}

pub(super) fn gather_from(state: &State, request: &Request, all: &BTreeSet<Prospect>) -> Option<Gathering> {
    let open = || all.iter().copied().filter(|&(ready, node, _)| is_open(state, request, node, ready));
    let hosts = hosts_left(state, request);
    let seats = fill(request, open(), hosts).or_else(|| {
        let mut roomiest: Vec<Prospect> = open().collect();
        roomiest.sort_by_key(|&(.., tasks)| Reverse(tasks));
        fill(request, roomiest.into_iter(), hosts)
    })?;
    Some(Gathering { start: start_on(state, request, &seats)?, seats })
}

/// The room that a demand can hope to gather. Preemptible training keeps only its equals out, so it would wait in vain
/// for guaranteed work to end.
fn in_prospect(demand: &Demand) -> Level {
    if demand.is_firm() { Level::WithoutTraining } else { Level::WithoutBorrowers }
}

/// False if no job with this demand could gather, which is far quicker to learn than by trying each.
pub fn may_gather(state: &State, demand: &Demand) -> bool {
    demand.count > 0 && state.has_room(demand, in_prospect(demand))
}

pub(super) fn hosts_left(state: &State, request: &Request) -> u64 {
    Ledger::of_request(state, request, Total::holding(request.demand.tier)).hosts_left()
}

pub(super) fn fill(
    request: &Request,
    nodes: impl Iterator<Item = Prospect>,
    most_hosts: u64,
) -> Option<BTreeMap<NodeId, u64>> {
    let mut left = u64::from(request.demand.count);
    let shares = nodes.map_while(|(_, node, tasks)| {
        let tasks = tasks.min(left);
        left -= tasks;
        (tasks > 0).then_some((node, tasks))
    });
    let seats: BTreeMap<NodeId, u64> = shares.collect();
    (left == 0 && seats.len() as u64 <= most_hosts).then_some(seats)
}

pub(super) fn start_on(state: &State, request: &Request, seats: &BTreeMap<NodeId, u64>) -> Option<Time> {
    seats.iter().try_fold(READY, |start, (&node, &tasks)| Some(start.max(ready_at(state, request, node, tasks)?)))
}

pub(super) fn ready_at(state: &State, request: &Request, node: NodeId, tasks: u64) -> Option<Time> {
    vacated_at(state, &request.demand, node, tasks).filter(|&ready| is_open(state, request, node, ready))
}

fn is_open(state: &State, request: &Request, node: NodeId, ready: Time) -> bool {
    !request.avoided.contains(&node)
        && state.drain_in_the_way(request.job, node, ready.max(state.tick() + TICK)).is_none()
}

fn most_seats(state: &State, demand: &Demand, node: NodeId, room: Resources) -> u64 {
    let keeping_cores = state.seats_keeping_cores(demand, room.gpus.count().into(), room.cores);
    state.seats(demand, node, room).min(keeping_cores)
}

fn vacated_at(state: &State, demand: &Demand, id: NodeId, tasks: u64) -> Option<Time> {
    let is_possible = most_seats(state, demand, id, state.nodes[id].room(in_prospect(demand))) >= tasks;
    is_possible.then(|| in_the_way(state, demand, id, tasks).next().map_or(READY, |(end, _)| end))
}

/// The jobs that should leave a node before it has room for so many tasks, and when. The last to go comes first.
pub fn in_the_way<'a>(
    state: &'a State,
    demand: &Demand,
    id: NodeId,
    tasks: u64,
) -> impl Iterator<Item = (Time, &'a Job)> {
    let end = |task: &Task| match (task.tier, demand.is_firm()) {
        (Tier::Guaranteed, true) | (Tier::Preemptible, false) => state.expected_end(&state.jobs[&task.job]),
        (Tier::Preemptible, true) => state.protected_until(&state.jobs[&task.job], state.tick()),
        _ => None,
    };
    let promised = state.tasks_on(id).filter(|task| task.is_promised());
    let mut leaving: Vec<(Time, &Task)> = promised.filter_map(|task| Some((end(task)?, task))).collect();
    leaving.sort_by_key(|&(end, _)| Reverse(end));
    // From the empty node back in time, for as long as the tasks would still fit.
    let mut room = state.nodes[id].room(in_prospect(demand));
    let may_stay = move |(_, task): &(Time, &Task)| {
        room = room - task.resources;
        most_seats(state, demand, id, room) >= tasks
    };
    leaving.into_iter().skip_while(may_stay).map(|(end, task)| (end, &*state.jobs[&task.job]))
}
