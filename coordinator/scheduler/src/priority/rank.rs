//! A job's priority points, its rank, and the times at which its wait gives it more rights.

use std::cmp::Reverse;
use std::time::Duration;

use neap_protocol::api::PriorityTerms;
use neap_spec::units::Time;

use super::fair_shares::FairShares;
use crate::state::{Job, QueuePosition, State};

/// No job counts as shorter than this, since starting and stopping take about as long.
const SHORTEST_RUN: Duration = Duration::from_secs(10);

/// A job's priority in a form that can be compared. The greatest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub is_expedited: bool,
    pub is_overdue: bool,
    /// Jobs with GPUs go first, or jobs without would take the cores and leave the GPUs idle. False if overdue.
    pub has_gpus: bool,
    /// Priority points, in thousandths. Zero for an overdue job, so that overdue jobs go oldest first.
    pub points: i64,
    pub position: Reverse<QueuePosition>,
}

pub fn priority_terms(state: &State, time: Time, job: &Job, shares: &FairShares) -> PriorityTerms {
    let (weights, waited) = (&state.policy().priority, time.since(state.aging_since(job)).as_secs_f64());
    let expected = state.run_time(job).expected().max(SHORTEST_RUN).as_secs_f64();
    PriorityTerms {
        fair_share: f64::from(weights.fair_share) * shares.of(job.association()),
        queue: queue_points(state, job) as f64,
        age: f64::from(weights.age) * waited / 3600.0,
        short_jobs: f64::from(weights.short_jobs) * (1.0 + waited / expected).log2(),
        nice: 0.0 - f64::from(weights.nice) * f64::from(job.spec.nice),
    }
}

pub fn queue_points(state: &State, job: &Job) -> u64 {
    let queue = job.spec.queue.as_deref().and_then(|queue| state.policy().queues.get(queue));
    u64::from(state.policy().priority.queue) * u64::from(queue.map_or(0, |queue| queue.priority))
}

pub fn rank(state: &State, job: &Job, shares: &FairShares) -> Rank {
    rank_at(state, state.now(), job, shares)
}

pub fn rank_at(state: &State, time: Time, job: &Job, shares: &FairShares) -> Rank {
    let is_overdue = overdue_at(state, job).is_some_and(|overdue| overdue <= time);
    let points = if is_overdue { 0 } else { (priority_terms(state, time, job, shares).total() * 1000.0) as i64 };
    Rank {
        is_expedited: job.is_expedited,
        is_overdue,
        has_gpus: !is_overdue && job.spec.shape.gpus > 0,
        points,
        position: Reverse(job.queue_position()),
    }
}

pub fn overdue_at(state: &State, job: &Job) -> Option<Time> {
    let after = state.policy().priority.overdue_after;
    (!after.is_zero()).then(|| state.aging_since(job) + after)
}

pub fn is_overdue(state: &State, job: &Job) -> bool {
    overdue_at(state, job).is_some_and(|time| time <= state.now())
}

/// When a waiting job counts as starving, after which it reserves its limits against later jobs.
pub fn starving_at(state: &State, job: &Job) -> Time {
    if job.is_expedited { Time(0) } else { state.aging_since(job) + state.policy().scheduling.reserve_after }
}

/// When a waiting job may reserve nodes. A job of several GPUs may do so even in a backlog, or none would ever start.
pub fn may_reserve_at(state: &State, job: &Job) -> Time {
    let since = if job.gpus() > 1 { job.waiting_since() } else { state.aging_since(job) };
    if job.is_expedited { Time(0) } else { since + state.policy().scheduling.reserve_after }
}
