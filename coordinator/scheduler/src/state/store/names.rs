//! The names of inference jobs, and those that their servers list. Both stay their owners' for a while after they go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::units::Time;

use super::{State, edit_shared};

const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);

/// Each name's owner, and when the reservation ends.
pub type Names = BTreeMap<String, (Arc<str>, Time)>;

impl State {
    /// Reserves the job's name, if it is an inference job that has ended.
    pub(super) fn keep_name(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let Some(end) = job.finished_at.filter(|_| job.is_inference()) else { return };
        self.names.insert(job.spec.name.to_string(), (job.association().user.clone(), end.steady + KEPT_FOR));
        // Sweeping only at each doubling keeps the cost for each name constant.
        if self.names.len().is_power_of_two() {
            self.names.retain(|_, (_, until)| self.now < *until);
        }
        self.claim_listed_names(id);
        edit_shared(&mut self.jobs, id).model.listed.clear();
    }

    pub(super) fn set_listed_names(&mut self, id: JobId, names: &BTreeSet<String>) {
        // Those that go are kept from now on.
        self.claim_listed_names(id);
        self.job_mut(id).model.listed.clone_from(names);
        self.claim_listed_names(id);
        let is_kept = |name: &str, (user, until): &(Arc<str>, Time)| self.now < *until || self.is_listed_by(user, name);
        let expired = self.listed_names.iter().filter(|(name, claim)| !is_kept(name, claim));
        for name in expired.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.listed_names.remove(&name);
        }
        self.touch_listing_models();
    }

    fn claim_listed_names(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let user = &job.association().user;
        let free = job.model.listed.iter().filter(|name| self.holder_of(name).is_none_or(|holder| holder == user));
        let claims: Vec<_> = free.map(|name| (name.clone(), (user.clone(), self.now + KEPT_FOR))).collect();
        self.listed_names.extend(claims);
    }

    pub(super) fn release_name(&mut self, name: &str) {
        let released = self.names.remove(name).filter(|(_, until)| self.now < *until);
        if released.is_none_or(|(owner, _)| self.listed_names.get(name).is_some_and(|(user, _)| *user == owner)) {
            self.listed_names.remove(name);
        }
        self.touch_listing_models();
    }

    pub(crate) fn is_listed_by(&self, user: &str, name: &str) -> bool {
        self.models()
            .map(|job| &self.jobs[&job])
            .any(|job| *job.association().user == *user && job.model.listed.contains(name))
    }

    /// The user whose clients may be calling this name.
    pub(crate) fn holder_of(&self, name: &str) -> Option<&Arc<str>> {
        let claim =
            self.listed_names.get(name).filter(|(user, until)| self.now < *until || self.is_listed_by(user, name));
        let of_job = || Some(&self.jobs[self.index.by_name.get(name)?].association().user);
        let kept = || self.names.get(name).filter(|(_, until)| self.now < *until).map(|(user, _)| user);
        claim.map(|(user, _)| user).or_else(of_job).or_else(kept)
    }

    /// Marks the models whose routes say who had a name first.
    fn touch_listing_models(&mut self) {
        self.touched.jobs.extend(self.index.by_name.values().filter(|job| !self.jobs[job].model.listed.is_empty()));
    }
}
