//! Chooses the nodes that a waiting job should gather: those that are expected to have its room soonest.
//!
//! The answers here depend on the time only through the tick.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use neap_common::api::Tier;
use neap_common::units::Time;

use super::{Ledger, Request};
use crate::state::{Level, NodeId, Reservation, Resources, State, TICK, Task, Total};

/// Nothing that the job cannot preempt is in its way.
const READY: Time = Time(0);

pub struct Gathering {
    pub seats: BTreeMap<NodeId, u64>,
    pub start: Time,
}

/// `None` if no end of training would make room.
pub fn gather(state: &State, request: &Request) -> Option<Gathering> {
    let seat = |node| {
        let tasks = most_seats(state, request, node, state.nodes[node].room(Level::WithoutTraining));
        Some((ready_at(state, request, node, tasks).filter(|_| tasks > 0)?, node, tasks))
    };
    let mut nodes: Vec<_> =
        state.nodes.fitting(&request.demand.shape, Level::WithoutTraining).filter_map(seat).collect();
    nodes.sort_unstable();
    let hosts = Ledger::of_request(state, request, Total::HoldingGuaranteed).hosts_left();
    let seats = fill(request, &nodes, hosts).or_else(|| {
        nodes.sort_by_key(|&(.., tasks)| Reverse(tasks));
        fill(request, &nodes, hosts)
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

fn fill(request: &Request, nodes: &[(Time, NodeId, u64)], most_hosts: u64) -> Option<BTreeMap<NodeId, u64>> {
    let mut left = u64::from(request.demand.count);
    let shares = nodes.iter().map_while(|&(_, node, tasks)| {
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

fn most_seats(state: &State, request: &Request, node: NodeId, room: Resources) -> u64 {
    let keeping_cores = state.seats_keeping_cores(&request.demand, room.gpus.count().into(), room.cores);
    state.seats(&request.demand, node, room).min(keeping_cores)
}

fn ready_at(state: &State, request: &Request, id: NodeId, tasks: u64) -> Option<Time> {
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
    if most_seats(state, request, id, room) < tasks {
        return None;
    }
    let last_in_the_way = leaving.into_iter().find(|&(_, resources)| {
        room = room - resources;
        most_seats(state, request, id, room) < tasks
    });
    let ready = last_in_the_way.map_or(READY, |(end, _)| end);
    state.drain_in_the_way(request.job, id, ready.max(state.tick() + TICK)).is_none().then_some(ready)
}
