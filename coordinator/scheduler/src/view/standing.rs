//! A waiting job's place in line, its priority, and when it should start.

use std::collections::{BTreeMap, BTreeSet};

use neap_protocol::api::Standing;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use crate::plan::{self, Request};
use crate::priority::{self, FairShares};
use crate::state::{Job, NodeId, Place, RunTime, State, Total};
use crate::{limits, round};

pub fn standing(state: &State, fair_shares: &FairShares, job: &Job) -> Standing {
    let shares = fair_shares.current(state);
    let (is_held, own) = (state.is_held(job), priority::rank(state, job, &shares));
    let is_ahead = |place: &Place| {
        let other = &state.jobs()[&place.job];
        match other.tier().cmp(&job.tier()) {
            _ if is_held => *place < job.place(),
            order if order.is_eq() => priority::rank(state, other, &shares) > own,
            order => order.is_lt(),
        }
    };
    // Each set is in the order of its ranks, and a new job is the last of its own.
    let ahead = |places: &BTreeSet<Place>| match places.last() {
        Some(last) if *last == job.place() => places.len() - 1,
        Some(last) if is_ahead(last) => places.len(),
        _ => places.iter().take_while(|place| is_ahead(place)).count(),
    };
    let owners = state.index().waiting.iter().filter(|&owner| !is_held || owner == job.association());
    let lines = owners.flat_map(|owner| state.accounts()[owner].lines.values());
    let sets = lines.flat_map(|line| if is_held { &line.held } else { &line.queued }.by_terms());
    let (place, of) = sets.fold((1, 0), |(place, of), places| (place + ahead(places), of + places.len()));
    let (terms, run_time) = (priority::priority_terms(state, state.now(), job, &shares), state.run_time(job));
    Standing {
        place: place as u64,
        of: of as u64,
        overdue: own.is_overdue,
        priority: terms.total(),
        terms,
        waited_seconds: state.now().since(job.waiting_since()).as_secs(),
        expected_run_seconds: run_time.at_most().map(|_| run_time.expected().as_secs()),
    }
}

/// There is one for a job with a reservation, and for the first in line, unless it would rest on a mere guess.
pub fn expected_start(state: &State, job: &Job, standing: &Standing) -> Option<Time> {
    let demand = job.demand();
    let is_next = || standing.place == 1 && round::rivals(state, &demand).next().is_none();
    if state.is_held(job) || !demand.is_firm() || !state.has_reservation(job.id) && !is_next() {
        return None;
    }
    let (seats, start) = soonest_seats(state, &Request::job(state, job))?;
    let in_the_way = seats.keys().flat_map(|&node| state.tasks_on(node)).filter(|task| task.tier == Tier::Guaranteed);
    rests_on_evidence(state, start, in_the_way.map(|task| &*state.jobs()[&task.job]))
}

/// The nodes that a queued job has reserved, or else would, and when they should have its room.
pub fn soonest_seats(state: &State, request: &Request) -> Option<(BTreeMap<NodeId, u64>, Time)> {
    match state.reservations().get(&request.job.id) {
        Some(reservation) => Some((reservation.seats.clone(), reservation.start)),
        None => plan::choose_nodes(state, request).map(|gathering| (gathering.seats, gathering.start)),
    }
}

/// When the limits that hold a job should have room for it.
pub fn known_release(state: &State, job: &Job) -> Option<Time> {
    let demand = job.demand();
    let checks = limits::checks(state, job.association(), &demand, Total::holding(demand.tier));
    rests_on_evidence(state, round::estimate_release(state, job)?.release, limits::jobs_counted(state, job, &checks))
}

fn rests_on_evidence<'a>(state: &State, time: Time, jobs: impl Iterator<Item = &'a Job>) -> Option<Time> {
    let mut awaited = jobs.filter(|job| state.expected_end(job).is_some_and(|end| end <= time));
    let is_known = |job: &Job| job.expected.is_some() || matches!(state.run_time(job), RunTime::Limit(_));
    awaited.all(is_known).then_some(time.max(state.now()))
}
