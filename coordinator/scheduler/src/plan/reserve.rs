//! Chooses the nodes that a waiting job should reserve: those expected to have room for it soonest.
//!
//! The results depend on the time only through [`State::tick`], so they can be cached until the next tick.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::filters::{closure_in_the_way, protected_until, spares_demoted};
use super::ledger::Ledger;
use super::request::Request;
use super::room::{has_room, tasks_fitting};
use crate::limits;
use crate::state::{Demand, Job, NodeId, ReclaimLevel, Resources, State, TICK, Task, UsageBasis};

/// The availability of a node on which the job could preempt everything in its way.
pub const READY: Time = Time(0);

/// The number of tasks for each chosen node, and when all of the nodes should be available.
#[derive(Debug, PartialEq)]
pub struct NodeChoice {
    pub tasks_by_node: BTreeMap<NodeId, u64>,
    pub start: Time,
}

/// When a node should have room for a demand, the node, and how many tasks it would take.
pub type Availability = (Time, NodeId, u64);

/// Compares every node; [`super::AvailabilityCache`] avoids that. `None` if no end of training would make room.
pub fn choose_nodes(state: &State, request: &Request) -> Option<NodeChoice> {
    choose_from(state, request, &all_availabilities(state, &request.demand))
}

pub fn all_availabilities(state: &State, demand: &Demand) -> BTreeSet<Availability> {
    let nodes = state.nodes().fitting(&demand.shape, reservable_level(demand));
    nodes.filter_map(|node| availability(state, demand, node)).collect()
}

pub fn availability(state: &State, demand: &Demand, node: NodeId) -> Option<Availability> {
    let tasks = most_tasks(state, demand, node, state.nodes()[node].room(reservable_level(demand)));
    Some((vacated_at(state, demand, node, tasks).filter(|_| tasks > 0)?, node, tasks))
}

pub fn choose_from(state: &State, request: &Request, all: &BTreeSet<Availability>) -> Option<NodeChoice> {
    let open = || all.iter().copied().filter(|&(ready, node, _)| is_open(state, request, node, ready));
    let hosts = hosts_left(state, request);
    let tasks_by_node = fill(state, request, open(), hosts).or_else(|| {
        let mut roomiest: Vec<Availability> = open().collect();
        roomiest.sort_by_key(|&(.., tasks)| Reverse(tasks));
        fill(state, request, roomiest.into_iter(), hosts)
    })?;
    Some(NodeChoice { start: start_on(state, request, &tasks_by_node)?, tasks_by_node })
}

/// The room that a demand can reserve. Preemptible training cannot keep guaranteed work out, so it would wait in vain
/// for that work's room.
fn reservable_level(demand: &Demand) -> ReclaimLevel {
    if demand.is_non_preemptible() { ReclaimLevel::WithoutTraining } else { ReclaimLevel::WithoutPreemptible }
}

/// False if no job with this demand could reserve nodes. This is far quicker than trying each job.
pub fn may_reserve_nodes(state: &State, demand: &Demand) -> bool {
    demand.count > 0 && has_room(state, demand, reservable_level(demand))
}

pub fn hosts_left(state: &State, request: &Request) -> u64 {
    Ledger::of_request(state, request, UsageBasis::holding(request.demand.tier)).hosts_left()
}

/// Assigns the request's tasks to its required nodes, and then to the others in order. `None` if they do not fit on
/// `most_hosts` nodes.
pub fn fill(
    state: &State,
    request: &Request,
    nodes: impl Iterator<Item = Availability>,
    most_hosts: u64,
) -> Option<BTreeMap<NodeId, u64>> {
    let shape = &request.demand.shape;
    if shape.required_among_others().next().is_none() {
        return fill_in_order(request, nodes, most_hosts);
    }
    let mut nodes: Vec<Availability> = nodes.collect();
    nodes.sort_by_key(|&(_, node, _)| !shape.requires_node(&state.nodes()[node].name));
    let chosen = fill_in_order(request, nodes.into_iter(), most_hosts)?;
    state.nodes().all_required(shape, |node| chosen.contains_key(&node)).then_some(chosen)
}

fn fill_in_order(
    request: &Request,
    nodes: impl Iterator<Item = Availability>,
    most_hosts: u64,
) -> Option<BTreeMap<NodeId, u64>> {
    let mut left = u64::from(request.demand.count);
    let counts = nodes.map_while(|(_, node, tasks)| {
        let tasks = tasks.min(left);
        left -= tasks;
        (tasks > 0).then_some((node, tasks))
    });
    let tasks_by_node: BTreeMap<NodeId, u64> = counts.collect();
    (left == 0 && tasks_by_node.len() as u64 <= most_hosts).then_some(tasks_by_node)
}

pub fn start_on(state: &State, request: &Request, tasks_by_node: &BTreeMap<NodeId, u64>) -> Option<Time> {
    tasks_by_node
        .iter()
        .try_fold(READY, |start, (&node, &tasks)| Some(start.max(ready_at(state, request, node, tasks)?)))
}

pub fn ready_at(state: &State, request: &Request, node: NodeId, tasks: u64) -> Option<Time> {
    vacated_at(state, &request.demand, node, tasks).filter(|&ready| is_open(state, request, node, ready))
}

fn is_open(state: &State, request: &Request, node: NodeId, ready: Time) -> bool {
    !request.avoided.contains(&node)
        && closure_in_the_way(state, request.job, node, ready.max(state.tick() + TICK)).is_none()
}

fn most_tasks(state: &State, demand: &Demand, node: NodeId, room: Resources) -> u64 {
    let keeping_cores = limits::tasks_keeping_cores(state, demand, room.gpus.count().into(), room.cores);
    tasks_fitting(state, demand, node, room).min(keeping_cores)
}

fn vacated_at(state: &State, demand: &Demand, id: NodeId, tasks: u64) -> Option<Time> {
    let is_possible = most_tasks(state, demand, id, state.nodes()[id].room(reservable_level(demand))) >= tasks;
    is_possible.then(|| jobs_in_the_way(state, demand, id, tasks).next().map_or(READY, |(end, _)| end))
}

/// The jobs that must leave a node before it has room for `tasks`, with their expected ends, latest first.
pub fn jobs_in_the_way<'a>(
    state: &'a State,
    demand: &Demand,
    id: NodeId,
    tasks: u64,
) -> impl Iterator<Item = (Time, &'a Job)> {
    let tier = |task: &Task| if spares_demoted(demand) { task.tier } else { task.effective_tier() };
    let end = |task: &Task| match (tier(task), demand.is_non_preemptible()) {
        (Tier::Guaranteed, true) | (Tier::Preemptible, false) => state.expected_end(&state.jobs()[&task.job]),
        (Tier::Preemptible, true) => protected_until(state, &state.jobs()[&task.job], state.tick()),
        _ => None,
    };
    let promised = state.tasks_on(id).filter(|task| task.is_promised());
    let mut leaving: Vec<(Time, &Task)> = promised.filter_map(|task| Some((end(task)?, task))).collect();
    leaving.sort_by_key(|&(end, _)| Reverse(end));
    // Start from the empty node, and add jobs back, latest end first, for as long as the tasks still fit.
    let mut room = state.nodes()[id].room(reservable_level(demand));
    let may_stay = move |(_, task): &(Time, &Task)| {
        room = room - task.resources;
        most_tasks(state, demand, id, room) >= tasks
    };
    leaving.into_iter().skip_while(may_stay).map(|(end, task)| (end, &*state.jobs()[&task.job]))
}
