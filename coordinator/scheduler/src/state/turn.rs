//! What is stored so that models without a minimum can take turns on GPUs. `round::turns` has the rules.

use std::time::Duration;

use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Job, State};

/// A model's latest stay on the cluster, from the placement of a first replica.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Turn {
    /// `None` before the first turn, and for replicas from release 3afa9a4.
    pub began: Option<Time>,
    /// When a replica first got ready in this turn.
    pub ready_at: Option<Time>,
    /// How long the model last took from placement to readiness, in this turn or an earlier one.
    pub loading_time: Option<Duration>,
    /// Whether requests have waited for this turn, or the model had yet to be ready for the first time.
    pub is_asked_for: bool,
    /// Whether the model has had no requests for a while. It is recorded only while another model waits.
    pub is_idle: bool,
    /// Since when requests have waited with no replica ready.
    pub awaited_since: Option<Time>,
}

impl Job {
    /// Whether the job is a placed model with a minimum of 0.
    pub fn takes_turns(&self) -> bool {
        self.is_placed() && self.replica_range().is_some_and(|range| range.min == 0)
    }
}

impl State {
    /// Since when the model has had requests waiting, if it has no replica for them and no minimum.
    pub(crate) fn waits_for_turn_since(&self, job: &Job) -> Option<Time> {
        // With the last gateway gone, no request can be waiting, and no report will say so.
        let waits = job.takes_turns() && job.surplus.is_empty() && !self.gateways().is_empty();
        // A model that had its turn and never got ready goes behind those that have waited since before that turn.
        job.model.turn.awaited_since.filter(|_| waits).map(|since| since.max(job.model.turn.began.unwrap_or(since)))
    }
}
