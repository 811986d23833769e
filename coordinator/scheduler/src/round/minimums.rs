//! Gives a running inference job back the minimum replicas that it has lost. Their quota was never released.

use neap_common::api::Tier;
use neap_common::ids::JobId;

use crate::Scheduler;
use crate::event::Event;
use crate::plan::{self, Request};

impl Scheduler {
    pub(super) fn restore_lost_minimums(&mut self) {
        for job in self.state.index.below_minimum.clone() {
            while self.state.jobs[&job].is_below_minimum() && self.restore_one(job) {}
        }
    }

    fn restore_one(&mut self, id: JobId) -> bool {
        let (state, job) = (&self.state, &self.state.jobs[&id]);
        if let Some(&task) = job.surplus.first() {
            self.emit(Event::Promoted { task });
        } else if let Some(plan) = plan::find(state, &Request::replica(job, Tier::Minimum)) {
            self.place(id, Tier::Minimum, plan);
        } else {
            return false;
        }
        true
    }
}
