//! What a job has used of what it held, and whether its GPUs are idle. The journal and snapshots store these types.

use std::time::Duration;

use neap_spec::ids::TaskId;
use neap_spec::is_default;
use neap_spec::states::{IdleStage, Tier};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Job, Moment, Task};

const MAX_PERIODS: u64 = 48;
const FIRST_PERIOD: Duration = Duration::from_secs(10);

/// Sums and peaks over some time. GPU time counts a fraction of a GPU as that fraction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Consumption {
    /// The GPU time in which the utilisation was above zero, and at zero.
    #[serde(skip_serializing_if = "is_default")]
    pub busy_ms: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub idle_ms: u64,
    /// The busy time, weighted by the utilisation in per cent.
    #[serde(skip_serializing_if = "is_default")]
    pub load: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub core_ms: u64,
    /// The time of the cores that were held while `core_ms` was measured.
    #[serde(skip_serializing_if = "is_default")]
    pub held_ms: u64,
    /// The peak on one GPU, and that of one task on its host. Zero is unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_memory: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub memory: u64,
    /// The most GPUs that one task has given work to.
    #[serde(skip_serializing_if = "is_default")]
    pub busy_gpus: u32,
}

impl Consumption {
    pub fn add(&mut self, other: &Self) {
        self.busy_ms = self.busy_ms.saturating_add(other.busy_ms);
        self.idle_ms = self.idle_ms.saturating_add(other.idle_ms);
        self.load = self.load.saturating_add(other.load);
        self.core_ms = self.core_ms.saturating_add(other.core_ms);
        self.held_ms = self.held_ms.saturating_add(other.held_ms);
        self.gpu_memory = self.gpu_memory.max(other.gpu_memory);
        self.memory = self.memory.max(other.memory);
        self.busy_gpus = self.busy_gpus.max(other.busy_gpus);
    }

    /// The mean, in per cent.
    pub fn gpu_utilisation(&self) -> Option<f64> {
        let measured = self.busy_ms.saturating_add(self.idle_ms);
        (measured > 0).then(|| self.load as f64 / measured as f64)
    }

    /// The processor time, in per cent of the cores that were held.
    pub fn core_utilisation(&self) -> Option<f64> {
        (self.held_ms > 0).then(|| 100.0 * self.core_ms as f64 / self.held_ms as f64)
    }
}

/// What one task has used since its last measurement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub task: TaskId,
    pub length_ms: u64,
    /// It has no core time, which follows from `core_ms`.
    pub used: Consumption,
    /// The task's processor time since its start.
    pub core_ms: Option<u64>,
}

/// A job's consumption, in all and over time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub total: Consumption,
    /// When the first period began, by the wall clock.
    pub start: Time,
    /// How often the periods have doubled in length, so that their number stays bounded.
    #[serde(skip_serializing_if = "is_default")]
    doublings: u32,
    /// Each period in which anything was measured, with its number.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<(u64, Consumption)>,
}

neap_spec::shared_default!(Profile);

impl Profile {
    pub fn period(&self) -> Duration {
        FIRST_PERIOD.saturating_mul(2u32.saturating_pow(self.doublings))
    }

    pub(super) fn add_to_curve(&mut self, from: Time, to: Time, used: &Consumption) {
        if self.curve.is_empty() {
            self.start = from;
        }
        let middle = (from + to.since(from) / 2).since(self.start);
        let number = |period: Duration| middle.as_secs() / period.as_secs();
        while number(self.period()) >= MAX_PERIODS && self.doublings < u32::BITS {
            self.doublings += 1;
            std::mem::take(&mut self.curve).iter().for_each(|(number, used)| self.add_to_period(number / 2, used));
        }
        self.add_to_period(number(self.period()), used);
    }

    fn add_to_period(&mut self, number: u64, used: &Consumption) {
        match self.curve.binary_search_by_key(&number, |&(number, _)| number) {
            Ok(at) => self.curve[at].1.add(used),
            Err(at) => self.curve.insert(at, (number, *used)),
        }
    }
}

/// A time in which all of a job's GPUs have been seen to do nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Idleness {
    pub since: Moment,
    pub stage: IdleStage,
    /// When the job reached that stage.
    pub reached_at: Time,
}

impl Job {
    pub fn is_demoted(&self) -> bool {
        self.idle.as_ref().is_some_and(|idle| idle.stage == IdleStage::Demoted)
    }

    /// Whether the job is training that can be a victim.
    pub fn is_preemptible(&self) -> bool {
        self.tier() == Tier::Preemptible || self.is_demoted()
    }

    /// When the job is to be demoted if it stays idle. A warning always comes half of `after` ahead.
    pub fn demotion_at(&self, after: Duration) -> Option<Time> {
        let idle = self.idle.as_ref().filter(|_| self.tier() == Tier::Guaranteed && !after.is_zero())?;
        match idle.stage {
            IdleStage::Idle => Some(idle.since.steady + after),
            IdleStage::Warned => Some((idle.since.steady + after).max(idle.reached_at + after / 2)),
            IdleStage::Demoted => None,
        }
    }
}

impl Task {
    /// The tier that decides what may take the task's room. A demoted task still counts as guaranteed in limits, quotas
    /// and budgets, so that it can always be promoted again.
    pub fn effective_tier(&self) -> Tier {
        if self.is_demoted { Tier::Preemptible } else { self.tier }
    }
}
