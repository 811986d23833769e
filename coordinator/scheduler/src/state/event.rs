//! The decisions that the journal stores.
//!
//! These types are the journal's format. Add variants, and fields with defaults, but change no stored name.

use std::collections::BTreeSet;
use std::time::Duration;

use neap_policy::{BudgetId, Policy};
use neap_protocol::api::StepEnd;
use neap_protocol::routes::{GatewayName, UsageBatch};
use neap_protocol::wire::{AgentId, Health};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::hardware::Hardware;
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::job::{JobSpec, ReplicaRange};
use neap_spec::states::{JobState, Tier};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{
    AccessEvent, AdvanceReservation, GpuSet, Idleness, LaunchId, Measurement, Message, ModelVersion, QueuePosition,
    Receipt, ReservationTerm, Restoration, Step,
};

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
    /// A node has been marked absent, because it left or has been silent for long, or it is back.
    NodeAbsent {
        node: NodeName,
        absent: bool,
    },
    /// A task that was written off is now known to be gone.
    Reconciled {
        node: NodeName,
        task: TaskId,
    },
    /// A node has come into service, or gone out of it. Its tasks are not affected.
    NodeOnline {
        node: NodeName,
        online: bool,
    },
    /// A node no longer counts as registered, until its agent restarts.
    NodeRemoved {
        node: NodeName,
    },
    /// A node, or one of its GPUs, has been drained or undrained.
    Drained {
        node: NodeName,
        /// The GPU's UUID, or `None` for the whole node.
        gpu: Option<String>,
        drained: bool,
        reason: Option<String>,
    },
    /// The node is to be drained when the wall clock reaches `at`.
    DrainPlanned {
        node: NodeName,
        at: Time,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// An advance reservation has been made, has begun, or is gone.
    AdvanceReserved {
        name: String,
        reservation: Option<AdvanceReservation>,
    },
    /// Preemptible training stops, because its node's maintenance has begun.
    Evicted {
        job: JobId,
        message: String,
    },
    /// A budget is spent, or no longer is.
    BudgetSpent {
        budget: BudgetId,
        is_spent: bool,
    },
    /// These jobs go before all others until they start, or no longer do.
    Expedited {
        jobs: Vec<JobId>,
        is_first: bool,
    },
    /// Tasks have used this much since their last measurements.
    Measured {
        measurements: Vec<Measurement>,
    },
    /// A job's GPUs have been idle for long enough to take it to another stage, or no longer are.
    Idled {
        job: JobId,
        idleness: Option<Idleness>,
        detail: String,
    },
    /// The policy's administrators are to be told this.
    Announced {
        message: Message,
    },
    /// These notices have been delivered, or given up.
    NoticesSettled {
        numbers: Vec<u64>,
    },
    /// A job has been accepted. An array's elements get the ids that follow its own.
    Submitted {
        job: JobId,
        spec: JobSpec,
    },
    /// `job` depends on `awaited`, which had already ended in `state` when `job` was submitted or updated.
    #[serde(rename = "recalled")]
    DependencyEnded {
        job: JobId,
        awaited: JobId,
        state: JobState,
    },
    /// These jobs join the queue, since their dependencies are met and their arrays allow more elements.
    Admitted {
        jobs: Vec<JobId>,
    },
    /// The time at which the job may begin has come.
    BeginReached {
        job: JobId,
    },
    /// A singleton waits for this job with the same name to end, or for none.
    SingletonChecked {
        job: JobId,
        behind: Option<JobId>,
    },
    /// A failed attempt has used up one of the job's retries.
    Retried {
        job: JobId,
        /// The node on which the attempt failed.
        #[serde(default)]
        node: Option<NodeName>,
    },
    /// The outcome of these jobs is unknown. Unless they run again, they meet no dependency on success or failure.
    #[serde(rename = "doubted")]
    MarkedInDoubt {
        jobs: Vec<JobId>,
    },
    /// A job, or each element of an array, is paused because a job that it depends on ended with an unknown outcome.
    PausedForDoubt {
        job: JobId,
    },
    /// A job's time limit or nice value has changed. `None` leaves a value as it is. Release 3afa9a4 wrote
    /// this in place of `Edited`.
    Amended {
        job: JobId,
        time_limit: Option<Duration>,
        nice: Option<u32>,
    },
    /// Training jobs have new options. Each keeps its own program, and its place in its array.
    Edited {
        jobs: Vec<JobId>,
        spec: Box<JobSpec>,
        /// The options that were changed, for the history.
        changes: String,
        /// Whether waiting jobs go to the back of the queue.
        loses_place: bool,
    },
    /// The conditions for the job's start are taken from its spec again, and it or its elements leave the queue.
    Regated {
        job: JobId,
    },
    /// An inference job has a new range of replicas.
    Rescaled {
        job: JobId,
        range: ReplicaRange,
    },
    /// Every queued job in the class of `like` is held. One event covers any number of jobs.
    Held {
        like: JobId,
    },
    /// `from` and the later jobs of its subclass are held, to leave a limit to a starving job.
    HeldBehind {
        from: JobId,
    },
    /// The held jobs in the class of `like` are released, up to `before`.
    Released {
        like: JobId,
        before: Option<QueuePosition>,
        /// Whether only the subclass of `like` is released.
        #[serde(rename = "by_terms")]
        only_subclass: bool,
    },
    /// A waiting job has reserved nodes, and is expected to start by `start`.
    Reserved {
        job: JobId,
        #[serde(rename = "seats")]
        tasks_by_node: Vec<(NodeName, u64)>,
        start: Time,
        #[serde(default)]
        term: ReservationTerm,
    },
    /// A job's reservation has been dropped.
    Unreserved {
        job: JobId,
    },
    /// A job's tasks have been given resources, and the victims that hold those resources stop.
    Placed {
        launch: LaunchId,
        job: JobId,
        tier: Tier,
        #[serde(rename = "seats")]
        allocations: Vec<Allocation>,
        victims: Vec<Victim>,
    },
    /// A launch is given up, because a node or GPU went out of service before its tasks started.
    Withdrawn {
        launch: LaunchId,
    },
    /// A launch's tasks are told to start, each with its port.
    Started {
        launch: LaunchId,
        ports: Vec<u16>,
    },
    /// Every task of this job or array, or of this version of a model, is to use this digest of its image.
    ImagePinned {
        job: JobId,
        version: u32,
        digest: String,
    },
    /// A node has reported a task running.
    Running {
        task: TaskId,
    },
    /// A task is known to be gone. With `after_stop`, its job's other tasks stop.
    Ended {
        task: TaskId,
        exit: Exit,
        #[serde(rename = "fate")]
        after_stop: Option<AfterStop>,
    },
    /// A job has been given room for a step on its own nodes.
    StepStarted {
        job: JobId,
        step: Step,
    },
    /// A step has ended. Its exit code may follow in another of these.
    StepEnded {
        job: JobId,
        step: u32,
        end: StepEnd,
    },
    /// A replica has exited, and its room goes to a successor that starts at `at`. If it spans nodes, its other tasks
    /// stop, and the successor's tasks have the ids from `successor` on.
    Crashed {
        task: TaskId,
        exit: Exit,
        successor: TaskId,
        launch: LaunchId,
        /// How many times in a row the replica has now crashed.
        crashes: u32,
        at: Time,
    },
    /// A job's tasks stop. `after_stop` takes effect when the last one is gone.
    Stopped {
        job: JobId,
        reason: StopReason,
        #[serde(rename = "fate")]
        after_stop: AfterStop,
    },
    /// This user has just cancelled these jobs.
    CancelledBy {
        jobs: Vec<JobId>,
        user: String,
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
    /// A paused job goes to the back of the queue.
    Resumed {
        job: JobId,
    },
    /// A job that goes on running is to be paused if it would be queued again, or no longer is.
    PauseDeferred {
        job: JobId,
        is_wanted: bool,
    },
    /// A job that has started, and may have finished, goes to the back of the queue once its tasks are gone.
    Requeued {
        job: JobId,
        /// [`StopReason::Requeued`] or [`StopReason::TimeLimit`].
        reason: StopReason,
    },
    /// A training job that keeps being queued again starts no sooner than `until`.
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
    /// The state has been restored from a backup. Job and task ids jump ahead, past any that were given out since.
    Restored {
        restoration: Restoration,
        last_job: JobId,
        last_task: TaskId,
    },
    /// A task from a backup has been reported running, so the backup was right about its job.
    Confirmed {
        task: TaskId,
    },
    /// The nodes have reported what happened since the backup, so scheduling resumes. Jobs that may have run since are
    /// paused.
    RestoreSettled {
        in_doubt: Vec<JobId>,
    },
    /// A GPU has failed under the job, or under one of its elements. Faults before `since` no longer count.
    GpuFailedUnder {
        job: JobId,
        since: Time,
    },
    /// `jobs` are paused because GPUs keep failing under them. `origin` is the job or its array, and its count of
    /// faults is cleared.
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

/// The events that concern only inference.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServingEvent {
    /// A gateway is new, or its URL has changed.
    GatewaySeen { gateway: GatewayName, url: String },
    /// A gateway has left or fallen silent, so drains no longer wait for it.
    GatewayGone { gateway: GatewayName },
    /// A replica's agent has reported a change in its health.
    Probed { task: TaskId, health: Health },
    /// A draining replica has no request left, so it gets SIGTERM.
    DrainEnded { task: TaskId },
    /// A replica's drain has timed out, so it gets SIGTERM though it may still have requests.
    DrainOverdue { task: TaskId },
    /// The job's load needs this many replicas.
    Wanted { job: JobId, replicas: u32 },
    /// An inference job has been updated. `spec` takes effect now, with the old program and probe. `candidate` has the
    /// new ones, which are tried on one replica first.
    Updated {
        job: JobId,
        spec: Box<JobSpec>,
        candidate: Option<ModelVersion>,
        /// Whether the rollout may take the job below its minimum.
        below_minimum: bool,
    },
    /// The candidate becomes the job's version.
    Adopted { job: JobId },
    /// The candidate version is given up.
    Abandoned { job: JobId, reason: String },
    /// A new replica replaces `old`. It starts beside `old` as surplus, or takes its tier if `old` is among the
    /// victims.
    Replaced {
        old: TaskId,
        launch: LaunchId,
        #[serde(rename = "seat")]
        allocation: Allocation,
        /// The other tasks of a replica that spans nodes.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        others: Vec<Allocation>,
        victims: Vec<Victim>,
    },
    /// Requests have begun to wait for a model that has no minimum and no ready replica, or they have all left.
    Awaited { job: JobId, is_awaited: bool },
    /// A model with no minimum has had no requests for a while, or has some again.
    Idled { job: JobId, is_idle: bool },
    /// Gateways have found that a ready replica does not work, so it is to be replaced.
    Sickened { task: TaskId, problem: String },
    /// The job's version has answered a client, so the one before is no longer needed.
    Proven { job: JobId },
    /// The job's version has failed its first requests, so it goes back to the one before.
    Reverted { job: JobId, reason: String },
    /// A gateway's probe has shown whether the job's version can continue a reply.
    AbilityFound { job: JobId, can_continue: bool },
    /// The names that the job's servers list have changed.
    Listed { job: JobId, names: BTreeSet<String> },
    /// An instance of a gateway has counted these requests.
    Called { run: String, batch: UsageBatch },
}

impl From<ServingEvent> for Event {
    fn from(event: ServingEvent) -> Self {
        Self::Serving(event)
    }
}

/// The node and the GPUs that one task is given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub task: TaskId,
    pub node: NodeName,
    pub gpus: GpuSet,
}

/// Work that is preempted to make room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Victim {
    Surplus(TaskId),
    Training(JobId),
}

/// What becomes of a job once its tasks are gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AfterStop {
    Requeue { message: Option<String> },
    Pause,
    Finish(Outcome),
}

impl AfterStop {
    /// Why a job's other tasks are stopped, once one has ended with `exit`. Any rank may be first to meet the cause.
    pub fn reason_after(&self, exit: &Exit) -> StopReason {
        match (exit.cause, self) {
            (ExitCause::TimeLimit, _) => StopReason::TimeLimit,
            (ExitCause::Lost | ExitCause::NodeLost | ExitCause::NodeFault, _) => StopReason::NodeFailed,
            (_, Self::Requeue { .. }) => StopReason::Requeued,
            _ => StopReason::Sibling,
        }
    }
}

/// How a job finished.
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
    /// The job was cancelled, because a dependency can no longer be met.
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
