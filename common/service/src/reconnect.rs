//! How long to wait before each attempt to reach NATS.
//!
//! When a server restarts, all nodes connect at once. If their handshakes take longer than the timeout, that work is
//! wasted, and retrying at once would repeat it for ever. So attempts are spread out: more in a larger cluster, and
//! more again after each timeout.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_millis(50);
const MAX_STEPS: u32 = 10;
/// A handshake costs a server about 2 ms of one core. The spread starts well below that, and ends well above.
const SPREAD_PER_NODE: Duration = Duration::from_micros(500);
const MAX_DOUBLINGS: u32 = 4;

/// Only an agent sets this, so coordinators and gateways connect first.
static NODES: AtomicU32 = AtomicU32::new(0);

/// Returns whether the size has changed.
pub fn set_cluster_size(nodes: u32) -> bool {
    NODES.swap(nodes, Ordering::Relaxed) != nodes
}

/// The attempts that have been made since a client was last connected.
#[derive(Clone, Default)]
pub(crate) struct Backoff(Arc<Mutex<Attempts>>);

#[derive(Default)]
struct Attempts {
    count: u32,
    timeouts: u32,
    latest: Option<Instant>,
}

impl Backoff {
    pub fn next_delay(&self) -> Duration {
        self.attempts().add(Instant::now(), NODES.load(Ordering::Relaxed), fastrand::f64())
    }

    pub fn reset(&self) {
        *self.attempts() = Attempts::default();
    }

    fn attempts(&self) -> MutexGuard<'_, Attempts> {
        self.0.lock().expect("a panic ends the process")
    }
}

impl Attempts {
    fn add(&mut self, now: Instant, nodes: u32, jitter: f64) -> Duration {
        self.count = MAX_STEPS.min(self.count + 1);
        if self.latest.is_some_and(|latest| now >= latest + TIMEOUT) {
            self.timeouts = MAX_DOUBLINGS.min(self.timeouts + 1);
        }
        let delay = STEP * self.count + (SPREAD_PER_NODE * nodes * (1 << self.timeouts)).mul_f64(jitter);
        self.latest = Some(now + delay);
        delay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest delays in milliseconds, where each attempt fails after this long.
    fn longest(nodes: u32, took: Duration) -> impl Iterator<Item = u128> {
        let mut attempts = Attempts::default();
        std::iter::repeat_with(move || {
            attempts.add(attempts.latest.unwrap_or_else(Instant::now) + took, nodes, 1.0).as_millis()
        })
    }

    #[test]
    fn only_timeouts_widen_the_spread() {
        assert_eq!(Vec::from_iter(longest(2000, Duration::ZERO).take(6)), [1050, 1100, 1150, 1200, 1250, 1300]);
        assert_eq!(Vec::from_iter(longest(2000, TIMEOUT).take(6)), [1050, 2100, 4150, 8200, 16_250, 16_300]);
    }

    #[test]
    fn a_small_cluster_always_tries_again_within_a_second() {
        assert_eq!(longest(50, TIMEOUT).take(100).max(), Some(900));
    }
}
