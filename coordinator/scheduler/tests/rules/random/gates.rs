//! What must be true of dependencies and arrays after every step.

use std::collections::BTreeSet;

use neap_protocol::api::Hold;
use neap_scheduler::{State, view};
use neap_spec::ids::JobId;
use neap_spec::job::{Dependency, DependencyKind};
use neap_spec::states::JobState;

use super::cluster_view::is_gated;
use super::{Seen, count};

/// `doubted` has the jobs that were paused for a dependency of unknown outcome, which resuming them overrides.
pub fn check(state: &State, doubted: &BTreeSet<JobId>, seen: &mut Seen) {
    let jobs = view::job_views(state, false);
    let is_met = |dependency: &Dependency| {
        // A job that has left memory was checked while it was there.
        let ended = state.has_job(dependency.job).then(|| view::job_view(state, dependency.job).state);
        ended.map_or(Some(true), |ended| {
            let has_succeeded = ended == JobState::Succeeded;
            ended.is_finished().then_some(
                dependency.on == DependencyKind::Any || (dependency.on == DependencyKind::Success) == has_succeeded,
            )
        })
    };
    for job in jobs.iter().filter(|job| job.state != JobState::Paused) {
        let whole = job.element.map_or(job.id, |element| element.array);
        // The scripts have the exact rules for these two kinds.
        let (unchecked, checked): (Vec<&Dependency>, Vec<_>) = state
            .spec(whole)
            .after
            .iter()
            .partition(|each| matches!(each.on, DependencyKind::Start | DependencyKind::Each));
        let verdicts: Vec<Option<bool>> = checked.into_iter().map(is_met).collect();
        let is_hopeless = verdicts.contains(&Some(false)) && !doubted.contains(&whole);
        assert!(!is_hopeless, "job {} waits for what can no longer happen", job.id);
        let (waits, must_wait) = (job.holds.contains(&Hold::Dependency), verdicts.contains(&None));
        assert!(waits == must_wait || waits && !unchecked.is_empty(), "job {}'s dependencies", job.id);
        let is_early = state.spec(whole).timing.begin.is_some_and(|begin| begin > state.wall_time());
        assert_eq!(job.holds.contains(&Hold::BeginTime), is_early, "job {}'s time to begin", job.id);
        count(seen, "singletons waiting", job.holds == [Hold::Singleton]);
        count(seen, "jobs waiting for others", verdicts.contains(&None));
        if let Some(most) = state.spec(whole).array.as_ref().and_then(|array| array.at_once) {
            let siblings = jobs.iter().filter(|each| each.element.is_some_and(|element| element.array == whole));
            let admitted = siblings.filter(|each| each.state != JobState::Paused && !is_gated(each)).count() as u32;
            assert!(admitted <= most, "the array {whole} has {admitted} elements at once");
            assert!(job.holds != [Hold::ArrayLimit] || admitted == most, "job {} is held needlessly", job.id);
            count(seen, "elements waiting their turn", job.holds == [Hold::ArrayLimit]);
        }
    }
}
