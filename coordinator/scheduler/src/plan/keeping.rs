//! Brings a reservation up to date, without losing what it has gathered. [`Term`] says why that is enough.

use std::collections::BTreeMap;

use neap_spec::ids::JobId;
use neap_spec::units::Time;

use super::Request;
use super::gathering::{Gathering, Prospect, READY, fill, hosts_left, in_the_way, ready_at, start_on};
use crate::state::{NodeId, Reservation, State, Term};

pub fn reserve(state: &State, request: &Request, gathering: Gathering, ahead_of: Option<JobId>) -> Reservation {
    let term = Term { began: state.now, yields: state.is_in_a_backlog(request.job), ahead_of, ..Term::default() };
    let term = reviewed(state, request, &gathering.seats, term);
    Reservation { seats: gathering.seats, start: gathering.start, planned_at: state.now, term }
}

/// Whether to gather anew, without looking at more nodes than the job needs.
pub fn is_outdated(state: &State, request: &Request, reservation: &Reservation) -> bool {
    let Reservation { seats, start, planned_at, term } = reservation;
    let mut others = state.nodes.fitting(&request.demand.shape, request.reach()).filter(|id| !seats.contains_key(id));
    *planned_at < state.tick()
        || start_on(state, request, seats) != Some(*start)
        || reviewed(state, request, seats, *term) != *term
        || *start != READY && others.any(|node| ready_at(state, request, node, 1) == Some(READY))
}

/// A node is given up for one that is ready, or at the end of a term for one that should take under half as long.
pub fn keep(state: &State, request: &Request, old: &Reservation, soonest: Gathering) -> Reservation {
    let (tick, is_over) = (state.tick(), old.term.ends() <= state.tick());
    let prospect = |(&node, &tasks): (&NodeId, &u64)| Some((ready_at(state, request, node, tasks)?, node, tasks));
    let own: Vec<Prospect> = old.seats.iter().filter_map(prospect).collect();
    let is_own = |node: NodeId| own.binary_search_by_key(&node, |each| each.1).is_ok();
    let mut nodes: Vec<Prospect> = soonest.seats.iter().filter(|each| !is_own(*each.0)).filter_map(prospect).collect();
    nodes.extend(&own);
    let hosts = hosts_left(state, request);
    let mut choose = |may_guess: bool| {
        nodes.sort_by_key(|&(ready, node, _)| {
            let wait = ready.since(tick) * if is_own(node) { 1 } else { 2 };
            (ready != READY, !may_guess && !is_own(node), wait, !is_own(node), node)
        });
        fill(request, nodes.iter().copied(), hosts)
    };
    let chosen = choose(is_over);
    let has_moved = is_over && chosen != choose(false);
    let gathering = chosen.and_then(|seats| Some(Gathering { start: start_on(state, request, &seats)?, seats }));
    let Gathering { seats, start } = gathering.unwrap_or(soonest);
    let mut term = reviewed(state, request, &seats, old.term);
    // What it let in has stayed, and may stay for days. The rest of the room must not idle meanwhile.
    let is_misled = term.horizon == READY && start != READY;
    if has_moved || is_over && is_misled {
        term = reviewed(state, request, &seats, term.renewed(state.now));
    }
    Reservation { seats, start, planned_at: state.now, term }
}

/// The term, with what follows from the work that is in the way now.
fn reviewed(state: &State, request: &Request, seats: &BTreeMap<NodeId, u64>, term: Term) -> Term {
    let (job, mut horizon): (_, Time) = (request.job, READY);
    let mut yields = term.yields && !state.is_overdue(job);
    for (end, other) in seats.iter().flat_map(|(&node, &tasks)| in_the_way(state, &request.demand, node, tasks)) {
        yields &= other.association() == job.association();
        if other.placed_at <= term.began {
            horizon = horizon.max(end);
        }
    }
    Term { horizon, yields, ..term }
}
