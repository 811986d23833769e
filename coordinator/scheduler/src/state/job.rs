//! A job, and what follows from its fields. Snapshots store these types.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::is_default;
use neap_spec::job::{Association, Defaults, JobSpec, ReplicaRange, Work};
use neap_spec::lazy_box::LazyBox;
use neap_spec::states::{JobState, Milestone, Tier};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{AfterStop, Demand, Outcome, Progress, QueuePosition, SchedulingGate, Stage, State, Subclass};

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
    pub submitted_at: Moment,
    /// Rises with each change to the job or its tasks, other than a hold or a release.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gate: LazyBox<SchedulingGate>,
    #[serde(flatten)]
    progress: LazyBox<Progress>,
}

/// A job's progress reads as its own fields.
impl Deref for Job {
    type Target = Progress;

    fn deref(&self) -> &Progress {
        &self.progress
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut Progress {
        &mut self.progress
    }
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
            progress: Progress { elements: spec.array.as_ref().map(|_| Box::default()), ..Progress::default() }.into(),
            spec,
            position,
            submitted_at: now,
            revision: 0,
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

    /// When the job began to wait, or last went back to the queue.
    pub fn unplaced_since(&self) -> Time {
        self.waiting_since().max(self.stopped_at)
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

    /// When the job finished by the wall clock, and how.
    pub fn final_milestone(&self) -> Option<(Time, Milestone)> {
        let Phase::Finished(outcome) = &self.phase else { return None };
        let milestone = match outcome.state() {
            JobState::Succeeded => Milestone::Succeeded,
            JobState::Failed => Milestone::Failed,
            _ => Milestone::Cancelled,
        };
        Some((self.finished_at?.wall, milestone))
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
