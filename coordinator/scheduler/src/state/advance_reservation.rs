//! Advance reservations: nodes that an administrator has set aside between two times. The journal and snapshots store
//! this type. The nodes that a waiting job gathers for itself are a [`super::Reservation`].

use std::collections::BTreeSet;

use neap_spec::ids::NodeName;
use neap_spec::job::Association;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Job, NodeId, State, Task};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdvanceReservation {
    pub nodes: BTreeSet<NodeName>,
    /// By the wall clock.
    pub from: Time,
    pub until: Time,
    pub users: BTreeSet<String>,
    pub banks: BTreeSet<String>,
    pub reason: Option<String>,
    /// An event sets this, so that a round follows.
    pub has_begun: bool,
}

impl AdvanceReservation {
    pub fn is_maintenance(&self) -> bool {
        self.users.is_empty() && self.banks.is_empty()
    }

    pub fn is_for(&self, state: &State, Association { user, bank }: &Association) -> bool {
        self.users.contains(&**user) || state.policy().lineage(bank).any(|bank| self.banks.contains(bank))
    }

    /// Whether a job that started at this time on the wall clock may run while the reservation lasts.
    pub fn overlaps(&self, job: &Job, start: Time) -> bool {
        start < self.until && (self.has_begun || job.may_run_past(start, self.from))
    }
}

impl State {
    /// Whether any node is to be drained or is reserved in advance. Room then depends on more than a job's demand.
    pub(crate) fn has_closures(&self) -> bool {
        !self.planned_drains().is_empty() || !self.advance_reservations().is_empty()
    }

    /// The advance reservation that has the node now.
    pub(crate) fn active_reservation(&self, node: NodeId) -> Option<(&String, &AdvanceReservation)> {
        let mut all = self.advance_reservations().iter();
        all.find(|(_, each)| each.has_begun && each.nodes.contains(&self.nodes()[node].name))
    }

    pub(crate) fn is_reserved_for(&self, node: NodeId, job: &Job) -> bool {
        self.active_reservation(node).is_some_and(|(_, each)| each.is_for(self, job.association()))
    }

    pub(crate) fn is_reserved_for_others(&self, node: NodeId, job: &Job) -> bool {
        self.active_reservation(node).is_some_and(|(_, each)| !each.is_for(self, job.association()))
    }

    /// Whether a part of the replica is on a node that is reserved for others.
    pub(crate) fn is_on_reserved(&self, task: &Task) -> bool {
        !self.advance_reservations().is_empty()
            && self.nodes_of_replica(task).any(|node| self.is_reserved_for_others(node, &self.jobs()[&task.job]))
    }

    /// The nodes of the advance reservations that have begun, and are for this job or are not.
    pub(crate) fn reserved_nodes(&self, job: &Job, are_its: bool) -> impl Iterator<Item = NodeId> {
        let all = self.advance_reservations().values();
        let wanted = all.filter(move |each| each.has_begun && each.is_for(self, job.association()) == are_its);
        wanted.flat_map(|each| &each.nodes).filter_map(|name| self.nodes().registered(name))
    }
}
