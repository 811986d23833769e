//! Jobs, their tasks, and the launches that tasks wait in between being placed and being started.
//!
//! Snapshots store these types: add fields with defaults, and rename nothing. Skipped fields are derived.

use std::collections::{BTreeSet, VecDeque};

use neap_common::api::Tier;
use neap_common::ids::{JobId, TaskId};
use neap_common::job::{Association, Exit, JobSpec, ReplicaRange, StopReason, Work};
use neap_common::serving::is_default;
use neap_common::units::Time;
use serde::{Deserialize, Serialize};

use super::{Demand, Model, NodeId, Place, Replica, Resources, Stage};
use crate::event::{Fate, Outcome};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Held or queued; its line says which.
    Waiting,
    /// It has room, and waits for what is leaving that room.
    Placed,
    Started,
    Stopping(Fate),
    Paused,
    Finished(Outcome),
}

/// One instant on both clocks: the steady one for timers, and the wall's for people.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    pub steady: Time,
    pub wall: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub spec: JobSpec,
    pub phase: Phase,
    pub position: u64,
    pub attempt: u32,
    /// The launch that last placed it.
    pub placed_by: LaunchId,
    /// Those that are not yet known to be gone.
    #[serde(skip)]
    pub tasks: BTreeSet<TaskId>,
    pub ended_tasks: VecDeque<TaskId>,
    /// Promised replicas of each tier.
    #[serde(skip)]
    pub minimum: BTreeSet<TaskId>,
    #[serde(skip)]
    pub surplus: BTreeSet<TaskId>,
    /// [`Self::missing_gpus`], as last charged to the quota.
    #[serde(skip)]
    pub missing_gpus_charged: u64,
    /// How many times each rank, or each replica number, has started.
    pub starts: Vec<u32>,
    /// The indices into `starts` that no task has now.
    #[serde(skip)]
    pub vacant: BTreeSet<u32>,
    /// No task of this attempt has ended but by finishing its work.
    pub undisturbed: bool,
    /// Why it, or one of its replicas, was last stopped.
    pub message: Option<String>,
    /// How many attempts in a row were cut short and queued again, other than by preemption.
    pub setbacks: u32,
    pub not_before: Time,
    /// The nodes that have failed to launch it since it last ran.
    pub faulty_nodes: BTreeSet<NodeId>,
    pub submitted_at: Moment,
    /// When this attempt's tasks were all running.
    pub started_at: Option<Moment>,
    pub finished_at: Option<Moment>,
    pub revision: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: Model,
}

impl Job {
    pub fn new(id: JobId, spec: JobSpec, position: u64, now: Moment) -> Self {
        Self {
            id,
            spec,
            phase: Phase::Waiting,
            position,
            attempt: 0,
            placed_by: LaunchId(0),
            tasks: BTreeSet::new(),
            ended_tasks: VecDeque::new(),
            minimum: BTreeSet::new(),
            surplus: BTreeSet::new(),
            missing_gpus_charged: 0,
            starts: Vec::new(),
            vacant: BTreeSet::new(),
            undisturbed: true,
            message: None,
            setbacks: 0,
            not_before: Time(0),
            faulty_nodes: BTreeSet::new(),
            submitted_at: now,
            started_at: None,
            finished_at: None,
            revision: 0,
            model: Model::default(),
        }
    }

    pub fn association(&self) -> &Association {
        &self.spec.association
    }

    pub fn place(&self) -> Place {
        Place { position: self.position, job: self.id }
    }

    pub fn demand(&self) -> Demand {
        Demand::of(&self.spec)
    }

    pub fn range(&self) -> Option<ReplicaRange> {
        match self.spec.work {
            Work::Inference(range) => Some(range),
            Work::Training { .. } => None,
        }
    }

    pub fn stage(&self) -> Option<Stage> {
        match self.phase {
            Phase::Placed => Some(Stage::Planned),
            Phase::Started => Some(Stage::Started),
            Phase::Stopping(_) => Some(Stage::Stopping),
            Phase::Waiting | Phase::Paused | Phase::Finished(_) => None,
        }
    }

    pub fn is_placed(&self) -> bool {
        matches!(self.phase, Phase::Placed | Phase::Started)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }

    pub fn deadline(&self) -> Option<Time> {
        match (&self.phase, self.spec.work) {
            (Phase::Started, Work::Training { time_limit, .. }) => Some(self.started_at?.steady + time_limit?),
            _ => None,
        }
    }

    /// How many surplus replicas it may have.
    pub fn elasticity(&self) -> u64 {
        self.range().map_or(0, |range| (range.max - range.min).into())
    }

    pub fn is_below_minimum(&self) -> bool {
        self.is_placed() && self.range().is_some_and(|range| self.minimum.len() < range.min as usize)
    }

    /// The GPUs of minimum replicas that it has lost. The quota keeps them for it.
    pub fn missing_gpus(&self) -> u64 {
        let min = self.range().filter(|_| self.is_placed()).map_or(0, |range| range.min);
        u64::from(min).saturating_sub(self.minimum.len() as u64) * u64::from(self.spec.shape.gpus)
    }

    pub fn is_below_maximum(&self) -> bool {
        self.is_placed() && !self.is_below_minimum() && self.surplus_size() < self.surplus_wanted()
    }
}

impl Demand {
    /// What a job needs before it can be placed.
    pub fn of(spec: &JobSpec) -> Self {
        let (tier, count) = match spec.work {
            Work::Training { nodes, preemptible: false, .. } => (Tier::Guaranteed, nodes),
            Work::Training { nodes, preemptible: true, .. } => (Tier::Preemptible, nodes),
            Work::Inference(range) => (Tier::Minimum, range.min),
        };
        Self { tier, shape: spec.shape.clone(), count }
    }

    pub fn one_replica(job: &Job, tier: Tier) -> Self {
        Self { tier, shape: job.spec.shape.clone(), count: 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskPhase {
    Planned(LaunchId),
    /// Commanded, and not yet reported running.
    Starting,
    Running,
    Stopping(StopReason),
    Ended(Exit),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    pub job: JobId,
    pub node: NodeId,
    pub resources: Resources,
    pub tier: Tier,
    pub phase: TaskPhase,
    /// The rank, or the replica's number.
    pub index: u32,
    pub attempt: u32,
    /// Where a replica listens, or where a rank finds rank 0. Known once it is told to start.
    pub listener: Option<(NodeId, u16)>,
    pub running_since: Option<Time>,
    /// How many of its predecessors in a row exited soon after starting.
    pub crashes: u32,
    /// It was started by an agent too old to give its shim a lease.
    #[serde(default)]
    pub lacks_lease: bool,
    /// It is from a backup, and has not been reported since. Its job may have run elsewhere, or finished.
    #[serde(default)]
    pub unconfirmed: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub replica: Replica,
}

impl Task {
    pub fn stage(&self) -> Option<Stage> {
        match self.phase {
            TaskPhase::Planned(_) => Some(Stage::Planned),
            TaskPhase::Starting | TaskPhase::Running => Some(Stage::Started),
            TaskPhase::Stopping(_) => Some(Stage::Stopping),
            TaskPhase::Ended(_) => None,
        }
    }

    pub fn is_promised(&self) -> bool {
        matches!(self.stage(), Some(Stage::Planned | Stage::Started))
    }

    pub fn is_occupying(&self) -> bool {
        matches!(self.stage(), Some(Stage::Started | Stage::Stopping))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LaunchId(pub u64);

/// Tasks that start together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub job: JobId,
    pub tasks: Vec<TaskId>,
    /// Its victims' tasks, which it never runs beside.
    pub after: Vec<TaskId>,
    pub not_before: Time,
}
