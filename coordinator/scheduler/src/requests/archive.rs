//! Drops finished jobs from memory.

use neap_spec::ids::JobId;

use crate::decider::Decider;
use crate::state::Event;

/// Drops these jobs if they have finished. Call it once the archive holds them.
pub fn retire(decider: &mut Decider, mut jobs: Vec<JobId>) {
    jobs.retain(|job| decider.state().jobs().get(job).is_some_and(|job| job.is_finished()));
    if !jobs.is_empty() {
        decider.emit(Event::Retired { jobs });
    }
}
