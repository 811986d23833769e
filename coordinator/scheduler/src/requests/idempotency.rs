//! Idempotency keys, with which a repeated request takes effect only once.

use neap_spec::ids::JobId;

use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::state::{Event, Receipt, State};

/// The job that the caller's key has already acted on. `request` is a checksum of what is asked now.
pub fn earlier_result(state: &State, caller: &str, key: &str, request: u32) -> Result<Option<JobId>, Refusal> {
    match state.receipts().find(caller, key) {
        Some((earlier, job)) if earlier != request => Err(Refusal::Conflict(format!(
            "this idempotency key was used for another request, about job {job}; make a new key for each request"
        ))),
        found => Ok(found.map(|(_, job)| job)),
    }
}

pub fn record_result(decider: &mut Decider, caller: &str, key: &str, request: u32, job: JobId) {
    let receipt = Receipt { caller: caller.to_owned(), key: key.to_owned(), request, job };
    decider.emit(Event::Receipted { receipt });
}
