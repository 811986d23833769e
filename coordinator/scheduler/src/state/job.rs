//! A job, and what follows from its fields.
//!
//! Snapshots store these types. Skipped fields are derived.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use neap_spec::exit::LostOutput;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::is_default;
use neap_spec::job::{Association, Defaults, JobSpec, ReplicaRange, Work};
use neap_spec::lazy_box::LazyBox;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{
    AfterStop, Demand, Elements, Idleness, LaunchId, NodeId, Outcome, Profile, QueuePosition, SchedulingGate,
    ServingState, Stage, State, Subclass, Timeline,
};

/// Where a job is in its life.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// The job is not yet in the queue. See [`SchedulingGate`].
    Gated,
    /// The job is an array with unfinished elements.
    Array,
    /// The job is held or queued. Its [`super::JobClass`] says which.
    Waiting,
    /// The job has been given resources, and waits for them to be vacated.
    Placed,
    /// The job's tasks have been told to start.
    Started,
    Stopping(AfterStop),
    Paused,
    Finished(Outcome),
}

/// One instant on both clocks: the steady clock for timers, and the wall clock for people.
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
    /// The job's position in the queue. Lower is earlier.
    pub position: u64,
    /// How many times the job has started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// The launch that last placed the job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placed_by: LaunchId,
    /// The tasks that are not yet known to be gone.
    #[serde(skip)]
    pub tasks: BTreeSet<TaskId>,
    /// The most recent tasks that are gone, oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended_tasks: VecDeque<TaskId>,
    /// The minimum replicas that are placed and not stopping, each by its first task.
    #[serde(skip)]
    pub minimum: BTreeSet<TaskId>,
    /// The surplus replicas that are placed and not stopping, each by its first task.
    #[serde(skip)]
    pub surplus: BTreeSet<TaskId>,
    /// [`Self::missing_gpus`], as last charged to the quota.
    #[serde(skip)]
    pub missing_gpus_charged: u64,
    /// How many times each rank, or each replica number, has started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub starts: Vec<u32>,
    /// The indices into `starts` that no task has now.
    #[serde(skip)]
    pub vacant: BTreeSet<u32>,
    /// Whether every task of this attempt that has ended did so by succeeding.
    pub undisturbed: bool,
    /// Why the job, or one of its replicas, was last stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// How many attempts in a row were cut short and queued again, other than by preemption.
    #[serde(default, skip_serializing_if = "is_default")]
    pub setbacks: u32,
    /// The end of the backoff that follows `setbacks`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_before: Time,
    /// The nodes that have failed to launch the job since it last ran.
    #[serde(default, skip_serializing_if = "is_default")]
    pub faulty_nodes: BTreeSet<NodeId>,
    /// The nodes on which an attempt has failed and been retried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_on: BTreeSet<NodeId>,
    pub submitted_at: Moment,
    /// When this attempt's tasks were all running.
    #[serde(default, skip_serializing_if = "is_default")]
    pub started_at: Option<Moment>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub finished_at: Option<Moment>,
    /// Rises with each change to the job or its tasks, other than a hold or a release.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: u64,
    /// What only an inference job has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: LazyBox<ServingState>,
    /// When the job last passed its gate, was resumed, or gave way to another borrower. Its wait counts from here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resumed_at: Option<Time>,
    /// When the job was last placed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placed_at: Time,
    /// The run time that its user's history predicted when the job was placed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expected: Option<Duration>,
    /// Whether a launch of the job's next attempt has been withdrawn.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_moved: bool,
    /// Whether the job is paused, instead of queued, if this attempt is cut short.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pauses_later: bool,
    /// Whether someone has asked for the job to be queued again, so that this attempt's success does not finish it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub must_run_again: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gate: LazyBox<SchedulingGate>,
    /// The progress of an array. `None` for any other job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub elements: Option<Box<Elements>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries_used: u32,
    #[serde(rename = "story", default, skip_serializing_if = "is_default")]
    pub timeline: LazyBox<Timeline>,
    /// The output that was lost, from all the job's tasks or all an array's elements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_output: LazyBox<LostOutput>,
    /// The recent times at which a GPU failed under the job, or under one of its elements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu_faults: LazyBox<Vec<Time>>,
    /// The digest of the job's image, by the version of a model, and otherwise under 0. An array has its elements'.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image_digests: LazyBox<BTreeMap<u32, String>>,
    /// What the job has used. An array has the sums of its elements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub profile: LazyBox<Profile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle: Option<Box<Idleness>>,
    /// Whether this attempt has been reported idle before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_idled: bool,
    /// Whether an administrator has put the job first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_expedited: bool,
    /// When the job last went back to the queue from its nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stopped_at: Time,
}

impl Job {
    pub fn new(id: JobId, spec: JobSpec, position: u64, now: Moment) -> Self {
        let gate = SchedulingGate::of(&spec);
        Self {
            id,
            phase: match spec.array {
                Some(_) => Phase::Array,
                None if gate.is_shut => Phase::Gated,
                None => Phase::Waiting,
            },
            gate: gate.into(),
            elements: spec.array.as_ref().map(|_| Box::default()),
            retries_used: 0,
            timeline: LazyBox::default(),
            lost_output: LazyBox::default(),
            gpu_faults: LazyBox::default(),
            image_digests: LazyBox::default(),
            profile: LazyBox::default(),
            idle: None,
            has_idled: false,
            is_expedited: false,
            stopped_at: Time(0),
            spec,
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
            failed_on: BTreeSet::new(),
            submitted_at: now,
            started_at: None,
            finished_at: None,
            revision: 0,
            model: LazyBox::default(),
            resumed_at: None,
            placed_at: Time(0),
            expected: None,
            has_moved: false,
            pauses_later: false,
            must_run_again: false,
        }
    }

    pub fn association(&self) -> &Association {
        &self.spec.association
    }

    pub fn queue_position(&self) -> QueuePosition {
        // Positions start at 1.
        QueuePosition { position: if self.is_expedited { 0 } else { self.position }, job: self.id }
    }

    pub fn demand(&self) -> Demand {
        Demand::of(&self.spec)
    }

    pub fn subclass(&self) -> Subclass {
        Subclass { time_limit: self.time_limit(), nice: self.spec.nice, failed_on: self.failed_on.first().copied() }
    }

    pub fn tier(&self) -> Tier {
        tier_and_count(&self.spec).0
    }

    /// The GPUs that the job needs in order to be placed.
    pub fn gpus(&self) -> u64 {
        u64::from(tier_and_count(&self.spec).1) * u64::from(self.spec.shape.gpus)
    }

    pub fn time_limit(&self) -> Option<Duration> {
        match self.spec.work {
            Work::Training { time_limit, .. } => time_limit,
            Work::Inference(_) => None,
        }
    }

    /// When the job began to wait. Time spent held counts, and being queued again does not reset it.
    pub fn waiting_since(&self) -> Time {
        self.resumed_at.unwrap_or(self.submitted_at.steady)
    }

    /// When this attempt began to run, or until then, when it was placed.
    pub fn began(&self) -> Time {
        self.started_at.map_or(self.placed_at, |moment| moment.steady)
    }

    /// Whether the job, if it started at `start`, could still hold its nodes after `time`.
    pub fn may_run_past(&self, start: Time, time: Time) -> bool {
        self.time_limit().is_none_or(|limit| start + limit + self.spec.grace > time)
    }

    pub fn is_inference(&self) -> bool {
        matches!(self.spec.work, Work::Inference(_))
    }

    pub fn is_training(&self) -> bool {
        !self.is_inference()
    }

    pub fn replica_range(&self) -> Option<ReplicaRange> {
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
            Phase::Gated | Phase::Array | Phase::Waiting | Phase::Paused | Phase::Finished(_) => None,
        }
    }

    /// What becomes of a stopping job once its tasks are gone.
    pub fn after_stop(&self) -> Option<&AfterStop> {
        if let Phase::Stopping(after_stop) = &self.phase { Some(after_stop) } else { None }
    }

    pub fn is_placed(&self) -> bool {
        matches!(self.phase, Phase::Placed | Phase::Started)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }

    /// Whether the job has finished, or will once its tasks are gone.
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Finished(_) | Phase::Stopping(AfterStop::Finish(_)))
    }

    /// The job's key among the finished jobs. An array sorts after its elements, which need its program until they
    /// leave memory.
    pub fn finish_order(&self) -> Option<(Time, JobId)> {
        Some((Time(self.finished_at?.steady.0 + u64::from(self.elements.is_some())), self.id))
    }

    /// When a running job reaches its time limit.
    pub fn deadline(&self) -> Option<Time> {
        Some(self.started_at.filter(|_| self.phase == Phase::Started)?.steady + self.time_limit()?)
    }

    pub fn max_surplus(&self) -> u64 {
        self.replica_range().map_or(0, |range| (range.max - range.min).into())
    }

    pub fn is_below_minimum(&self) -> bool {
        self.is_placed() && self.replica_range().is_some_and(|range| self.minimum.len() < range.min as usize)
    }

    /// The GPUs of the minimum replicas that the job has lost. They stay charged to its quota, so that it can get them
    /// back.
    pub fn missing_gpus(&self) -> u64 {
        let min = self.replica_range().filter(|_| self.is_placed()).map_or(0, |range| range.min);
        u64::from(min).saturating_sub(self.minimum.len() as u64).saturating_mul(self.replica_gpus())
    }

    /// How many nodes each replica spans. It is 1 for training.
    pub fn span(&self) -> u32 {
        self.spec.serving.nodes
    }

    /// What a replica counts for in limits and quotas, in their units.
    pub fn replica_gpus(&self) -> u64 {
        self.spec.shape.gpu_charge().times(self.span().into()).0
    }

    pub fn is_below_maximum(&self) -> bool {
        self.is_placed() && !self.is_below_minimum() && self.surplus_size() < self.surplus_wanted()
    }
}

fn tier_and_count(spec: &JobSpec) -> (Tier, u32) {
    match spec.work {
        Work::Training { nodes, preemptible: false, .. } => (Tier::Guaranteed, nodes),
        Work::Training { nodes, preemptible: true, .. } => (Tier::Preemptible, nodes),
        Work::Inference(range) => (Tier::Minimum, range.min.saturating_mul(spec.serving.nodes)),
    }
}

impl Demand {
    /// The demand of a job that has yet to be placed.
    pub fn of(spec: &JobSpec) -> Self {
        let (tier, count) = tier_and_count(spec);
        Self { tier, shape: spec.shape.clone(), count, span: spec.serving.nodes, queue: spec.queue.clone() }
    }

    pub fn one_replica(job: &Job, tier: Tier) -> Self {
        Self { tier, count: job.span(), ..job.demand() }
    }
}

impl State {
    /// Which of a job's values were left to the policy. Release 3afa9a4 did not record that, so for its jobs only cores
    /// that equal today's default count.
    pub(crate) fn defaults_of(&self, spec: &JobSpec) -> Defaults {
        let guess =
            || Defaults { cores: spec.shape.cores == self.default_cores(spec.shape.gpus), ..Defaults::default() };
        spec.defaults.clone().unwrap_or_else(guess)
    }

    pub(crate) fn default_cores(&self, gpus: u32) -> u32 {
        gpus.saturating_mul(self.policy().scheduling.cores_per_gpu).max(1)
    }
}
