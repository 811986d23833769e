//! What keeps a job out of the queue: its dependencies, its time to begin, its namesakes, and its array's limit.
//!
//! Snapshots store these types. Skipped fields are derived.

use std::collections::BTreeSet;

use neap_spec::ids::JobId;
use neap_spec::is_default;
use neap_spec::job::{Dependency, DependencyKind, JobSpec};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Job, Phase, State};

/// The conditions that a job must meet before limits and priority apply to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SchedulingGate {
    /// Whether the job needs an `Admitted` event to join the queue.
    pub is_shut: bool,
    /// The dependencies that are still open. Each element has its own for [`DependencyKind::Each`], and its array
    /// has the rest.
    pub awaits: Vec<Dependency>,
    /// Why a dependency can no longer be met.
    pub unmet: Option<String>,
    /// Why the outcome of a dependency is unknown. It is cleared once the job has been paused for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<String>,
    /// The job's earliest start by the wall clock, until that has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begin: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub singleton: SingletonWait,
}

/// How far a singleton has got in waiting for its user's other jobs with the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SingletonWait {
    /// It has no such job to wait for, or is no singleton.
    #[default]
    Over,
    /// A round looks for one once the job's other conditions are met.
    Unchecked,
    Behind(JobId),
}

impl SchedulingGate {
    /// The gate of a new job. An element's conditions are its array's.
    pub fn of(spec: &JobSpec) -> Self {
        if spec.element.is_some() {
            return Self { is_shut: true, ..Self::default() };
        }
        let is_own = |each: &Dependency| each.on != DependencyKind::Each || spec.array.is_none();
        let gate = Self {
            awaits: spec.after.iter().copied().filter(is_own).collect(),
            begin: spec.timing.begin,
            singleton: if spec.timing.singleton { SingletonWait::Unchecked } else { SingletonWait::Over },
            ..Self::default()
        };
        Self { is_shut: !gate.is_clear(), ..gate }
    }

    /// Whether the job has nothing left to wait for.
    pub fn is_clear(&self) -> bool {
        self.awaits.is_empty() && self.begin.is_none() && self.singleton == SingletonWait::Over
    }

    pub fn needs_singleton_check(&self) -> bool {
        self.singleton == SingletonWait::Unchecked && self.awaits.is_empty() && self.begin.is_none()
    }

    pub fn awaited_jobs(&self) -> impl Iterator<Item = JobId> {
        let namesake = if let SingletonWait::Behind(job) = self.singleton { Some(job) } else { None };
        self.awaits.iter().map(|each| each.job).chain(namesake)
    }
}

neap_spec::shared_default!(SchedulingGate);

/// The progress of an array. It has counts, because finished elements may have left memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Elements {
    pub succeeded: u32,
    pub failed: u32,
    /// How many of the unsuccessful elements have an unknown outcome.
    pub in_doubt: u32,
    /// The indices of the elements that failed or were cancelled.
    pub unsuccessful: BTreeSet<u32>,
    /// The index and the exit code of the first element that failed.
    pub first_failure: Option<(u32, Option<i32>)>,
    /// The events of which the owner has been told for some element.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub notified: BTreeSet<String>,
    #[serde(skip)]
    pub live: LiveElements,
}

/// An array's unfinished elements, by phase.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveElements {
    /// Those that wait for an element of another array. They are not in `gated`.
    pub awaiting: BTreeSet<JobId>,
    pub gated: BTreeSet<JobId>,
    pub waiting: BTreeSet<JobId>,
    pub placed: BTreeSet<JobId>,
    pub paused: BTreeSet<JobId>,
    /// How many of them all have not begun to run.
    pub unstarted: u64,
}

impl LiveElements {
    pub fn set_for(&mut self, phase: &Phase, is_awaiting: bool) -> Option<&mut BTreeSet<JobId>> {
        match phase {
            Phase::Gated if is_awaiting => Some(&mut self.awaiting),
            Phase::Gated => Some(&mut self.gated),
            Phase::Waiting => Some(&mut self.waiting),
            Phase::Placed | Phase::Started | Phase::Stopping(_) => Some(&mut self.placed),
            Phase::Paused => Some(&mut self.paused),
            Phase::Array | Phase::Finished(_) => None,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = JobId> {
        [&self.placed, &self.waiting, &self.gated, &self.awaiting, &self.paused].into_iter().flatten().copied()
    }
}

impl Job {
    /// The elements of an array that may join the queue now.
    pub fn admissible(&self) -> impl Iterator<Item = JobId> {
        let most = self.spec.array.as_ref().and_then(|array| array.at_once).map_or(usize::MAX, |most| most as usize);
        let live = self.elements.iter().map(|elements| &elements.live).filter(|_| self.gate.is_clear());
        live.flat_map(move |live| live.gated.iter().take(most.saturating_sub(live.waiting.len() + live.placed.len())))
            .copied()
    }

    /// Whether the job has begun to run. For an array, each element has, or has ended.
    pub fn has_started(&self) -> bool {
        self.elements.as_ref().map_or(self.started_at.is_some(), |elements| elements.live.unstarted == 0)
    }

    /// Whether the next round must act on the job's gate: to admit the job or its elements, to cancel or pause it, or
    /// to finish an array.
    pub fn is_gate_due(&self) -> bool {
        match &self.elements {
            _ if self.is_finished() => false,
            _ if self.gate.unmet.is_some() || self.gate.doubt.is_some() => true,
            _ if self.gate.needs_singleton_check() && matches!(self.phase, Phase::Gated | Phase::Array) => true,
            Some(elements) => elements.live.all().next().is_none() || self.admissible().next().is_some(),
            None => self.phase == Phase::Gated && self.spec.element.is_none() && self.gate.is_clear(),
        }
    }
}

impl State {
    /// An array's unfinished elements that pass the test. Empty for any other job.
    pub(crate) fn live_elements(&self, array: JobId, is_wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        let elements = self.jobs()[&array].elements.iter().flat_map(|elements| elements.live.all());
        elements.filter(|element| is_wanted(&self.jobs()[element])).collect()
    }
}
