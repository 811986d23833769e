//! Which limits and quotas a demand would exceed. Refusing, holding and `why` all ask here.

use neap_common::api::{Excess, Hold, Tier};
use neap_common::job::Association;
use neap_common::policy::{Limit, Release};

use crate::state::{Demand, Place, State, Total};

impl State {
    /// What placing a job with this demand would add towards a limit.
    pub(crate) fn needed(&self, demand: &Demand, limit: Limit) -> u64 {
        match limit {
            Limit::ActiveJobs | Limit::RunningJobs => 1,
            Limit::Nodes if demand.is_training() => demand.count.into(),
            Limit::Nodes => self.nodes.fewest_hosts(&demand.shape, demand.count.into()).unwrap_or(1),
            Limit::Cores => demand.cores(),
            Limit::Gpus => demand.gpus(),
        }
    }

    /// The job's own reasons to be held. Work that would give way to it is not counted.
    pub(crate) fn excesses(&self, association: &Association, demand: &Demand) -> Vec<Excess> {
        let total = if demand.tier == Tier::Preemptible { Total::HoldingPreemptible } else { Total::HoldingGuaranteed };
        let limits = Limit::HOLDING.into_iter().filter_map(|limit| {
            let allowed = self.policy.limit(association, limit)?;
            let in_use = self.accounts.get(association).map_or(0, |account| account[total].used(limit));
            excess(limit.key(), None, allowed, in_use, self.needed(demand, limit))
        });
        limits.chain(self.quota_excesses(association, demand)).collect()
    }

    fn quota_excesses(&self, association: &Association, demand: &Demand) -> Vec<Excess> {
        if !matches!(demand.tier, Tier::Guaranteed | Tier::Minimum) {
            return Vec::new();
        }
        let over = |(bank, quota)| excess("gpu_quota", Some(bank), quota, self.quota_used(bank), demand.gpus());
        self.policy.quotas(&association.bank).filter_map(over).collect()
    }

    pub(crate) fn quota_used(&self, bank: &str) -> u64 {
        self.quota_used.get(bank).copied().unwrap_or(0)
    }

    /// The first job that keeps the association's later held jobs from being released.
    pub(crate) fn blocker(&self, association: &Association) -> Option<Place> {
        if self.policy.scheduling.release == Release::Any {
            return None;
        }
        let blocking = self.accounts[association].lines.iter().filter_map(|(demand, line)| {
            let first = line.held.first()?;
            let excesses = self.excesses(association, demand);
            (!excesses.is_empty() && !excesses.iter().any(is_too_big_alone)).then_some(*first)
        });
        blocking.min()
    }
}

/// A demand that adds nothing exceeds nothing, even where a lowered limit is exceeded already.
pub fn excess(limit: &str, bank: Option<&str>, allowed: u64, in_use: u64, needed: u64) -> Option<Excess> {
    let exceeds = needed > 0 && in_use.saturating_add(needed) > allowed;
    exceeds.then(|| Excess { limit: limit.to_owned(), bank: bank.map(str::to_owned), allowed, in_use, needed })
}

pub fn is_too_big_alone(excess: &Excess) -> bool {
    excess.needed > excess.allowed
}

pub fn hold_for(excess: &Excess) -> Hold {
    match &excess.bank {
        Some(_) => Hold::BankQuota,
        None if excess.limit == Limit::RunningJobs.key() => Hold::MaxRunningJobs,
        None => Hold::MaxResources,
    }
}

/// `max_cores is 8`.
pub fn describe_limit(excess: &Excess) -> String {
    let owner = excess.bank.as_ref().map(|bank| format!(" of the bank {bank}")).unwrap_or_default();
    format!("{}{owner} is {}", excess.limit, excess.allowed)
}
