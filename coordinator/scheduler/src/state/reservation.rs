//! The room that a waiting job is gathering. The journal and snapshots store these: add fields with defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{NodeId, State};

const FIRST_TERM: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    /// How many of its tasks each node is to take.
    pub seats: BTreeMap<NodeId, u64>,
    /// When the last of the work in its way is expected to end.
    pub start: Time,
    pub planned_at: Time,
    #[serde(default)]
    pub term: Term,
}

/// What keeps guessed run times from putting a reservation off for ever.
///
/// Within a term it gives up no node on a guess, and work that it has let in makes room for no more. Each term is
/// twice as long as the last, so one comes that outlasts all the work in its way, however wrong the guesses are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Term {
    pub began: Time,
    pub renewals: u32,
    /// As the reservation's `start`, but only by the work that was there when the term began.
    pub horizon: Time,
    /// The job is part of a backlog, and has had only its own association's work in its way. It keeps nobody else out.
    pub yields: bool,
    /// The distant reservation before which this job should have come and gone.
    pub ahead_of: Option<JobId>,
}

impl State {
    pub fn has_reservation(&self, job: JobId) -> bool {
        self.reservations().contains_key(&job)
    }
}

impl Term {
    pub fn ends(&self) -> Time {
        self.began + FIRST_TERM * 2u32.saturating_pow(self.renewals)
    }

    pub fn renewed(self, now: Time) -> Self {
        Self { began: now, renewals: self.renewals + 1, ..self }
    }
}
