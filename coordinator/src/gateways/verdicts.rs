//! Combines what the gateways say of replicas and versions.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_protocol::routes::Load;
use neap_scheduler::Scheduler;
use neap_spec::ids::TaskId;
use tokio::time::Instant;

use super::Gateways;

/// A new version that has not failed in this time is adopted, even if too few requests have come to pass it.
const MAX_TRIAL: Duration = Duration::from_secs(60);

impl Gateways {
    pub(super) fn judge(&mut self, scheduler: &mut Scheduler, have_all_reported: bool) {
        let runs = || self.instances.values().flat_map(BTreeMap::values).map(|run| &run.report);
        let loads = || runs().flat_map(|report| &report.loads);
        for (task, problem) in loads().flat_map(|load| &load.failing) {
            scheduler.replica_failing(*task, problem);
        }
        for &task in loads().flat_map(|load| &load.stalled).filter(|_| have_all_reported) {
            let sees_progress =
                |load: &Load| load.busy.iter().any(|&(each, _)| each == task) && !load.stalled.contains(&task);
            if !loads().any(sees_progress) {
                scheduler.replica_failing(task, "it made no progress on its requests (--unready-limit)");
            }
        }
        // One gateway's answer outweighs another's deaths.
        for works in [true, false] {
            for load in loads() {
                if let Some((version, _)) = load.probation.filter(|&(_, verdict)| verdict == works) {
                    scheduler.end_probation(load.job, version, works);
                }
            }
        }
        let trials = self.routes.values().filter_map(|route| route.trial);
        self.trials = trials.map(|task| (task, self.trials.get(&task).copied().unwrap_or_else(Instant::now))).collect();
        let all_pass = |task: TaskId| runs().all(|report| report.loads.iter().any(|load| load.passed == Some(task)));
        scheduler.pass_trials(|task| {
            self.trials
                .get(&task)
                .is_some_and(|began| have_all_reported && all_pass(task) || began.elapsed() >= MAX_TRIAL)
        });
    }
}
