//! Which associations a change in the use of a bank's quota concerns. While the quota has room for an association's
//! largest job, beside what a starving job has reserved, its use decides nothing for that association.

use std::collections::{BTreeMap, BTreeSet};

use neap_policy::Limit;
use neap_spec::amount::Amount;
use neap_spec::job::Association;
use neap_spec::states::Tier;

use super::starvation::LimitReservations;
use crate::limits;
use crate::state::State;

#[derive(Clone, Default)]
pub struct QuotaWatch {
    /// The associations that wait under each quota, by the GPUs of their largest job. One that had no room for it at its
    /// last review is listed with `u64::MAX`, since any change concerns it.
    by_bank: BTreeMap<String, BTreeSet<(u64, Association)>>,
    by_association: BTreeMap<Association, Vec<(String, u64)>>,
}

/// The GPUs that any job may take under a bank's quotas. Quotas on GPU models are not followed, and so leave none.
pub fn headroom(state: &State, reserved: &LimitReservations, bank: &str) -> u64 {
    if state.policy().model_quotas(bank).any(|(owner, ..)| owner == bank) {
        return 0;
    }
    let quota =
        state.policy().quotas(bank).find(|&(owner, _)| owner == bank).map_or(0, |(_, gpus)| Amount::whole(gpus).0);
    quota.saturating_sub(state.quota_used(bank)).saturating_sub(reserved.of_quota(bank))
}

impl QuotaWatch {
    pub fn concerned(&self, bank: &str, headroom: u64) -> impl Iterator<Item = &Association> {
        let largest_first = self.by_bank.get(bank).into_iter().flat_map(|waiting| waiting.iter().rev());
        largest_first.take_while(move |(needed, _)| *needed > headroom).map(|(_, association)| association)
    }

    /// Call this at each review of the association.
    pub fn update(&mut self, state: &State, reserved: &LimitReservations, association: &Association) {
        for (bank, needed) in self.by_association.remove(association).unwrap_or_default() {
            self.by_bank.get_mut(&bank).map(|waiting| waiting.remove(&(needed, association.clone())));
        }
        let (policy, classes) = (state.policy(), &state.accounts()[association].classes);
        let of_models = policy.model_quotas(&association.bank).map(|(bank, ..)| bank);
        for bank in policy.quotas(&association.bank).map(|(bank, _)| bank).chain(of_models) {
            let demands = classes.keys().filter(|demand| demand.is_non_preemptible());
            let Some(most) = demands.map(|demand| limits::amount_needed(state, demand, Limit::Gpus)).max() else {
                return;
            };
            // A held minimum is counted together with the training behind it.
            let has_minimum = classes.keys().any(|demand| demand.tier == Tier::Minimum);
            let needed = if has_minimum || most > headroom(state, reserved, bank) { u64::MAX } else { most };
            self.by_bank.entry(bank.to_owned()).or_default().insert((needed, association.clone()));
            self.by_association.entry(association.clone()).or_default().push((bank.to_owned(), needed));
        }
    }
}
