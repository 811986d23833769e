//! Combines what the gateways say of replicas and versions.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_protocol::routes::Load;
use neap_scheduler::Scheduler;
use neap_spec::ids::TaskId;
use tokio::time::Instant;

use super::Gateways;

/// After this long, a trial no longer waits for a gateway that has no request on the replica, as it may be unable to
/// reach it. This is longer than the gateways' own time for a trial.
const PATIENCE: Duration = Duration::from_secs(75);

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
        // Successes go first, so a version that has answered one gateway is not reverted for another's failures.
        for works in [true, false] {
            for load in loads() {
                if let Some((version, _)) = load.probation.filter(|&(_, verdict)| verdict == works) {
                    scheduler.end_probation(load.job, version, works);
                }
            }
        }
        let mut abilities = BTreeMap::new();
        for (job, found) in loads().filter_map(|load| Some((load.job, load.can_continue?))) {
            abilities.entry(job).and_modify(|best| *best = found.max(*best)).or_insert(found);
        }
        abilities.into_iter().for_each(|(job, (version, can))| scheduler.ability_found(job, version, can));
        let trials = self.routes.values().filter_map(|route| route.trial);
        self.trials = trials.map(|task| (task, self.trials.get(&task).copied().unwrap_or_else(Instant::now))).collect();
        let all_pass = |task: TaskId| runs().all(|report| report.loads.iter().any(|load| load.passed == Some(task)));
        let some_pass = |task: TaskId| {
            let is_waiting = |load: &Load| load.passed != Some(task) && load.busy.iter().any(|&(each, _)| each == task);
            // A gateway of release 3afa9a4 has no key, and judges nothing.
            runs().all(|report| report.key.is_none())
                || loads().any(|load| load.passed == Some(task)) && !loads().any(is_waiting)
        };
        scheduler.pass_trials(|task| {
            let is_overdue = |began: &Instant| began.elapsed() >= PATIENCE && some_pass(task);
            self.trials.get(&task).is_some_and(|began| have_all_reported && all_pass(task) || is_overdue(began))
        });
    }
}
