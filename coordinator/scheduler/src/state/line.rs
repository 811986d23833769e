//! Waiting jobs, in one line for each association and demand.
//!
//! The jobs of a line fit the limits, or the hardware, all alike. So a round looks only at the first of each, and
//! holding or releasing a line does not visit its jobs.

use std::collections::BTreeSet;
use std::mem;

use neap_common::api::Tier;
use neap_common::ids::JobId;
use neap_common::job::Shape;
use serde::{Deserialize, Serialize};

/// Some tasks that are wanted all at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub tier: Tier,
    pub shape: Shape,
    pub count: u32,
}

impl Demand {
    /// Training has each task on a node of its own; replicas may share one.
    pub fn is_training(&self) -> bool {
        matches!(self.tier, Tier::Guaranteed | Tier::Preemptible)
    }

    pub fn gpus(&self) -> u64 {
        u64::from(self.count) * u64::from(self.shape.gpus)
    }

    pub fn cores(&self) -> u64 {
        u64::from(self.count) * u64::from(self.shape.cores)
    }
}

/// A job's place in the queue. Preemption keeps it; resuming gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub position: u64,
    pub job: JobId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    pub held: BTreeSet<Place>,
    pub queued: BTreeSet<Place>,
}

impl Line {
    pub(super) fn hold(&mut self) {
        merge(&mut self.held, mem::take(&mut self.queued));
    }

    pub(super) fn release(&mut self, before: Option<Place>) {
        let still_held = before.map(|place| self.held.split_off(&place)).unwrap_or_default();
        merge(&mut self.queued, mem::replace(&mut self.held, still_held));
    }
}

/// Costs as much as the smaller set.
fn merge(into: &mut BTreeSet<Place>, mut from: BTreeSet<Place>) {
    if from.len() > into.len() {
        mem::swap(into, &mut from);
    }
    into.extend(from);
}
