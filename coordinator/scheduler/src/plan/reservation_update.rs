//! Makes and updates a reservation. An update keeps the nodes that have already come free.

use std::collections::BTreeMap;

use neap_spec::ids::JobId;
use neap_spec::units::Time;

use super::request::Request;
use super::reserve::{Availability, NodeChoice, READY, fill, hosts_left, jobs_in_the_way, ready_at, start_on};
use crate::priority;
use crate::state::{NodeId, Reservation, ReservationTerm, State};

pub fn new_reservation(state: &State, request: &Request, choice: NodeChoice, ahead_of: Option<JobId>) -> Reservation {
    let term = ReservationTerm {
        began: state.now(),
        yields: state.is_in_a_backlog(request.job) && !request.job.is_expedited,
        ahead_of,
        ..ReservationTerm::default()
    };
    let term = updated_term(state, request, &choice.tasks_by_node, term);
    Reservation { tasks_by_node: choice.tasks_by_node, start: choice.start, planned_at: state.now(), term }
}

/// Whether to choose nodes again. To stay cheap, this does not compare all nodes.
pub fn needs_update(state: &State, request: &Request, reservation: &Reservation) -> bool {
    let Reservation { tasks_by_node, start, planned_at, term } = reservation;
    let mut others =
        state.nodes().fitting(&request.demand.shape, request.reach()).filter(|id| !tasks_by_node.contains_key(id));
    *planned_at < state.tick()
        || start_on(state, request, tasks_by_node) != Some(*start)
        || updated_term(state, request, tasks_by_node, *term) != *term
        || *start != READY && others.any(|node| ready_at(state, request, node, 1) == Some(READY))
}

/// Updates a reservation. It swaps a node only for one that is ready now or, at the end of a term, for one that should
/// be ready in under half the time.
pub fn update_reservation(state: &State, request: &Request, old: &Reservation, soonest: NodeChoice) -> Reservation {
    let (tick, is_over) = (state.tick(), old.term.ends() <= state.tick());
    let availability_of =
        |(&node, &tasks): (&NodeId, &u64)| Some((ready_at(state, request, node, tasks)?, node, tasks));
    let own: Vec<Availability> = old.tasks_by_node.iter().filter_map(availability_of).collect();
    let is_own = |node: NodeId| own.binary_search_by_key(&node, |each| each.1).is_ok();
    let mut nodes: Vec<Availability> =
        soonest.tasks_by_node.iter().filter(|each| !is_own(*each.0)).filter_map(availability_of).collect();
    nodes.extend(&own);
    let hosts = hosts_left(state, request);
    let mut choose = |may_guess: bool| {
        nodes.sort_by_key(|&(ready, node, _)| {
            let wait = ready.since(tick) * if is_own(node) { 1 } else { 2 };
            (ready != READY, !may_guess && !is_own(node), wait, !is_own(node), node)
        });
        fill(state, request, nodes.iter().copied(), hosts)
    };
    let chosen = choose(is_over);
    let has_moved = is_over && chosen != choose(false);
    let choice = chosen
        .and_then(|tasks_by_node| Some(NodeChoice { start: start_on(state, request, &tasks_by_node)?, tasks_by_node }));
    let NodeChoice { tasks_by_node, start } = choice.unwrap_or(soonest);
    let mut term = updated_term(state, request, &tasks_by_node, old.term);
    // Only backfilled jobs are still in the way, and they may run for days. A new term keeps the other nodes in use.
    let is_held_up_by_backfill = term.horizon == READY && start != READY;
    if has_moved || is_over && is_held_up_by_backfill {
        term = updated_term(state, request, &tasks_by_node, term.renewed(state.now()));
    }
    Reservation { tasks_by_node, start, planned_at: state.now(), term }
}

/// The term, with its horizon and `yields` recalculated from the jobs now in the way.
fn updated_term(
    state: &State,
    request: &Request,
    tasks_by_node: &BTreeMap<NodeId, u64>,
    term: ReservationTerm,
) -> ReservationTerm {
    let (job, mut horizon): (_, Time) = (request.job, READY);
    let mut yields = term.yields && !priority::is_overdue(state, job);
    for (end, other) in
        tasks_by_node.iter().flat_map(|(&node, &tasks)| jobs_in_the_way(state, &request.demand, node, tasks))
    {
        yields &= other.association() == job.association();
        if other.placed_at <= term.began {
            horizon = horizon.max(end);
        }
    }
    ReservationTerm { horizon, yields, ..term }
}
