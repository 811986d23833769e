//! Gives a running inference job back the minimum replicas that it has lost. Their quota was never released.

use neap_common::api::Tier;

use crate::Scheduler;
use crate::event::Event;
use crate::plan::{self, Request};

impl Scheduler {
    pub(super) fn restore_lost_minimums(&mut self) {
        // For every job first, or one job's plan could take the surplus that is now another's minimum.
        for job in self.state.index.below_minimum.clone() {
            while self.state.jobs[&job].is_below_minimum()
                && let Some(&task) = self.state.jobs[&job].surplus.first()
            {
                self.emit(Event::Promoted { task });
            }
        }
        for job in self.state.index.below_minimum.clone() {
            while self.state.jobs[&job].is_below_minimum()
                && let Some(plan) = plan::find(&self.state, &Request::replica(&self.state.jobs[&job], Tier::Minimum))
            {
                self.place(job, Tier::Minimum, plan);
            }
        }
    }
}
