//! The decisions that the journal stores. These types are the journal's format: add to them, and rename nothing.

use std::time::Duration;

use neap_policy::Policy;
use neap_protocol::routes::GatewayName;
use neap_protocol::wire::{AgentId, Health};
use neap_spec::exit::{Exit, StopReason};
use neap_spec::hardware::Hardware;
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::job::{JobSpec, ReplicaRange};
use neap_spec::states::{JobState, Tier};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{AccessEvent, GpuSet, LaunchId, Place, Receipt, Restoration, Term, Version};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    PolicySet {
        policy: Policy,
    },
    /// The wall clock is now this many milliseconds ahead of the scheduler's.
    ClockSet {
        offset: i64,
    },
    /// A node is new, its hardware has changed, or its agent has restarted.
    NodeSeen {
        node: NodeName,
        hardware: Hardware,
        agent: AgentId,
    },
    /// A node has left, or has been silent for so long that its silence is no news; or it is back.
    NodeAbsent {
        node: NodeName,
        absent: bool,
    },
    /// A task that was written off is now known to be gone.
    Reconciled {
        node: NodeName,
        task: TaskId,
    },
    NodeOnline {
        node: NodeName,
        online: bool,
    },
    /// It no longer counts as registered, until its agent restarts.
    NodeRemoved {
        node: NodeName,
    },
    Drained {
        node: NodeName,
        /// A UUID; `None` is the whole node.
        gpu: Option<String>,
        drained: bool,
        reason: Option<String>,
    },
    /// The node is to be drained when the wall clock reaches `at`.
    DrainPlanned {
        node: NodeName,
        at: Time,
    },
    /// An array's elements get the ids that follow its own.
    Submitted {
        job: JobId,
        spec: JobSpec,
    },
    /// `job` waits for one that had ended before it was submitted.
    Recalled {
        job: JobId,
        awaited: JobId,
        state: JobState,
    },
    /// Their dependencies are met and their arrays have room, so they join the queue.
    Admitted {
        jobs: Vec<JobId>,
    },
    /// A failed attempt has used up one of the job's retries.
    Retried {
        job: JobId,
        /// Where it failed.
        #[serde(default)]
        node: Option<NodeName>,
    },
    /// They may have succeeded without anyone hearing of it. Unless they run again, their ends meet no dependency.
    Doubted {
        jobs: Vec<JobId>,
    },
    /// The job, or each of its elements, is paused, since one that it waited for has ended in doubt.
    PausedForDoubt {
        job: JobId,
    },
    /// What is not given stays.
    Amended {
        job: JobId,
        time_limit: Option<Duration>,
        nice: Option<u32>,
    },
    Rescaled {
        job: JobId,
        range: ReplicaRange,
    },
    /// Every queued job in the same line as `like` is held. One event covers any number of jobs.
    Held {
        like: JobId,
    },
    /// `from` is held behind a job that has waited long, with the later jobs of its line and terms.
    HeldBehind {
        from: JobId,
    },
    /// The held jobs in the same line as `like` are released, up to `before`.
    Released {
        like: JobId,
        before: Option<Place>,
        /// Only those with its terms.
        by_terms: bool,
    },
    /// A waiting job gathers room for this many tasks on each node, and is expected to have it by `start`.
    Reserved {
        job: JobId,
        seats: Vec<(NodeName, u64)>,
        start: Time,
        #[serde(default)]
        term: Term,
    },
    Unreserved {
        job: JobId,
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
    /// A surplus replica stops, because of a lower maximum, load or limit, or because it has been replaced.
    Shrunk {
        task: TaskId,
    },
    /// A replica stops, whatever its tier, because its GPU has failed.
    Evacuated {
        task: TaskId,
        message: String,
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
    /// Training that keeps being queued again starts no sooner than `until`.
    Delayed {
        job: JobId,
        setbacks: u32,
        until: Time,
    },
    /// A request with an idempotency key has taken effect.
    Receipted {
        receipt: Receipt,
    },
    /// These finished jobs are in the archive, and leave memory.
    Retired {
        jobs: Vec<JobId>,
    },
    /// The state is from a backup. Numbering goes on from far ahead, past any that were given out since.
    Restored {
        restoration: Restoration,
        last_job: JobId,
        last_task: TaskId,
    },
    /// A task from a backup has been reported running, so the backup was right about its job.
    Confirmed {
        task: TaskId,
    },
    /// The nodes have said what happened since the backup, so rounds go on. Jobs that may have run since are paused.
    RestoreSettled {
        in_doubt: Vec<JobId>,
    },
    /// A GPU has failed under the job, or an element of it. Its faults from before `since` no longer count.
    GpuFailedUnder {
        job: JobId,
        since: Time,
    },
    /// These are `origin`, or elements of it. Its faults then count no more.
    PausedForGpuFaults {
        origin: JobId,
        jobs: Vec<JobId>,
        message: String,
    },
    /// The policy in force is about to be replaced, and is kept for an administrator to print.
    PolicyKept,
    /// The name of a model that has ended is free for anyone.
    NameReleased {
        name: String,
    },
    Serving(ServingEvent),
    Access(AccessEvent),
}

/// What concerns only inference.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServingEvent {
    GatewaySeen {
        gateway: GatewayName,
        url: String,
    },
    GatewayGone {
        gateway: GatewayName,
    },
    Probed {
        task: TaskId,
        health: Health,
    },
    /// A stopping replica has no request left. It gets SIGTERM.
    DrainEnded {
        task: TaskId,
    },
    /// It may have some, and gets SIGTERM all the same.
    DrainOverdue {
        task: TaskId,
    },
    /// The job's load needs this many replicas.
    Wanted {
        job: JobId,
        replicas: u32,
    },
    /// `spec` takes effect now, and has the program and probe that the job had. A `candidate` has the next ones.
    Updated {
        job: JobId,
        spec: Box<JobSpec>,
        candidate: Option<Version>,
        below_minimum: bool,
    },
    /// The candidate becomes the job's version.
    Adopted {
        job: JobId,
    },
    Abandoned {
        job: JobId,
        reason: String,
    },
    /// A new replica for `old`: beside it as surplus, or if `old` is among the victims, with its tier.
    Replaced {
        old: TaskId,
        launch: LaunchId,
        seat: Seat,
        victims: Vec<Victim>,
    },
}

impl From<ServingEvent> for Event {
    fn from(event: ServingEvent) -> Self {
        Self::Serving(event)
    }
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
    Failed {
        exit_code: Option<i32>,
        message: String,
    },
    TimedOut {
        exit_code: Option<i32>,
    },
    Cancelled,
    /// It was cancelled, because a dependency can no longer be met.
    Unmet {
        message: String,
    },
}

impl Outcome {
    pub fn state(&self) -> JobState {
        match self {
            Self::Succeeded => JobState::Succeeded,
            Self::Failed { .. } | Self::TimedOut { .. } => JobState::Failed,
            Self::Cancelled | Self::Unmet { .. } => JobState::Cancelled,
        }
    }
}
