//! Backfill: which jobs may use reserved nodes before the reservation starts.

use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::request::Request;
use crate::priority;
use crate::state::{Job, RunTime, State};

/// Margins on an estimated run time, in percent; the second applies once the waiting job is overdue. The reservation's
/// start is an estimate too, so without a margin each job that ran a little late would let in another like it.
const MARGIN_PERCENT: u32 = 130;
const OVERDUE_MARGIN_PERCENT: u32 = 500;

/// The longest that a job would keep its room from a waiting job.
#[derive(Clone, Copy)]
pub struct Occupancy {
    /// A bound from its time limit, or from when it can be preempted.
    pub certain: Option<Duration>,
    /// An estimate from its user's earlier jobs.
    pub estimated: Option<Duration>,
}

pub fn may_backfill(state: &State, request: &Request, holder: JobId) -> bool {
    let is_others = request.job.association() != state.jobs()[&holder].association();
    state.reservations()[&holder].term.yields && is_others || ends_in_time(state, request, holder, state.now())
}

/// Whether the request, if started at `from`, should end before the holder of a reservation needs the room.
pub fn ends_in_time(state: &State, request: &Request, holder: JobId, from: Time) -> bool {
    let (time, reservation) = (occupancy(state, request, &state.jobs()[&holder]), &state.reservations()[&holder]);
    time.certain.is_some_and(|time| time.is_zero() || from + time <= reservation.start)
        || time.estimated.is_some_and(|time| from + time <= reservation.term.horizon)
}

pub fn occupancy(state: &State, request: &Request, waiting: &Job) -> Occupancy {
    let at_most = gap_needed(state, request.run_time, waiting);
    let (limit, estimated) =
        if matches!(request.run_time, RunTime::Limit(_)) { (at_most, None) } else { (None, at_most) };
    let protection = state.policy().scheduling.min_run_time;
    let certain = match (request.demand.tier, waiting.tier()) {
        (Tier::Preemptible, Tier::Preemptible) => limit,
        (_, Tier::Preemptible) => Some(Duration::ZERO),
        _ if request.demand.is_non_preemptible() => limit,
        _ => Some(limit.map_or(protection, |limit| limit.min(protection))),
    };
    Occupancy { certain, estimated }
}

/// How long before a waiting job's start a run must begin, including the margin.
pub fn gap_needed(state: &State, run_time: RunTime, waiting: &Job) -> Option<Duration> {
    let margin = match run_time {
        RunTime::Limit(_) => 100,
        // An estimate may be wrong, and an administrator wants this job first.
        _ if waiting.is_expedited => return None,
        _ if priority::is_overdue(state, waiting) => OVERDUE_MARGIN_PERCENT,
        _ => MARGIN_PERCENT,
    };
    Some((run_time.for_backfill()?.saturating_mul(margin) / 100).max(Duration::from_millis(1)))
}
