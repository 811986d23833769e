//! The state that only inference jobs and their replicas have. Snapshots store these types.

use std::collections::{BTreeMap, BTreeSet};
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

use super::{Job, NodeId, State, Task, TaskPhase, Turn};

/// A replica of a job that never listens is taken to work once it has run for this long.
pub const WORKER_TRIAL: Duration = Duration::from_secs(5);

/// The parts of an inference job that cannot change without a restart of its replicas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelVersion {
    pub program: Arc<Program>,
    pub probe: Probe,
}

/// The versions and the rollout of an inference job. Versions are numbered from 0 here, and from 1 where they are
/// shown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServingState {
    /// The version in the job's spec, which new and restarted replicas get.
    pub version: u32,
    /// The newest version. It differs from `version` during a trial, and after a failed one.
    pub latest: u32,
    /// Why the latest version was given up.
    pub failure: Option<String>,
    /// The candidate version, and the older ones that replicas may still run.
    pub others: BTreeMap<u32, ModelVersion>,
    /// Whether the rollout may stop a minimum replica before its replacement is ready.
    pub may_go_below_minimum: bool,
    /// Each replacement that is starting, with the replica that it replaces. The two count as one replica.
    pub replacing: BTreeMap<TaskId, TaskId>,
    /// The number of replicas that the load needs, under `target_concurrency`.
    pub wanted: Option<u32>,
    /// Whether any replica has been ready. If none has, the job may be a worker that listens on no port.
    pub has_listened: bool,
    /// The latest version that is known to work from a replica that has since ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub has_served: Option<u32>,
    pub turn: Turn,
    /// The versions to go back to, last first, until the present one has answered a client. They are the last that is
    /// known to work, and the one before the present.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<u32>,
    /// Whether the present version's server can continue a reply, once a gateway has probed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub can_continue: Option<bool>,
    /// The names that the job's servers last listed.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub listed: BTreeSet<String>,
}

neap_spec::shared_default!(ServingState);

impl ServingState {
    /// A new version that only one replica runs, until that one has passed its trial.
    pub fn candidate(&self) -> Option<u32> {
        (self.latest != self.version && self.failure.is_none()).then_some(self.latest)
    }

    /// The present version, if it would be taken back for failing its first requests.
    pub fn probation(&self) -> Option<u32> {
        (!self.fallbacks.is_empty() && self.candidate().is_none()).then_some(self.version)
    }

    /// The version that every replica should come to have.
    pub fn target(&self) -> u32 {
        self.candidate().unwrap_or(self.version)
    }

    pub fn is_paired(&self, task: TaskId) -> bool {
        self.replacing.iter().any(|(&new, &old)| task == new || task == old)
    }
}

/// The version and the health of one replica.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Replica {
    pub version: u32,
    pub is_ready: bool,
    pub was_ready: bool,
    /// Whether gateways have found it broken. It is never ready again, whatever its health check says.
    #[serde(skip_serializing_if = "neap_spec::is_default")]
    pub is_sick: bool,
    /// Why the replica is not ready, or why it ended.
    pub problem: Option<String>,
    /// The deadline of the drain, while SIGTERM waits for the replica's requests to finish.
    pub drain_until: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
    /// All the replica's tasks in order of rank, if it spans nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<TaskId>,
}

/// The requests in flight on each replica. They only break ties, so they are neither stored nor compared.
#[derive(Clone, Debug, Default)]
pub struct RequestsInFlight(pub BTreeMap<TaskId, u32>);

impl PartialEq for RequestsInFlight {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Job {
    pub fn version(&self, number: u32) -> (&Arc<Program>, &Probe) {
        let own = (&self.spec.program, &self.spec.serving.probe);
        self.model.others.get(&number).map_or(own, |other| (&other.program, &other.probe))
    }

    /// The number of surplus replicas. A replica and its replacement count as one.
    pub fn surplus_size(&self) -> u64 {
        self.surplus.len().saturating_sub(self.model.replacing.len()) as u64
    }

    /// The number of replicas that the job wants now. A candidate version needs at least one for its trial.
    pub fn wanted_replicas(&self) -> u32 {
        let Some(range) = self.replica_range() else { return 0 };
        let needed = self.spec.serving.target_concurrency.map_or(range.max, |_| self.model.wanted.unwrap_or(1));
        needed.max(self.model.candidate().is_some().into()).clamp(range.min, range.max)
    }

    pub fn surplus_wanted(&self) -> u64 {
        self.replica_range().map_or(0, |range| (self.wanted_replicas() - range.min).into())
    }
}

impl State {
    pub(crate) fn replicas_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Task> + Clone {
        job.minimum.iter().chain(&job.surplus).map(|task| &self.tasks()[task])
    }

    pub(crate) fn is_ready(&self, task: &Task) -> bool {
        task.phase == TaskPhase::Running && task.replica.is_ready && self.is_all_online(task)
    }

    /// The replica of the candidate version, once it is ready for the gateways to try.
    pub(crate) fn trial_of<'a>(&'a self, job: &'a Job) -> Option<&'a Task> {
        let candidate = job.model.candidate()?;
        self.replicas_of(job).find(|task| task.replica.version == candidate && self.is_ready(task))
    }

    pub(crate) fn is_outdated(&self, task: &Task) -> bool {
        task.replica.version != self.jobs()[&task.job].model.target()
    }

    pub(crate) fn is_on_drained(&self, task: &Task) -> bool {
        self.parts(task).any(|part| {
            let node = &self.nodes()[part.node];
            node.is_closed() || part.resources.slots().slots().any(|slot| node.slots[slot].drained)
        })
    }

    /// Whether a replica is of an old version, sick, on drained hardware, or a minimum one on reserved nodes.
    pub(crate) fn needs_replacing(&self, task: &Task) -> bool {
        self.is_outdated(task)
            || task.replica.is_sick
            || self.is_on_drained(task)
            || task.tier == Tier::Minimum && self.is_on_reserved(task)
    }

    /// A key that orders replicas from least to most healthy. The healthiest make up a job's minimum.
    pub(crate) fn health_rank(&self, task: &Task) -> (bool, bool) {
        // It must not depend on the tier, or two replicas would swap tiers for ever.
        (self.is_ready(task), !self.needs_replacing(task) && !self.is_on_reserved(task))
    }

    pub(crate) fn requests_on(&self, task: TaskId) -> u32 {
        self.requests().0.get(&task).copied().unwrap_or(0)
    }

    /// The cost of stopping a replica: 0 if it is not ready, and otherwise 1 more than its requests in flight.
    pub(crate) fn preemption_cost(&self, task: &Task) -> u64 {
        if self.is_ready(task) { 1 + u64::from(self.requests_on(task.id)) } else { 0 }
    }

    pub(crate) fn is_replacement(&self, task: &Task) -> bool {
        self.jobs()[&task.job].model.replacing.contains_key(&task.first())
    }

    pub(crate) fn surplus_of(&self, association: &Association) -> impl Iterator<Item = TaskId> {
        self.accounts()[association].with_surplus.iter().flat_map(|job| self.jobs()[job].surplus.iter().copied())
    }

    /// The surplus replicas that have a task on the node.
    pub(crate) fn surplus_on(&self, node: NodeId) -> impl Iterator<Item = TaskId> {
        self.tasks_on(node).filter(|task| task.tier == Tier::Surplus && task.is_promised()).map(Task::first)
    }

    pub(crate) fn has_movable_minimums(&self) -> bool {
        self.index().with_surplus.iter().any(|model| !self.jobs()[model].minimum.is_empty())
    }

    /// Whether a replica is known to work.
    pub(crate) fn is_up(&self, task: &Task) -> bool {
        self.is_ready(task) || task.phase == TaskPhase::Running && self.is_lasting_worker(task)
    }

    /// Whether a replica has been known to work at any time.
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
