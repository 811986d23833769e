//! Tasks, and the launches that group them between being placed and being started. Snapshots store these types.

use std::time::Duration;

use neap_policy::TaskSize;
use neap_spec::amount::Amount;
use neap_spec::exit::{Exit, StopReason};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::is_default;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Job, NodeId, ReclaimLevel, Replica, Resources, Stage, State, Victim};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskPhase {
    /// The task has its resources, and starts with this launch.
    Planned(LaunchId),
    /// The task has been told to start, and has not been reported running.
    Starting,
    Running,
    Stopping(StopReason),
    Ended(Exit),
}

/// What runs on one node: a rank of a training job, a replica, or a part of a replica that spans nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    pub job: JobId,
    pub node: NodeId,
    pub resources: Resources,
    /// What each of its GPUs counts for in limits and quotas, if that is a fraction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fraction: Option<Amount>,
    pub tier: Tier,
    pub phase: TaskPhase,
    /// The rank, or the replica's number.
    pub index: u32,
    /// How many times this rank or replica number has started, counting this task.
    pub attempt: u32,
    /// The node and port on which a replica listens, or on which a rank finds rank 0. It is set when the task is told
    /// to start.
    pub listener: Option<(NodeId, u16)>,
    pub running_since: Option<Time>,
    /// How many of its predecessors in a row exited soon after starting.
    pub crashes: u32,

    /// Whether the task is from a backup, and has not been reported since. Its job may have run elsewhere, or finished.
    pub unconfirmed: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub replica: Replica,
    /// See [`Self::effective_tier`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_demoted: bool,
    /// When its processor time was last measured, by the wall clock, and what that was in milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores_measured: Option<(Time, u64)>,
}

impl Task {
    pub fn size(&self) -> TaskSize {
        TaskSize {
            gpus: self.charge_for(self.resources.slots().count().into()),
            cores: self.resources.cores,
            memory: self.resources.memory,
        }
    }

    /// What this many of the task's GPUs count for.
    pub fn charge_for(&self, gpus: u64) -> Amount {
        self.fraction.unwrap_or(Amount::ONE).times(gpus)
    }

    /// The GPUs that the task really has, which is less than its charge for a share of a larger GPU.
    pub fn gpus_held(&self) -> Amount {
        let part = self.resources.parts.slots().slots().next().map(|slot| Amount(self.resources.units(slot)));
        part.unwrap_or(self.size().gpus)
    }

    pub fn stage(&self) -> Option<Stage> {
        match self.phase {
            TaskPhase::Planned(_) => Some(Stage::Planned),
            TaskPhase::Starting | TaskPhase::Running => Some(Stage::Started),
            TaskPhase::Stopping(_) => Some(Stage::Stopping),
            TaskPhase::Ended(_) => None,
        }
    }

    pub fn exit(&self) -> Option<&Exit> {
        if let TaskPhase::Ended(exit) = &self.phase { Some(exit) } else { None }
    }

    /// Whether the task is placed and not stopping.
    pub fn is_promised(&self) -> bool {
        matches!(self.stage(), Some(Stage::Planned | Stage::Started))
    }

    /// Whether the task has been told to start, and is not known to be gone.
    pub fn is_occupying(&self) -> bool {
        matches!(self.stage(), Some(Stage::Started | Stage::Stopping))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LaunchId(pub u64);

/// Tasks that start together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub job: JobId,
    pub tasks: Vec<TaskId>,
    /// The tasks of the victims, which must all be gone before the launch starts.
    pub after: Vec<TaskId>,
    /// The end of the job's backoff.
    pub not_before: Time,
}

impl State {
    pub(crate) fn next_launch_id(&self) -> LaunchId {
        LaunchId(self.last_ids().launch + 1)
    }

    /// The digest that the task's image is pinned to.
    pub(crate) fn image_digest(&self, task: &Task) -> Option<&String> {
        self.array_or_self(&self.jobs()[&task.job]).image_digests.get(&task.replica.version)
    }

    /// Whether one of the job's tasks was written off, and is not yet known to be gone.
    pub(crate) fn has_written_off_task(&self, job: &Job) -> bool {
        job.ended_tasks.iter().any(|task| self.nodes()[self.tasks()[task].node].written_off.contains_key(task))
    }

    pub(crate) fn lease_of(&self, task: &Task) -> Option<Duration> {
        self.jobs()[&task.job].spec.lease
    }

    pub(crate) fn describe_exit(&self, task: &Task, exit: &Exit) -> String {
        let subject = self.describe_task(task);
        match (&exit.message, exit.code) {
            (Some(message), _) => format!("{subject}: {message}"),
            (None, Some(code)) => format!("{subject} exited with code {code}"),
            (None, None) => format!("{subject} ended"),
        }
    }

    pub(crate) fn describe_task(&self, task: &Task) -> String {
        let (job, node) = (&self.jobs()[&task.job], &self.nodes()[task.node].name);
        match job.replica_range() {
            Some(_) => format!("replica {} on {node}", task.index),
            None if job.demand().count > 1 => format!("rank {} on {node}", task.index),
            None => format!("the task on {node}"),
        }
    }

    pub(crate) fn tasks_in<'a>(&'a self, launch: &'a Launch) -> impl Iterator<Item = &'a Task> {
        launch.tasks.iter().map(|task| &self.tasks()[task])
    }

    /// Whether a promised task's room has not been drained, gone silent or shrunk.
    pub(crate) fn is_in_service(&self, task: &Task) -> bool {
        let node = &self.nodes()[task.node];
        let others = node.load(ReclaimLevel::Unpromised) - task.resources;
        (node.in_service() - others).covers(task.resources)
    }

    pub(crate) fn tasks_of_victim(&self, victim: Victim) -> Vec<TaskId> {
        match victim {
            Victim::Surplus(task) => self.part_ids(task),
            Victim::Training(job) => self.jobs()[&job].tasks.iter().copied().collect(),
        }
    }

    /// Whether a task on the node has a lease. Such a node needs a list of commands in answer to each report.
    pub fn has_leases(&self, node: &NodeName) -> bool {
        self.occupying(node).any(|task| self.lease_of(task).is_some())
    }

    pub(crate) fn occupying(&self, node: &NodeName) -> impl Iterator<Item = &Task> {
        self.nodes().find(node).into_iter().flat_map(|node| self.tasks_on(node)).filter(|task| task.is_occupying())
    }
}
