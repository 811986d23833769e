//! What only inference jobs and their replicas have. Snapshots store these: add fields with defaults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::tunnel::Tunnel;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::program::Program;
use neap_spec::serving::Probe;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Job, NodeId, State, Task, TaskPhase};

/// A replica of a job that never listens is taken to work once it has run for this long.
pub const WORKER_TRIAL: Duration = Duration::from_secs(5);

/// What cannot change without a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub program: Arc<Program>,
    pub probe: Probe,
}

/// Versions are numbered from 0 here, and from 1 where they are shown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Model {
    /// The one in the job's spec, which growth and restarts use.
    pub version: u32,
    pub latest: u32,
    /// Why the latest was given up.
    pub failure: Option<String>,
    /// The candidate, and the versions that replicas may still have.
    pub others: BTreeMap<u32, Version>,
    pub may_go_below_minimum: bool,
    /// Each replica that starts beside another, and that other. Both are promised, and count as one.
    pub replacing: BTreeMap<TaskId, TaskId>,
    /// What the load needs, under `target_concurrency`.
    pub wanted: Option<u32>,
    /// A replica has been ready, so this is no queue worker.
    pub has_listened: bool,
    /// The last version of which a replica that worked has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub has_served: Option<u32>,
}

neap_spec::shared_default!(Model);

impl Model {
    /// A new version that only one replica runs, until that one is up.
    pub fn candidate(&self) -> Option<u32> {
        (self.latest != self.version && self.failure.is_none()).then_some(self.latest)
    }

    /// The version that every replica should come to have.
    pub fn target(&self) -> u32 {
        self.candidate().unwrap_or(self.version)
    }

    pub fn is_paired(&self, task: TaskId) -> bool {
        self.replacing.iter().any(|(&new, &old)| task == new || task == old)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Replica {
    pub version: u32,
    pub is_ready: bool,
    pub was_ready: bool,
    pub problem: Option<String>,
    /// While it is stopping, and SIGTERM waits for its requests.
    pub drain_until: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
}

/// Requests in flight on each replica. They only break ties, so they are not stored, and are no part of equality.
#[derive(Clone, Debug, Default)]
pub struct Requests(pub BTreeMap<TaskId, u32>);

impl PartialEq for Requests {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Job {
    pub fn version(&self, number: u32) -> (&Arc<Program>, &Probe) {
        let own = (&self.spec.program, &self.spec.serving.probe);
        self.model.others.get(&number).map_or(own, |other| (&other.program, &other.probe))
    }

    /// Surplus replicas, with each one that is being replaced counted once.
    pub fn surplus_size(&self) -> u64 {
        self.surplus.len().saturating_sub(self.model.replacing.len()) as u64
    }

    /// The most replicas that it wants now. A candidate needs one to prove itself on.
    pub fn ceiling(&self) -> u32 {
        let Some(range) = self.range() else { return 0 };
        let needed = self.spec.serving.target_concurrency.map_or(range.max, |_| self.model.wanted.unwrap_or(1));
        needed.max(self.model.candidate().is_some().into()).clamp(range.min, range.max)
    }

    pub fn surplus_wanted(&self) -> u64 {
        self.range().map_or(0, |range| (self.ceiling() - range.min).into())
    }
}

impl State {
    pub(crate) fn replicas_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Task> + Clone {
        job.minimum.iter().chain(&job.surplus).map(|task| &self.tasks()[task])
    }

    pub(crate) fn is_ready(&self, task: &Task) -> bool {
        task.phase == TaskPhase::Running && task.replica.is_ready && self.nodes()[task.node].online
    }

    pub(crate) fn is_outdated(&self, task: &Task) -> bool {
        task.replica.version != self.jobs()[&task.job].model.target()
    }

    pub(crate) fn is_on_drained(&self, task: &Task) -> bool {
        let node = &self.nodes()[task.node];
        node.drained || task.resources.gpus.slots().any(|slot| node.slots[slot].drained)
    }

    pub(crate) fn is_leaving(&self, task: &Task) -> bool {
        self.is_outdated(task) || self.is_on_drained(task)
    }

    /// The fittest replicas are a job's minimum.
    pub(crate) fn fitness(&self, task: &Task) -> (bool, bool) {
        (self.is_ready(task), !self.is_leaving(task))
    }

    pub(crate) fn requests_on(&self, task: TaskId) -> u32 {
        self.requests().0.get(&task).copied().unwrap_or(0)
    }

    /// What stopping a replica costs: nothing if it is not ready, and more for each request in flight.
    pub(crate) fn worth(&self, task: &Task) -> u64 {
        if self.is_ready(task) { 1 + u64::from(self.requests_on(task.id)) } else { 0 }
    }

    pub(crate) fn is_replacement(&self, task: &Task) -> bool {
        self.jobs()[&task.job].model.replacing.contains_key(&task.id)
    }

    pub(crate) fn surplus_of(&self, association: &Association) -> impl Iterator<Item = TaskId> {
        self.accounts()[association].with_surplus.iter().flat_map(|job| self.jobs()[job].surplus.iter().copied())
    }

    pub(crate) fn surplus_on(&self, node: NodeId) -> impl Iterator<Item = TaskId> {
        self.tasks_on(node).filter(|task| task.tier == Tier::Surplus && task.is_promised()).map(|task| task.id)
    }

    pub(crate) fn has_movable_minimums(&self) -> bool {
        self.index().with_surplus.iter().any(|model| !self.jobs()[model].minimum.is_empty())
    }

    /// Whether a replica is known to work.
    pub(crate) fn is_up(&self, task: &Task) -> bool {
        self.is_ready(task) || task.phase == TaskPhase::Running && self.is_lasting_worker(task)
    }

    /// Whether it has been up at any time.
    pub(crate) fn has_worked(&self, task: &Task) -> bool {
        task.replica.was_ready || self.is_lasting_worker(task)
    }

    fn is_lasting_worker(&self, task: &Task) -> bool {
        self.is_worker(task) && task.running_since.is_some_and(|since| since + WORKER_TRIAL <= self.now())
    }

    pub(crate) fn is_worker(&self, task: &Task) -> bool {
        let job = &self.jobs()[&task.job];
        !job.model.has_listened && job.version(task.replica.version).1.path.is_none()
    }

    /// The unfinished inference jobs.
    pub fn models(&self) -> impl Iterator<Item = JobId> {
        self.index().by_name.values().copied()
    }
}
