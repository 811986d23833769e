//! How much of each budget has been used. It follows from the usage by day, so only whether it is spent is stored.

use std::collections::BTreeMap;

use neap_policy::BudgetId;
use neap_spec::amount::Amount;
use neap_spec::job::Association;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::{DAY_MS, DailyUsage, Demand, State, first_of_month};

pub const HOUR_MS: f64 = 3_600_000.0;

/// Both amounts are GPU time.
#[derive(Clone, Copy, Default)]
pub struct BudgetUse {
    pub allowed_ms: u64,
    pub used_ms: u64,
    /// The GPUs that are being charged to it now.
    pub rate: Amount,
}

fn guaranteed(by_tier: [u64; 4]) -> u64 {
    by_tier[Tier::Guaranteed as usize].saturating_add(by_tier[Tier::Minimum as usize])
}

impl State {
    /// This visits the usage of every association that has a budget.
    pub(crate) fn budget_use(&self) -> BTreeMap<BudgetId, BudgetUse> {
        let unused = |hours: f64| BudgetUse { allowed_ms: (hours * HOUR_MS).round() as u64, ..BudgetUse::default() };
        let mut budgets: BTreeMap<_, _> = self.policy().budgets().map(|(id, hours)| (id, unused(hours))).collect();
        let (now, has_budgets) = (self.wall_time(), !budgets.is_empty());
        for (association, account) in self.accounts().iter().take_while(|_| has_budgets) {
            for (id, _) in self.policy().budgets_of(association) {
                let days = if id.is_monthly {
                    first_of_month(now.0 / DAY_MS)..self.next_month().0 / DAY_MS
                } else {
                    0..u64::MAX
                };
                let charged = account.usage.days.range(days.clone()).map(|(_, &figures)| figures);
                let running = account.uncharged_days(now).filter(|(day, _)| days.contains(day)).map(|(_, used)| used);
                let used: u64 = charged.chain(running).map(|day: DailyUsage| guaranteed(day.gpu_ms)).sum();
                let budget = budgets.entry(id).or_default();
                budget.used_ms = budget.used_ms.saturating_add(used);
                budget.rate.0 += guaranteed(account.gpus_by_tier);
            }
        }
        budgets
    }

    /// When monthly budgets next start afresh, by the wall clock.
    pub(crate) fn next_month(&self) -> Time {
        Time(first_of_month(first_of_month(self.wall_time().0 / DAY_MS) + 31) * DAY_MS)
    }

    /// The same on the steady clock, if a monthly budget is spent.
    pub fn next_renewal(&self) -> Option<Time> {
        let is_awaited = self.spent_budgets().iter().any(|budget| budget.is_monthly);
        is_awaited.then(|| self.now() + self.next_month().since(self.wall_time()))
    }

    /// The spent budgets that hold a job with this demand.
    pub(crate) fn budgets_holding(&self, association: &Association, demand: &Demand) -> Vec<BudgetId> {
        let is_charged = demand.is_non_preemptible() && (demand.gpus() > 0 || demand.shape.exclusive);
        if !is_charged || self.spent_budgets().is_empty() {
            return Vec::new();
        }
        self.policy().budgets_of(association).map(|(id, _)| id).filter(|id| self.spent_budgets().contains(id)).collect()
    }
}
