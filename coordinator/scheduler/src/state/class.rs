//! Waiting jobs, in equivalence classes: one for each association and [`Demand`].
//!
//! If one job of a class fits the limits or the hardware, they all do. So a round looks only at the first job of each
//! [`Subclass`], and a class is held or released without visiting its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use neap_spec::capability::Capabilities;
use neap_spec::ids::JobId;
use neap_spec::job::Shape;
use neap_spec::states::Tier;
use serde::{Deserialize, Serialize};

use super::{NodeId, set_member};

/// The resources that a job needs all at once: `count` tasks of one shape.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub tier: Tier,
    pub shape: Shape,
    pub count: u32,
    /// How many of the tasks make up one replica, each on another node. It is 1 for training.
    pub span: u32,
    pub queue: Option<Arc<str>>,
}

impl Demand {
    /// The demand as if every agent were up to date. A job waits for an upgrade, so only this can be impossible.
    pub fn without_capabilities(mut self) -> Self {
        self.shape.capabilities = Capabilities::empty();
        self
    }

    /// Whether the demand is for training, which needs a node for each task. Replicas may share a node.
    pub fn is_training(&self) -> bool {
        matches!(self.tier, Tier::Guaranteed | Tier::Preemptible)
    }

    pub fn replicas(&self) -> u32 {
        self.count / self.span
    }

    /// The most tasks that one node can take: one of a training job, or one of each replica.
    pub fn most_per_node(&self) -> u64 {
        if self.is_training() { 1 } else { self.replicas().into() }
    }

    /// What one replica needs, in words.
    pub fn describe_replica(&self) -> String {
        if self.span > 1 { format!("{} nodes with {}", self.span, self.shape) } else { self.shape.to_string() }
    }

    /// Whether the work is safe from preemption, and so counts towards quotas.
    pub fn is_non_preemptible(&self) -> bool {
        self.tier.is_guaranteed()
    }

    pub fn gpus(&self) -> u64 {
        u64::from(self.count) * u64::from(self.shape.gpus)
    }

    pub fn cores(&self) -> u64 {
        u64::from(self.count) * u64::from(self.shape.cores)
    }
}

/// A job's position in the queue. A preempted job keeps its position, and a resumed job gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueuePosition {
    pub position: u64,
    pub job: JobId,
}

impl QueuePosition {
    pub fn is_expedited(self) -> bool {
        self.position == 0
    }
}

/// The ways in which the jobs of a class may differ. Jobs of one subclass run in queue order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subclass {
    pub time_limit: Option<Duration>,
    pub nice: u32,
    /// A node that a retry avoids. The jobs behind the retry may still use that node.
    pub failed_on: Option<NodeId>,
}

/// Waiting jobs by subclass, each in queue order. No set is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WaitingJobs(BTreeMap<Subclass, BTreeSet<QueuePosition>>);

impl WaitingJobs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.0.values().map(|positions| positions.len() as u64).sum()
    }

    pub(super) fn sizes(&self) -> usize {
        self.0.len()
    }

    pub fn first(&self) -> Option<QueuePosition> {
        self.heads().map(|(_, position)| position).min()
    }

    /// The first job of each subclass.
    pub fn heads(&self) -> impl Iterator<Item = (Subclass, QueuePosition)> {
        self.0.iter().filter_map(|(&subclass, positions)| Some((subclass, *positions.first()?)))
    }

    pub fn subclasses(&self) -> impl Iterator<Item = &BTreeSet<QueuePosition>> {
        self.0.values()
    }

    pub fn contains(&self, subclass: Subclass, position: QueuePosition) -> bool {
        self.0.get(&subclass).is_some_and(|positions| positions.contains(&position))
    }

    pub fn set(&mut self, subclass: Subclass, position: QueuePosition, is_member: bool) {
        let positions = self.0.entry(subclass).or_default();
        set_member(positions, position, is_member);
        if positions.is_empty() {
            self.0.remove(&subclass);
        }
    }

    pub(super) fn take(&mut self, subclass: Subclass) -> BTreeSet<QueuePosition> {
        self.0.remove(&subclass).unwrap_or_default()
    }

    /// Moves the jobs from `start` up to `end`, of one subclass or of all.
    fn move_to(
        &mut self,
        other: &mut Self,
        only: Option<Subclass>,
        start: Option<QueuePosition>,
        end: Option<QueuePosition>,
    ) {
        for subclass in only.map_or_else(|| self.0.keys().copied().collect(), |subclass| vec![subclass]) {
            let mut moving = self.take(subclass);
            let later = end.map(|end| moving.split_off(&end)).unwrap_or_default();
            let rest = start.map(|start| moving.split_off(&start));
            let earlier = rest.map(|rest| mem::replace(&mut moving, rest)).unwrap_or_default();
            other.merge(subclass, moving);
            self.merge(subclass, earlier);
            self.merge(subclass, later);
        }
    }

    /// Adds jobs to a subclass, in time proportional to the smaller of the two sets.
    pub(super) fn merge(&mut self, subclass: Subclass, mut from: BTreeSet<QueuePosition>) {
        if !from.is_empty() {
            let into = self.0.entry(subclass).or_default();
            if from.len() > into.len() {
                mem::swap(into, &mut from);
            }
            into.extend(from);
        }
    }
}

/// An association's waiting jobs with one [`Demand`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobClass {
    pub held: WaitingJobs,
    pub queued: WaitingJobs,
}

impl JobClass {
    /// Adds a job as queued, or removes one.
    pub(super) fn set(&mut self, subclass: Subclass, position: QueuePosition, is_member: bool) {
        if !self.held.is_empty() {
            self.held.set(subclass, position, false);
        }
        self.queued.set(subclass, position, is_member);
    }

    pub(crate) fn hold_one(&mut self, subclass: Subclass, position: QueuePosition) {
        if self.queued.contains(subclass, position) {
            self.queued.set(subclass, position, false);
            self.held.set(subclass, position, true);
        }
    }

    pub(super) fn hold(&mut self, only: Option<Subclass>, from: Option<QueuePosition>) {
        self.queued.move_to(&mut self.held, only, from, None);
    }

    pub(super) fn release(&mut self, only: Option<Subclass>, before: Option<QueuePosition>) {
        self.held.move_to(&mut self.queued, only, None, before);
    }
}
