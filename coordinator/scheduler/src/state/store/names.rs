//! The names of models that have ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::units::Time;

use super::State;

const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);

/// Each one's owner, and until when it is theirs.
pub type Names = BTreeMap<String, (Arc<str>, Time)>;

impl State {
    /// Does nothing unless the job is a model that has ended.
    pub(super) fn keep_name(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let Some(end) = job.finished_at.filter(|_| job.range().is_some()) else { return };
        self.names.insert(job.spec.name.clone(), (job.association().user.clone(), end.steady + KEPT_FOR));
        // Seldom enough that many names cost no more each than few.
        if self.names.len().is_power_of_two() {
            self.names.retain(|_, (_, until)| self.now < *until);
        }
    }
}
