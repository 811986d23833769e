//! Which work may use the room that a reservation has gathered.

use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::Request;
use crate::state::{Job, RunTime, State};

/// The gap is a guess too. Without a margin, a job would be let in behind each one like it that runs a little late.
const PERCENT_OF_GUESS: u32 = 130;
const PERCENT_PAST_OVERDUE: u32 = 200;

/// The longest that some work would keep its room from a waiting job.
#[derive(Clone, Copy)]
pub struct Stay {
    /// By a time limit, or because it can be preempted by then.
    pub certain: Option<Duration>,
    /// By its user's history.
    pub guessed: Option<Duration>,
}

impl State {
    pub(crate) fn may_backfill(&self, request: &Request, holder: JobId) -> bool {
        let is_others = request.job.association() != self.jobs[&holder].association();
        self.reservations[&holder].term.yields && is_others || self.is_gone_in_time(request, holder, self.now)
    }

    /// Whether the request, started at `from`, should be gone before the holder needs the room.
    pub(crate) fn is_gone_in_time(&self, request: &Request, holder: JobId, from: Time) -> bool {
        let (stay, reservation) = (self.stay(request, &self.jobs[&holder]), &self.reservations[&holder]);
        stay.certain.is_some_and(|stay| stay.is_zero() || from + stay <= reservation.start)
            || stay.guessed.is_some_and(|stay| from + stay <= reservation.term.horizon)
    }

    pub(crate) fn stay(&self, request: &Request, waiting: &Job) -> Stay {
        let at_most = self.stay_of(request.run_time, waiting);
        let (limit, guessed) =
            if matches!(request.run_time, RunTime::Limit(_)) { (at_most, None) } else { (None, at_most) };
        let protection = self.policy.scheduling.min_run_time;
        let certain = match (request.demand.tier, waiting.tier()) {
            (Tier::Preemptible, Tier::Preemptible) => limit,
            (_, Tier::Preemptible) => Some(Duration::ZERO),
            _ if request.demand.is_firm() => limit,
            _ => Some(limit.map_or(protection, |limit| limit.min(protection))),
        };
        Stay { certain, guessed }
    }

    /// The gap that a run needs before a waiting job.
    pub(crate) fn stay_of(&self, run_time: RunTime, waiting: &Job) -> Option<Duration> {
        let margin = match run_time {
            RunTime::Limit(_) => 100,
            _ if self.is_overdue(waiting) => PERCENT_PAST_OVERDUE,
            _ => PERCENT_OF_GUESS,
        };
        Some((run_time.for_backfill()?.saturating_mul(margin) / 100).max(Duration::from_millis(1)))
    }
}
