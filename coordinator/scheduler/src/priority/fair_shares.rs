//! A cache of each association's fair share.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::job::Association;
use neap_spec::units::Time;

use super::fair_tree::FairTree;
use crate::state::State;

/// The cache lasts this long for each association, so that a choice costs the same however many there are.
const LIFETIME_PER_ASSOCIATION: Duration = Duration::from_secs(1);
const MAX_LIFETIME: Duration = Duration::from_secs(300);

/// Fair shares, as last calculated.
///
/// They are not stored. They only order jobs that could all be placed, so new values cannot make a second round at the
/// same time decide anything.
#[derive(Clone, Default)]
pub struct FairShares {
    by_association: BTreeMap<Association, f64>,
    expires_at: Time,
    accounts: usize,
}

impl FairShares {
    pub fn of(&self, association: &Association) -> f64 {
        self.by_association.get(association).copied().unwrap_or(1.0)
    }

    /// The cached shares, or new ones if they have expired or an association has been added.
    pub fn current(&self, state: &State) -> Cow<'_, Self> {
        if state.now() < self.expires_at && state.accounts().len() == self.accounts {
            return Cow::Borrowed(self);
        }
        let usage = weighted_usage(state);
        let by_association = FairTree::new(state.policy(), usage.iter().map(|(each, &usage)| (each, usage))).ranks();
        let expires_at = state.now() + (LIFETIME_PER_ASSOCIATION * usage.len() as u32).min(MAX_LIFETIME);
        Cow::Owned(Self { by_association, expires_at, accounts: state.accounts().len() })
    }

    pub fn refresh(&mut self, state: &State) {
        if let Cow::Owned(current) = self.current(state) {
            *self = current;
        }
    }
}

/// The weighted, decayed usage of every association that the policy lists or that has had a job.
pub fn weighted_usage(state: &State) -> BTreeMap<Association, f64> {
    let (settings, now) = (&state.policy().priority, state.wall_time());
    let used = state.accounts().iter().map(|(association, account)| {
        let (gpus, cores) = account.decayed_usage(now, settings.half_life);
        (association.clone(), gpus * settings.gpu_weight + cores * settings.core_weight)
    });
    let unused = state.policy().associations().filter(|each| !state.accounts().contains_key(each));
    used.chain(unused.map(|each| (each, 0.0))).collect()
}
