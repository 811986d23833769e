//! The decisions that the journal stores. These types are the journal's format: add to them, and rename nothing.

use neap_common::api::Tier;
use neap_common::hardware::Hardware;
use neap_common::ids::{JobId, NodeName, TaskId};
use neap_common::job::{Exit, JobSpec, ReplicaRange, StopReason};
use neap_common::policy::Policy;
use neap_common::units::Time;
use serde::{Deserialize, Serialize};

use crate::state::{GpuSet, LaunchId, Place};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    PolicySet {
        policy: Policy,
    },
    /// A node is new, or its hardware has changed.
    NodeSeen {
        node: NodeName,
        hardware: Hardware,
    },
    NodeOnline {
        node: NodeName,
        online: bool,
    },
    /// It no longer counts as registered, until it reports again.
    NodeRemoved {
        node: NodeName,
    },
    Drained {
        node: NodeName,
        /// A UUID; `None` is the whole node.
        gpu: Option<String>,
        drained: bool,
    },
    Submitted {
        job: JobId,
        spec: JobSpec,
    },
    Rescaled {
        job: JobId,
        range: ReplicaRange,
    },
    /// Every queued job in the same line as `like` is held. One event covers any number of jobs.
    Held {
        like: JobId,
    },
    /// The held jobs in the same line as `like` are released, up to `before`.
    Released {
        like: JobId,
        before: Option<Place>,
    },
    /// A whole plan: room for each task, and the stops that make it.
    Placed {
        launch: LaunchId,
        job: JobId,
        tier: Tier,
        seats: Vec<Seat>,
        victims: Vec<Victim>,
    },
    /// A plan's node or GPU went out of service before its tasks started.
    Withdrawn {
        launch: LaunchId,
    },
    /// A plan's tasks are told to start, each with its port.
    Started {
        launch: LaunchId,
        ports: Vec<u16>,
    },
    Running {
        task: TaskId,
    },
    /// A task is known to be gone. With a `fate`, its job's other tasks stop.
    Ended {
        task: TaskId,
        exit: Exit,
        fate: Option<Fate>,
    },
    /// A replica has exited, and its room goes to a successor that starts at `at`.
    Crashed {
        task: TaskId,
        exit: Exit,
        successor: TaskId,
        launch: LaunchId,
        /// How many times in a row this has now happened.
        crashes: u32,
        at: Time,
    },
    /// A job's tasks stop. It meets its fate when the last is gone.
    Stopped {
        job: JobId,
        reason: StopReason,
        fate: Fate,
    },
    /// A surplus replica stops, because of a lower maximum or limit.
    Shrunk {
        task: TaskId,
    },
    /// A surplus replica takes the place of a lost minimum one.
    Promoted {
        task: TaskId,
    },
    /// A minimum replica becomes surplus, and a surplus one of the same job takes its place.
    Swapped {
        minimum: TaskId,
        surplus: TaskId,
    },
    Resumed {
        job: JobId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub task: TaskId,
    pub node: NodeName,
    pub gpus: GpuSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Victim {
    Surplus(TaskId),
    Training(JobId),
}

/// What becomes of a job once its tasks are gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    Requeue { message: Option<String> },
    Pause,
    Finish(Outcome),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Succeeded,
    Failed { exit_code: Option<i32>, message: String },
    TimedOut { exit_code: Option<i32> },
    Cancelled,
}
