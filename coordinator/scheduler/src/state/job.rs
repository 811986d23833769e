//! Jobs.
//!
//! Snapshots store these types: add fields with defaults, and rename nothing. Skipped fields are derived.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use neap_spec::exit::LostOutput;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::is_default;
use neap_spec::job::{Association, Defaults, JobSpec, ReplicaRange, Work};
use neap_spec::lazy_box::LazyBox;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Demand, Elements, Fate, Gate, LaunchId, Model, NodeId, Outcome, Place, Stage, State, Story, Terms};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Not yet in the queue; see [`Gate`].
    Gated,
    /// An array, until its last element has finished.
    Array,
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
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// The launch that last placed it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placed_by: LaunchId,
    /// Those that are not yet known to be gone.
    #[serde(skip)]
    pub tasks: BTreeSet<TaskId>,
    #[serde(default, skip_serializing_if = "is_default")]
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
    #[serde(default, skip_serializing_if = "is_default")]
    pub starts: Vec<u32>,
    /// The indices into `starts` that no task has now.
    #[serde(skip)]
    pub vacant: BTreeSet<u32>,
    /// No task of this attempt has ended but by finishing its work.
    pub undisturbed: bool,
    /// Why it, or one of its replicas, was last stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// How many attempts in a row were cut short and queued again, other than by preemption.
    #[serde(default, skip_serializing_if = "is_default")]
    pub setbacks: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_before: Time,
    /// The nodes that have failed to launch it since it last ran.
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
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: LazyBox<Model>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resumed_at: Option<Time>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub placed_at: Time,
    /// Its run time by its user's history, when it was placed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expected: Option<Duration>,
    /// A plan for its next attempt has been withdrawn.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_moved: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gate: LazyBox<Gate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub elements: Option<Box<Elements>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries_used: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub story: LazyBox<Story>,
    /// Of all its tasks, or of an array's elements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_output: LazyBox<LostOutput>,
    /// When GPUs have lately failed under it, or under its elements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu_faults: LazyBox<Vec<Time>>,
}

impl Job {
    pub fn new(id: JobId, spec: JobSpec, position: u64, now: Moment) -> Self {
        let is_shut = !spec.after.is_empty() || spec.element.is_some();
        Self {
            id,
            phase: match spec.array {
                Some(_) => Phase::Array,
                None if is_shut => Phase::Gated,
                None => Phase::Waiting,
            },
            gate: Gate { is_shut, awaits: spec.after.clone(), ..Gate::default() }.into(),
            elements: spec.array.as_ref().map(|_| Box::default()),
            retries_used: 0,
            story: LazyBox::default(),
            lost_output: LazyBox::default(),
            gpu_faults: LazyBox::default(),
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

    pub fn terms(&self) -> Terms {
        Terms { time_limit: self.time_limit(), nice: self.spec.nice, failed_on: self.failed_on.first().copied() }
    }

    pub fn tier(&self) -> Tier {
        tier_and_count(&self.spec).0
    }

    /// What it needs before it can be placed.
    pub fn gpus(&self) -> u64 {
        u64::from(tier_and_count(&self.spec).1) * u64::from(self.spec.shape.gpus)
    }

    pub fn time_limit(&self) -> Option<Duration> {
        match self.spec.work {
            Work::Training { time_limit, .. } => time_limit,
            Work::Inference(_) => None,
        }
    }

    /// Time held counts, and being queued again loses none.
    pub fn waiting_since(&self) -> Time {
        self.resumed_at.unwrap_or(self.submitted_at.steady)
    }

    /// When this attempt began, or until it runs, when it was placed.
    pub fn began(&self) -> Time {
        self.started_at.map_or(self.placed_at, |moment| moment.steady)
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
            Phase::Gated | Phase::Array | Phase::Waiting | Phase::Paused | Phase::Finished(_) => None,
        }
    }

    pub fn is_placed(&self) -> bool {
        matches!(self.phase, Phase::Placed | Phase::Started)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }

    /// It has finished, or will once its tasks are gone.
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Finished(_) | Phase::Stopping(Fate::Finish(_)))
    }

    /// Its place among the finished jobs. An array's comes after its elements', which need its program.
    pub fn finish_order(&self) -> Option<(Time, JobId)> {
        Some((Time(self.finished_at?.steady.0 + u64::from(self.elements.is_some())), self.id))
    }

    pub fn deadline(&self) -> Option<Time> {
        Some(self.started_at.filter(|_| self.phase == Phase::Started)?.steady + self.time_limit()?)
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

fn tier_and_count(spec: &JobSpec) -> (Tier, u32) {
    match spec.work {
        Work::Training { nodes, preemptible: false, .. } => (Tier::Guaranteed, nodes),
        Work::Training { nodes, preemptible: true, .. } => (Tier::Preemptible, nodes),
        Work::Inference(range) => (Tier::Minimum, range.min),
    }
}

impl Demand {
    /// What a job needs before it can be placed.
    pub fn of(spec: &JobSpec) -> Self {
        let (tier, count) = tier_and_count(spec);
        Self { tier, shape: spec.shape.clone(), count, queue: spec.queue.clone() }
    }

    pub fn one_replica(job: &Job, tier: Tier) -> Self {
        Self { tier, count: 1, ..job.demand() }
    }
}

impl State {
    /// Of a job that did not record them, only cores that equal today's default are taken for one.
    pub(crate) fn defaults_of(&self, spec: &JobSpec) -> Defaults {
        let guess = || Defaults { cores: spec.shape.cores == self.usual_cores(spec.shape.gpus), ..Defaults::default() };
        spec.defaults.clone().unwrap_or_else(guess)
    }

    pub(crate) fn usual_cores(&self, gpus: u32) -> u32 {
        gpus.saturating_mul(self.policy().scheduling.cores_per_gpu).max(1)
    }
}
