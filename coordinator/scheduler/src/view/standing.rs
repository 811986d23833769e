//! A waiting job's place in the queue, its priority, and when it should start.

use std::collections::{BTreeMap, BTreeSet};

use neap_protocol::api::Standing;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use crate::plan::{self, Request};
use crate::priority::{self, FairShares};
use crate::state::{Job, NodeId, QueuePosition, RunTime, State, UsageBasis};
use crate::{limits, round};

pub fn standing(state: &State, fair_shares: &FairShares, job: &Job) -> Standing {
    let shares = fair_shares.current(state);
    let (is_held, own) = (state.is_held(job), priority::rank(state, job, &shares));
    let is_ahead = |position: &QueuePosition| {
        let other = &state.jobs()[&position.job];
        match other.tier().cmp(&job.tier()) {
            _ if is_held => *position < job.queue_position(),
            order if order.is_eq() => priority::rank(state, other, &shares) > own,
            order => order.is_lt(),
        }
    };
    // Each subclass is in order of rank, and a new job is the last of its subclass.
    let ahead = |positions: &BTreeSet<QueuePosition>| match positions.last() {
        Some(last) if *last == job.queue_position() => positions.len() - 1,
        Some(last) if is_ahead(last) => positions.len(),
        _ => positions.iter().take_while(|position| is_ahead(position)).count(),
    };
    let owners = state.index().waiting.iter().filter(|&owner| !is_held || owner == job.association());
    let sets = owners.flat_map(|owner| state.accounts()[owner].waiting(is_held));
    let (place, of) = sets.fold((1, 0), |(place, of), positions| (place + ahead(positions), of + positions.len()));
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

/// When a job should start. It is known only for a job that has a reservation or is first in the queue, and only if no
/// run time has to be guessed.
pub fn expected_start(state: &State, job: &Job, standing: &Standing) -> Option<Time> {
    let demand = job.demand();
    let is_next = || standing.place == 1 && round::rivals(state, &demand).next().is_none();
    if state.is_held(job) || !demand.is_non_preemptible() || !state.has_reservation(job.id) && !is_next() {
        return None;
    }
    let (tasks_by_node, start) = soonest_nodes(state, &Request::job(state, job))?;
    let in_the_way = tasks_by_node
        .keys()
        .flat_map(|&node| state.tasks_on(node))
        .filter(|task| task.effective_tier() == Tier::Guaranteed);
    unless_guessed(state, start, in_the_way.map(|task| &*state.jobs()[&task.job]))
}

/// The nodes that a queued job has reserved, or else would reserve, and when they should be free.
pub fn soonest_nodes(state: &State, request: &Request) -> Option<(BTreeMap<NodeId, u64>, Time)> {
    match state.reservations().get(&request.job.id) {
        Some(reservation) => Some((reservation.tasks_by_node.clone(), reservation.start)),
        None => plan::choose_nodes(state, request).map(|choice| (choice.tasks_by_node, choice.start)),
    }
}

/// When the limits that hold a job should have room for it.
pub fn known_release(state: &State, job: &Job) -> Option<Time> {
    let demand = job.demand();
    let checks = limits::checks(state, job.association(), &demand, UsageBasis::holding(demand.tier));
    unless_guessed(state, round::estimate_release(state, job)?.release, limits::jobs_counted(state, job, &checks))
}

/// Returns `time` only if each of `jobs` that should end by then has a time limit or a history.
fn unless_guessed<'a>(state: &State, time: Time, jobs: impl Iterator<Item = &'a Job>) -> Option<Time> {
    let mut awaited = jobs.filter(|job| state.expected_end(job).is_some_and(|end| end <= time));
    let is_known = |job: &Job| job.expected.is_some() || matches!(state.run_time(job), RunTime::Limit(_));
    awaited.all(is_known).then_some(time.max(state.now()))
}
