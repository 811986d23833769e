//! Updates usage, run times and the age of backlogs as events are applied.

use std::sync::Arc;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::job::Association;

use super::State;
use crate::state::{DAY_MS, DailyUsage};

/// A longer jump of the wall clock is taken for a wrong clock and not for an outage, so it is not charged.
const MAX_JUMP: Duration = Duration::from_secs(30 * 86_400);

impl State {
    /// Takes age from the backlogs of a job whose run has just ended.
    pub(super) fn spend_age(&mut self, id: JobId) {
        let job = &*self.jobs[&id];
        if self.accounts[job.association()].classes.is_empty() {
            self.backlogs.remove(job.association());
            return;
        }
        for new in self.backlogs_after(job) {
            let backlogs = self.backlogs.entry(self.jobs[&id].association().clone()).or_default();
            backlogs.retain(|old| !new.replaces(old));
            backlogs.push(new);
        }
    }

    pub(super) fn note_run(&mut self, Association { user, .. }: &Association, gpus: u64, run: Duration) {
        self.run_times.entry(user.clone()).or_default().add(gpus, run);
        self.touch_accounts_of(user);
    }

    pub(super) fn charge_everyone(&mut self) {
        let (now, half_life) = (self.wall_time(), self.policy.priority.half_life);
        self.accounts.values_mut().for_each(|account| account.charge(now, half_life));
    }

    pub(super) fn set_clock(&mut self, offset: i64) {
        self.charge_everyone();
        let before = self.wall_time();
        (self.clock_offset, self.touched.budgets) = (offset, true);
        let after = self.wall_time();
        if after < before || after.since(before) > MAX_JUMP {
            self.accounts.values_mut().for_each(|account| Arc::make_mut(&mut account.usage).at = after);
        }
    }

    pub(super) fn note_today(&mut self, association: &Association, figures: &DailyUsage) {
        let today = self.wall_time().0 / DAY_MS;
        let account = self.accounts.get_mut(association).expect("every job has an account");
        Arc::make_mut(&mut account.usage).add(today, figures);
    }
}
