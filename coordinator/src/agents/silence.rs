//! Detecting silent nodes, by this coordinator's clock alone, and telling that from a network failure.

use std::time::Duration;

use neap_protocol::wire::HEARTBEAT;
use neap_scheduler::{Presence, Scheduler, State, view};
use neap_spec::ids::NodeName;
use tokio::time::Instant;

use super::Agents;

/// How far apart nodes that were cut off together can be found silent: a heartbeat, plus the second between checks.
const DETECTION_SPREAD: Duration = HEARTBEAT.saturating_add(Duration::from_secs(1));

impl Agents {
    pub fn reset_silence(&mut self) {
        self.listening_since = Instant::now();
    }

    pub(super) fn silence(&self, node: &NodeName) -> Duration {
        self.last_reports.get(node).map_or(self.listening_since, |latest| latest.at.max(self.listening_since)).elapsed()
    }

    pub fn is_reporting(&self, node: &NodeName) -> bool {
        self.last_reports.get(node).is_some_and(|latest| !latest.is_leaving) && self.silence(node) <= self.silent_after
    }

    pub(super) fn is_mass_silence(&self) -> bool {
        self.mass_silence.is_some_and(|at| at.elapsed() < DETECTION_SPREAD)
    }

    pub fn have_all_reported(&self, state: &State) -> bool {
        view::presences(state).all(|node| !node.online || self.last_reports.contains_key(node.name))
    }

    pub fn check_silence(&mut self, scheduler: &mut Scheduler) {
        let state = scheduler.state();
        // A drained and idle node has most likely been switched off on purpose.
        let is_expected = |node: &Presence| !node.absent && !node.removed && (node.has_tasks || !node.drained);
        let silent = view::presences(state).filter(|node| self.silence(node.name) > self.silent_after);
        let silent: Vec<Presence> = silent.filter(|node| is_expected(node) || node.online || node.has_tasks).collect();
        let missed = silent.iter().filter(|node| is_expected(node)).count();
        if missed >= 2 && 4 * missed >= view::presences(state).filter(is_expected).count() {
            if !self.is_mass_silence() {
                tracing::error!("{missed} nodes are silent, which is more likely the network; nothing is given up");
            }
            self.mass_silence = Some(Instant::now());
        }
        let silent: Vec<_> = silent.iter().map(|node| (node.name.clone(), node.online, node.removed)).collect();
        for (node, was_online, is_removed) in silent {
            if was_online {
                tracing::warn!("{node} has fallen silent, and takes no new task until it reports");
                scheduler.set_silent(&node);
            }
            let trusted_for = self.mass_silence.filter(|_| !is_removed).map_or(Duration::MAX, |at| at.elapsed());
            let silence = self.silence(&node).min(trusted_for);
            if silence > self.silent_after + DETECTION_SPREAD {
                scheduler.write_off_silent(&node, silence);
            }
        }
        self.settle_restore(scheduler);
    }

    /// Ends a restore once every node is silent or has answered its commands, which shows what is left of the backup's
    /// tasks.
    fn settle_restore(&self, scheduler: &mut Scheduler) {
        let state = scheduler.state();
        let has_answered = |node: &NodeName| {
            let continues = self.last_reports.get(node).and_then(|latest| latest.continues.as_ref());
            continues.is_some_and(|reach| reach.sequence != u64::MAX) && !self.behind.contains(node)
        };
        let waited = self.listening_since.elapsed();
        let all_answered = || view::presences(state).all(|node| node.removed || has_answered(node.name));
        // Wait briefly even if all have answered, for nodes that joined after the backup.
        if state.is_restoring()
            && (waited > self.silent_after + DETECTION_SPREAD || waited > DETECTION_SPREAD && all_answered())
        {
            scheduler
                .settle_restore(self.restore_witnesses.as_ref().is_some_and(|nodes| nodes.iter().all(has_answered)));
        }
    }
}
