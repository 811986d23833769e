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
        self.excesses_after(association, demand, &[])
    }

    /// As if the demands `before` had been placed first.
    fn excesses_after(&self, association: &Association, demand: &Demand, before: &[&Demand]) -> Vec<Excess> {
        let is_borrower = demand.tier == Tier::Preemptible;
        let total = if is_borrower { Total::HoldingPreemptible } else { Total::HoldingGuaranteed };
        let earlier = |limit| before.iter().map(|demand| self.needed(demand, limit)).fold(0, u64::saturating_add);
        let limits = Limit::HOLDING.into_iter().filter_map(|limit| {
            let allowed = self.policy.limit(association, limit)?;
            let in_use = self.accounts.get(association).map_or(0, |account| account[total].used(limit));
            excess(limit.key(), None, allowed, in_use + earlier(limit), self.needed(demand, limit))
        });
        let quotas = self.policy.quotas(&association.bank).filter(|_| !is_borrower).filter_map(|(bank, quota)| {
            excess("gpu_quota", Some(bank), quota, self.quota_used(bank) + earlier(Limit::Gpus), demand.gpus())
        });
        limits.chain(quotas).collect()
    }

    pub(crate) fn quota_used(&self, bank: &str) -> u64 {
        self.quota_used.get(bank).copied().unwrap_or(0)
    }

    pub(crate) fn blockers(&self, association: &Association) -> Blockers {
        let mut blockers = Blockers::default();
        if self.policy.scheduling.release == Release::Any {
            return blockers;
        }
        let lines = self.accounts[association].lines.iter().filter(|(_, line)| !line.held.is_empty());
        let could_run = |demand| {
            !self.excesses(association, demand).iter().any(is_too_big_alone) && self.never_fits(demand).is_none()
        };
        let lines: Vec<_> = lines.filter(|(demand, _)| could_run(demand)).collect();
        let minimums: Vec<_> = lines.iter().filter(|(demand, _)| demand.tier == Tier::Minimum).collect();
        for (demand, first) in lines.iter().filter_map(|(demand, line)| Some((demand, *line.held.first()?))) {
            // Guaranteed training has the earlier pass, and must not use it to overtake an older held minimum.
            let older = minimums.iter().filter(|_| demand.tier == Tier::Guaranteed);
            let before: Vec<&Demand> =
                older.flat_map(|(demand, line)| line.held.range(..first).map(|_| *demand)).collect();
            if !self.excesses_after(association, demand, &before).is_empty() {
                blockers.add(demand.tier, first);
            }
        }
        blockers
    }
}

/// The first held jobs that do not fit, and so keep the association's later ones from being released.
#[derive(Clone, Copy, Default)]
pub struct Blockers {
    of_preemptible: Option<Place>,
    /// Never preemptible training: that would give way to the very jobs that it kept back.
    of_guaranteed: Option<Place>,
}

impl Blockers {
    fn add(&mut self, tier: Tier, place: Place) {
        let earliest = |other: Option<Place>| Some(other.map_or(place, |other| other.min(place)));
        self.of_preemptible = earliest(self.of_preemptible);
        if tier != Tier::Preemptible {
            self.of_guaranteed = earliest(self.of_guaranteed);
        }
    }

    pub fn of(self, tier: Tier) -> Option<Place> {
        if tier == Tier::Preemptible { self.of_preemptible } else { self.of_guaranteed }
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
