//! Finds a replica for a request, waiting up to `--max-wait` for one that can be reached.

use std::io;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::refusal::Refusal;
use crate::table::{Connection, InFlight, Needs};
use crate::usage::Call;

/// A request is retried on another replica at once this many times. After that it queues, with pauses.
const MAX_IMMEDIATE_RETRIES: u32 = 8;
/// Other ready replicas are still tried for this long after `max_wait` has passed.
const RETRY_GRACE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Search {
    tries: u32,
    deadline: Option<Instant>,
}

impl Search {
    /// Call this again if the replica did not begin to receive the request.
    pub async fn next(&mut self, call: &Call, needs: Needs<'_>) -> Result<InFlight, Refusal> {
        let (model, is_retry) = (&call.model, self.tries > 0);
        self.tries += 1;
        let is_in_time = self.deadline.is_none_or(|deadline| Instant::now() < deadline + RETRY_GRACE);
        let found = (self.tries <= MAX_IMMEDIATE_RETRIES && is_in_time).then(|| model.choose(&needs)).flatten();
        let mut deadline =
            || *self.deadline.get_or_insert_with(|| Instant::now() + model.route(|route| route.max_wait));
        match found {
            Some(in_flight) => {
                // Retries use up `max_wait` too, so the first one sets the deadline.
                if is_retry {
                    deadline();
                }
                Ok(in_flight)
            }
            None => Box::pin(wait(call, needs, deadline(), is_retry)).await,
        }
    }
}

async fn wait(call: &Call, needs: Needs<'_>, deadline: Instant, is_retry: bool) -> Result<InFlight, Refusal> {
    let (model, name) = (&call.model, || call.model.name.clone());
    // A request that is being handed over was admitted long ago.
    let max_length = if needs.is_urgent { u32::MAX } else { call.client.gateway.config.queue_length };
    let _queued = model.queue(max_length).ok_or_else(|| Refusal::QueueFull(name(), max_length))?;
    let until_replica = async {
        if is_retry {
            sleep(RETRY_PAUSE).await;
        }
        loop {
            let mut changed = pin!(model.changed.notified());
            changed.as_mut().enable();
            match model.choose(&needs) {
                Some(in_flight) => return Ok(in_flight),
                None if model.is_closed() => return Err(Refusal::unknown_model(&model.name)),
                None if needs.version.is_some_and(|version| model.has_retired(version)) => {
                    return Err(Refusal::VersionGone(name()));
                }
                // Nothing announces that a replica has room again, or that the time for sharing out is over.
                None if model.is_sharing_out() => _ = timeout_at(Instant::now() + RETRY_PAUSE, changed).await,
                None => changed.await,
            }
        }
    };
    timeout_at(deadline, until_replica).await.unwrap_or_else(|_| {
        let held_back = (!is_retry).then(|| model.choose(&Needs { is_urgent: true, ..needs })).flatten();
        held_back.ok_or_else(|| match model.route(|route| (route.is_paused, route.max_wait)) {
            (true, _) => Refusal::Paused(name()),
            (false, max_wait) => Refusal::NoReplica(name(), max_wait),
        })
    })
}

pub async fn connect(call: &Call, in_flight: &InFlight) -> Option<Connection> {
    if let Some(idle) = in_flight.idle_connection(call.client.thread) {
        return Some(idle);
    }
    let connecting = Box::pin(in_flight.connect(&call.client.gateway.dialer));
    connecting.await.inspect_err(|error| note_unreachable(call, in_flight, error)).ok()
}

pub fn note_unreachable(call: &Call, in_flight: &InFlight, error: &io::Error) {
    if call.model.note_unreachable(in_flight.task(), error) {
        tracing::warn!("cannot reach the replica of {} at {}: {error}", call.model.name, in_flight.address());
    }
}
