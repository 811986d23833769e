//! Replacing the whole policy, in a way that a slip can be undone.

use neap_policy::Policy;
use neap_spec::text::counted;

use crate::event::Event;
use crate::{Refusal, Scheduler, State};

impl State {
    /// The policy that the latest apply replaced is 1 `back`.
    pub fn replaced_policy(&self, back: usize) -> Result<&Policy, Refusal> {
        let kept = &self.replaced_policies;
        kept.iter().rev().nth(back.wrapping_sub(1)).ok_or_else(|| {
            Refusal::Unknown(match kept.len() as u64 {
                0 => "no policy has been replaced yet; leave out --previous for the one in force".to_owned(),
                count => format!(
                    "neap has {}; give --previous a number from 1 to {count}",
                    counted(count, "earlier version")
                ),
            })
        })
    }
}

impl Scheduler {
    pub fn replace_policy(&mut self, policy: Policy) {
        if policy != self.state.policy {
            self.emit(Event::PolicyKept);
            self.set_policy(policy);
        }
    }
}
