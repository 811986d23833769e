//! What one association uses, and what it has waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use neap_policy::Limit;
use neap_spec::ids::JobId;
use neap_spec::states::Tier;

use super::{Demand, Line, NodeId, RecentPrograms, Sign, State, Task, Usage};

/// How far along placed work is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Planned,
    Started,
    Stopping,
}

/// The ways of adding up an association's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Total {
    /// Work that never gives way, until it is gone. Only this holds guaranteed training and minimums.
    HoldingGuaranteed,
    /// All but surplus, until it is gone. This holds preemptible training.
    HoldingPreemptible,
    /// Placed, less what is stopping. Placing needs room here.
    Promised,
    PromisedWithoutSurplus,
    /// Told to start, and not yet known to be gone. Starting needs room here.
    Occupied,
}

impl Total {
    pub const ALL: [Self; 5] = [
        Self::HoldingGuaranteed,
        Self::HoldingPreemptible,
        Self::Promised,
        Self::PromisedWithoutSurplus,
        Self::Occupied,
    ];

    /// What can hold a job of this tier.
    pub fn holding(tier: Tier) -> Self {
        match tier {
            Tier::Guaranteed | Tier::Minimum => Self::HoldingGuaranteed,
            Tier::Preemptible => Self::HoldingPreemptible,
            Tier::Surplus => Self::Promised,
        }
    }

    pub fn counts(self, tier: Tier, stage: Stage) -> bool {
        match self {
            Self::HoldingGuaranteed => matches!(tier, Tier::Guaranteed | Tier::Minimum),
            Self::HoldingPreemptible => tier != Tier::Surplus,
            Self::Promised => stage != Stage::Stopping,
            Self::PromisedWithoutSurplus => stage != Stage::Stopping && tier != Tier::Surplus,
            Self::Occupied => stage != Stage::Planned,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub jobs: u64,
    /// Tasks of each job on each node. Every entry is one node towards `max_nodes`.
    pub hosts: BTreeMap<(JobId, NodeId), u64>,
    pub cores: u64,
    pub gpus: u64,
}

impl Tally {
    pub fn used(&self, limit: Limit) -> u64 {
        match limit {
            Limit::ActiveJobs | Limit::RunningJobs => self.jobs,
            Limit::Nodes => self.hosts.len() as u64,
            Limit::Cores => self.cores,
            Limit::Gpus => self.gpus,
        }
    }

    pub fn count_task(&mut self, task: &Task, sign: Sign) {
        sign.apply_at(&mut self.hosts, &(task.job, task.node), 1);
        sign.apply(&mut self.cores, task.resources.cores);
        sign.apply(&mut self.gpus, task.resources.gpus.count().into());
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    pub active_jobs: u64,
    pub tallies: [Tally; 5],
    pub stopping_tasks: u64,
    /// Of [`Total::Occupied`].
    pub gpus_by_tier: [u64; 4],
    pub usage: Usage,
    /// The jobs that have a [`Stage`].
    pub placed: BTreeSet<JobId>,
    pub with_surplus: BTreeSet<JobId>,
    pub lines: BTreeMap<Demand, Line>,
    pub programs: RecentPrograms,
}

impl Index<Total> for Account {
    type Output = Tally;

    fn index(&self, total: Total) -> &Tally {
        &self.tallies[total as usize]
    }
}

impl Account {
    pub(super) fn tallies_counting(&mut self, tier: Tier, stage: Stage) -> impl Iterator<Item = &mut Tally> {
        let pairs = Total::ALL.into_iter().zip(&mut self.tallies);
        pairs.filter(move |(total, _)| total.counts(tier, stage)).map(|(_, tally)| tally)
    }
}

impl State {
    pub(crate) fn quota_used(&self, bank: &str) -> u64 {
        self.quota_usage().get(bank).copied().unwrap_or(0)
    }
}
