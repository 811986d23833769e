//! Chooses the nodes that a waiting job should gather: those that are expected to have its room soonest.
//!
//! The answers here depend on the time only through the tick.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use neap_common::api::Tier;
use neap_common::units::Time;

use super::{Ledger, Request};
use crate::state::{Demand, Level, NodeId, Reservation, Resources, State, TICK, Task, Total};

/// Nothing that the job cannot preempt is in its way.
const READY: Time = Time(0);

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
    let nodes = state.nodes.fitting(&demand.shape, Level::WithoutTraining);
    nodes.filter_map(|node| prospect(state, demand, node)).collect()
}

pub(super) fn prospect(state: &State, demand: &Demand, node: NodeId) -> Option<Prospect> {
    let tasks = most_seats(state, demand, node, state.nodes[node].room(Level::WithoutTraining));
    Some((vacated_at(state, demand, node, tasks).filter(|_| tasks > 0)?, node, tasks))
}

pub(super) fn gather_from(state: &State, request: &Request, all: &BTreeSet<Prospect>) -> Option<Gathering> {
    let open = || all.iter().copied().filter(|&(ready, node, _)| is_open(state, request, node, ready));
    let hosts = Ledger::of_request(state, request, Total::HoldingGuaranteed).hosts_left();
    let seats = fill(request, open(), hosts).or_else(|| {
        let mut roomiest: Vec<Prospect> = open().collect();
        roomiest.sort_by_key(|&(.., tasks)| Reverse(tasks));
        fill(request, roomiest.into_iter(), hosts)
    })?;
    Some(Gathering { start: start_on(state, request, &seats)?, seats })
}

/// Whether to gather anew, without looking at more nodes than the job needs.
pub fn is_outdated(state: &State, request: &Request, reservation: &Reservation) -> bool {
    let Reservation { seats, start, planned_at } = reservation;
    let mut others = state.nodes.fitting(&request.demand.shape, request.reach()).filter(|id| !seats.contains_key(id));
    *planned_at < state.tick()
        || start_on(state, request, seats) != Some(*start)
        || *start != READY && others.any(|node| ready_at(state, request, node, 1) == Some(READY))
}

fn fill(request: &Request, nodes: impl Iterator<Item = Prospect>, most_hosts: u64) -> Option<BTreeMap<NodeId, u64>> {
    let mut left = u64::from(request.demand.count);
    let shares = nodes.map_while(|(_, node, tasks)| {
        let tasks = tasks.min(left);
        left -= tasks;
        (tasks > 0).then_some((node, tasks))
    });
    let seats: BTreeMap<NodeId, u64> = shares.collect();
    (left == 0 && seats.len() as u64 <= most_hosts).then_some(seats)
}

fn start_on(state: &State, request: &Request, seats: &BTreeMap<NodeId, u64>) -> Option<Time> {
    seats.iter().try_fold(READY, |start, (&node, &tasks)| Some(start.max(ready_at(state, request, node, tasks)?)))
}

fn ready_at(state: &State, request: &Request, node: NodeId, tasks: u64) -> Option<Time> {
    vacated_at(state, &request.demand, node, tasks).filter(|&ready| is_open(state, request, node, ready))
}

fn is_open(state: &State, request: &Request, node: NodeId, ready: Time) -> bool {
    state.drain_in_the_way(request.job, node, ready.max(state.tick() + TICK)).is_none()
}

fn most_seats(state: &State, demand: &Demand, node: NodeId, room: Resources) -> u64 {
    let keeping_cores = state.seats_keeping_cores(demand, room.gpus.count().into(), room.cores);
    state.seats(demand, node, room).min(keeping_cores)
}

fn vacated_at(state: &State, demand: &Demand, id: NodeId, tasks: u64) -> Option<Time> {
    let end = |task: &Task| match task.tier {
        Tier::Guaranteed => state.expected_end(&state.jobs[&task.job]),
        Tier::Preemptible => state.protected_until(&state.jobs[&task.job], state.tick()),
        Tier::Minimum | Tier::Surplus => None,
    };
    let promised = state.tasks_on(id).filter(|task| task.is_promised());
    let mut leaving: Vec<(Time, Resources)> = promised.filter_map(|task| Some((end(task)?, task.resources))).collect();
    leaving.sort_unstable_by_key(|&(end, _)| Reverse(end));
    // From the empty node back in time, for as long as the tasks would still fit.
    let mut room = state.nodes[id].room(Level::WithoutTraining);
    if most_seats(state, demand, id, room) < tasks {
        return None;
    }
    let last_in_the_way = leaving.into_iter().find(|&(_, resources)| {
        room = room - resources;
        most_seats(state, demand, id, room) < tasks
    });
    Some(last_in_the_way.map_or(READY, |(end, _)| end))
}
