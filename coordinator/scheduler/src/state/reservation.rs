//! The nodes that a waiting job has reserved. The journal and snapshots store these types.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{NodeId, State};

const FIRST_TERM: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    /// How many of the job's tasks each node is to take.
    #[serde(rename = "seats")]
    pub tasks_by_node: BTreeMap<NodeId, u64>,
    /// When the last of the work in the job's way is expected to end.
    pub start: Time,
    /// When the nodes were chosen.
    pub planned_at: Time,
    #[serde(default)]
    pub term: ReservationTerm,
}

/// A period in which a reservation holds firm, so that wrong guesses at run times cannot put it off for ever.
///
/// Within a term the reservation gives up no node on a guess, and work that was backfilled does not widen the gap for
/// more. Each term is twice as long as the last, so eventually one outlasts all the work in the way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReservationTerm {
    pub began: Time,
    /// How many terms came before this one.
    pub renewals: u32,
    /// The expected start, counting only the work that was running when the term began.
    pub horizon: Time,
    /// Whether the reservation binds only the job's own association. That is so for a job in a backlog that has had
    /// only its own association's work in its way.
    pub yields: bool,
    /// The job with a distant reservation, before which this job should start and finish.
    pub ahead_of: Option<JobId>,
}

impl State {
    pub fn has_reservation(&self, job: JobId) -> bool {
        self.reservations().contains_key(&job)
    }

    pub(crate) fn reserved_for(&self, node: NodeId) -> Option<JobId> {
        self.reservations().iter().find(|(_, each)| each.tasks_by_node.contains_key(&node)).map(|(&job, _)| job)
    }
}

impl ReservationTerm {
    pub fn ends(&self) -> Time {
        self.began + FIRST_TERM * 2u32.saturating_pow(self.renewals)
    }

    pub fn renewed(self, now: Time) -> Self {
        Self { began: now, renewals: self.renewals + 1, ..self }
    }
}
