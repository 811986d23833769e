//! Takes notifications out of the outbox.

use crate::decider::Decider;
use crate::state::Event;

/// Drops notices that have been delivered, or with a `failure`, that never will be.
pub fn settle_notices(decider: &mut Decider, mut numbers: Vec<u64>, failure: Option<&str>) {
    numbers.retain(|number| decider.state().outbox().notices.contains_key(number));
    for (number, failure) in numbers.iter().filter_map(|number| Some((number, failure?))) {
        let message = decider.state().outbox().notices[number].message.clone();
        decider.record_automatic("undelivered", format!("{}: {failure}", message.summary), message.job);
    }
    if !numbers.is_empty() {
        decider.emit(Event::NoticesSettled { numbers });
    }
}
