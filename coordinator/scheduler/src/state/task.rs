//! Tasks, and the launches that they wait in between being placed and being started.
//!
//! Snapshots store these types: add fields with defaults, and rename nothing.

use neap_spec::exit::{Exit, StopReason};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::is_default;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{NodeId, Replica, Resources, Stage};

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

    /// It is from a backup, and has not been reported since. Its job may have run elsewhere, or finished.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
