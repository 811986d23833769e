//! The names of inference jobs that have ended, which stay reserved for their owners for a while.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::units::Time;

use super::State;

const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);

/// Each name's owner, and when the reservation ends.
pub type Names = BTreeMap<String, (Arc<str>, Time)>;

impl State {
    /// Reserves the job's name, if it is an inference job that has ended.
    pub(super) fn keep_name(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let Some(end) = job.finished_at.filter(|_| job.is_inference()) else { return };
        self.names.insert(job.spec.name.clone(), (job.association().user.clone(), end.steady + KEPT_FOR));
        // Sweeping only at each doubling keeps the cost for each name constant.
        if self.names.len().is_power_of_two() {
            self.names.retain(|_, (_, until)| self.now < *until);
        }
    }
}
