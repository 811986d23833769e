//! Changes the policy.

use neap_policy::Policy;

use crate::decider::Decider;
use crate::priority::FairShares;
use crate::state::Event;

/// Like [`set_policy`], but keeps the old policy so that a mistake can be undone.
pub fn replace_policy(decider: &mut Decider, fair_shares: &mut FairShares, policy: Policy) {
    if policy != *decider.state().policy() {
        decider.emit(Event::PolicyKept);
        set_policy(decider, fair_shares, policy);
    }
}

pub fn set_policy(decider: &mut Decider, fair_shares: &mut FairShares, policy: Policy) {
    if policy != *decider.state().policy() {
        decider.emit(Event::PolicySet { policy });
        *fair_shares = FairShares::default();
    }
}
