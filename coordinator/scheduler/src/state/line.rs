//! Waiting jobs, in one line for each association and demand.
//!
//! The jobs of a line fit the limits, or the hardware, all alike. So a round looks only at the first with each
//! [`Terms`], and holding or releasing a line does not visit its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use neap_spec::capability::Capabilities;
use neap_spec::ids::JobId;
use neap_spec::job::Shape;
use neap_spec::states::Tier;
use serde::{Deserialize, Serialize};

use super::NodeId;
use super::set_member;

/// Some tasks that are wanted all at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub tier: Tier,
    pub shape: Shape,
    pub count: u32,
    pub queue: Option<Arc<str>>,
}

impl Demand {
    /// The demand as if every agent were up to date. A job waits for an upgrade, so only this can be impossible.
    pub fn without_capabilities(mut self) -> Self {
        self.shape.capabilities = Capabilities::empty();
        self
    }

    /// Training has each task on a node of its own; replicas may share one.
    pub fn is_training(&self) -> bool {
        matches!(self.tier, Tier::Guaranteed | Tier::Preemptible)
    }

    /// Never preempted, and so counted towards quotas.
    pub fn is_firm(&self) -> bool {
        matches!(self.tier, Tier::Guaranteed | Tier::Minimum)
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

/// What else the jobs of a line may differ in. Those with the same terms go in submission order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terms {
    pub time_limit: Option<Duration>,
    pub nice: u32,
    /// So that a retry which keeps off a node does not keep the jobs behind it off too.
    pub failed_on: Option<NodeId>,
}

/// Holds no empty set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Places(BTreeMap<Terms, BTreeSet<Place>>);

impl Places {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<Place> {
        self.firsts().map(|(_, place)| place).min()
    }

    pub fn firsts(&self) -> impl Iterator<Item = (Terms, Place)> {
        self.0.iter().filter_map(|(&terms, places)| Some((terms, *places.first()?)))
    }

    pub fn by_terms(&self) -> impl Iterator<Item = &BTreeSet<Place>> {
        self.0.values()
    }

    pub fn contains(&self, terms: Terms, place: Place) -> bool {
        self.0.get(&terms).is_some_and(|places| places.contains(&place))
    }

    pub fn set(&mut self, terms: Terms, place: Place, is_member: bool) {
        let places = self.0.entry(terms).or_default();
        set_member(places, place, is_member);
        if places.is_empty() {
            self.0.remove(&terms);
        }
    }

    /// Moves the places from `start` and before `end`, of some terms or of all.
    fn move_to(&mut self, other: &mut Self, only: Option<Terms>, start: Option<Place>, end: Option<Place>) {
        for terms in only.map_or_else(|| self.0.keys().copied().collect(), |terms| vec![terms]) {
            let mut moving = self.0.remove(&terms).unwrap_or_default();
            let later = end.map(|end| moving.split_off(&end)).unwrap_or_default();
            let rest = start.map(|start| moving.split_off(&start));
            let earlier = rest.map(|rest| mem::replace(&mut moving, rest)).unwrap_or_default();
            other.merge(terms, moving);
            self.merge(terms, earlier);
            self.merge(terms, later);
        }
    }

    /// Costs as much as the smaller set.
    fn merge(&mut self, terms: Terms, mut from: BTreeSet<Place>) {
        if !from.is_empty() {
            let into = self.0.entry(terms).or_default();
            if from.len() > into.len() {
                mem::swap(into, &mut from);
            }
            into.extend(from);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    pub held: Places,
    pub queued: Places,
}

impl Line {
    pub(super) fn hold(&mut self, only: Option<Terms>, from: Option<Place>) {
        self.queued.move_to(&mut self.held, only, from, None);
    }

    pub(super) fn release(&mut self, only: Option<Terms>, before: Option<Place>) {
        self.held.move_to(&mut self.queued, only, None, before);
    }
}
