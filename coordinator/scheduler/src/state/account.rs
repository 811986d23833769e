//! What one association uses, and what it has waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use neap_policy::Limit;
use neap_spec::ids::JobId;
use neap_spec::states::Tier;

use super::{Deferred, Demand, Family, JobClass, NodeId, RecentPrograms, Sign, State, Task, Usage};

/// How far a placed job or task has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Planned,
    Started,
    Stopping,
}

/// The ways of adding up an association's work for comparison with its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageBasis {
    /// Work that cannot be preempted, until it is gone. Guaranteed training and minimums are held against this total.
    HoldingGuaranteed,
    /// All work but surplus replicas, until it is gone. Preemptible training is held against this total.
    HoldingPreemptible,
    /// Placed work, less what is stopping. A job is placed only if this total has room for it.
    Promised,
    PromisedWithoutSurplus,
    /// Work that has been told to start, and is not known to be gone. A job starts only if this total has room for it.
    Occupied,
}

impl UsageBasis {
    pub const ALL: [Self; 5] = [
        Self::HoldingGuaranteed,
        Self::HoldingPreemptible,
        Self::Promised,
        Self::PromisedWithoutSurplus,
        Self::Occupied,
    ];

    /// The total that decides whether a job of this tier is held.
    pub fn holding(tier: Tier) -> Self {
        match tier {
            Tier::Guaranteed | Tier::Minimum => Self::HoldingGuaranteed,
            Tier::Preemptible => Self::HoldingPreemptible,
            Tier::Surplus => Self::Promised,
        }
    }

    pub fn counts(self, tier: Tier, stage: Stage) -> bool {
        match self {
            Self::HoldingGuaranteed => tier.is_guaranteed(),
            Self::HoldingPreemptible => tier != Tier::Surplus,
            Self::Promised => stage != Stage::Stopping,
            Self::PromisedWithoutSurplus => stage != Stage::Stopping && tier != Tier::Surplus,
            Self::Occupied => stage != Stage::Planned,
        }
    }
}

/// How much of each limited resource some work uses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LimitUsage {
    pub jobs: u64,
    /// The number of tasks that each job has on each node. Every entry counts as one node towards `max_nodes`.
    pub tasks_by_job_and_node: BTreeMap<(JobId, NodeId), u64>,
    /// For each limit, the sum of [`Limit::per_task`].
    pub sums: [u64; Limit::ALL.len()],
}

impl LimitUsage {
    pub fn used(&self, limit: Limit) -> u64 {
        match limit {
            Limit::ActiveJobs | Limit::RunningJobs => self.jobs,
            Limit::Nodes => self.tasks_by_job_and_node.len() as u64,
            _ => self.sums[limit as usize],
        }
    }

    pub fn count_task(&mut self, task: &Task, sign: Sign) {
        sign.apply_at(&mut self.tasks_by_job_and_node, &(task.job, task.node), 1);
        for (sum, limit) in self.sums.iter_mut().zip(Limit::ALL) {
            sign.apply(sum, limit.per_task(task.size()));
        }
    }
}

/// The usage and the waiting jobs of one association. Only `usage` is stored; the rest is derived.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    /// The number of unfinished jobs. An array counts as its elements.
    pub active_jobs: u64,
    /// The usage under each [`UsageBasis`].
    pub totals: [LimitUsage; 5],
    pub stopping_tasks: u64,
    /// The GPUs of [`UsageBasis::Occupied`], by tier. Like all sums of GPUs, they are in the units of `Amount`.
    pub gpus_by_tier: [u64; 4],
    /// The GPUs that are promised to preemptible training.
    pub borrowed_gpus: u64,
    pub usage: Arc<Usage>,
    /// The jobs that have a [`Stage`].
    pub placed: BTreeSet<JobId>,
    /// The inference jobs that have surplus replicas.
    pub with_surplus: BTreeSet<JobId>,
    pub classes: BTreeMap<Demand, JobClass>,
    pub deferred: BTreeMap<Family, Deferred>,
    pub programs: RecentPrograms,
}

impl Index<UsageBasis> for Account {
    type Output = LimitUsage;

    fn index(&self, total: UsageBasis) -> &LimitUsage {
        &self.totals[total as usize]
    }
}

impl Account {
    pub(super) fn totals_counting(&mut self, tier: Tier, stage: Stage) -> impl Iterator<Item = &mut LimitUsage> {
        let pairs = UsageBasis::ALL.into_iter().zip(&mut self.totals);
        pairs.filter(move |(total, _)| total.counts(tier, stage)).map(|(_, usage)| usage)
    }
}

impl State {
    pub(crate) fn quota_used(&self, bank: &str) -> u64 {
        self.quota_usage().get(bank).copied().unwrap_or(0)
    }
}
