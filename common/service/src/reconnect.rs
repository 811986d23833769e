//! How long to wait before each attempt to reach NATS.
//!
//! When a server restarts, all nodes connect at once. If their handshakes take longer than the timeout, that work is
//! wasted, and retrying at once would repeat it for ever. So attempts are spread out: more in a larger cluster, and
//! more again after each timeout.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_millis(50);
/// A handshake costs a server about 2 ms of one core. The spread starts well below that, and ends well above.
const SPREAD_PER_NODE: Duration = Duration::from_micros(500);
const MAX_DOUBLINGS: u32 = 4;

/// Only an agent sets this, so coordinators and gateways connect first.
static NODES: AtomicU32 = AtomicU32::new(0);

pub fn set_cluster_size(nodes: u32) {
    NODES.store(nodes, Ordering::Relaxed);
}

/// Returns a callback that takes the number of the attempt, counted from 1 at each loss of the connection.
pub(crate) fn delays() -> impl Fn(usize) -> Duration + Send + Sync {
    let backoff = Mutex::new(Backoff { attempted_at: Instant::now(), timeouts: 0 });
    move |attempt| {
        let mut backoff = backoff.lock().expect("a panic ends the process");
        backoff.next(attempt, Instant::now(), NODES.load(Ordering::Relaxed), fastrand::f64())
    }
}

struct Backoff {
    attempted_at: Instant,
    timeouts: u32,
}

impl Backoff {
    fn next(&mut self, attempt: usize, now: Instant, nodes: u32, jitter: f64) -> Duration {
        if attempt <= 1 {
            self.timeouts = 0;
        } else if now >= self.attempted_at + TIMEOUT {
            self.timeouts = MAX_DOUBLINGS.min(self.timeouts + 1);
        }
        let spread = SPREAD_PER_NODE * nodes * (1 << self.timeouts);
        let delay = STEP * attempt.min(10) as u32 + spread.mul_f64(jitter);
        self.attempted_at = now + delay;
        delay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest delays in milliseconds, where each attempt is given with how long the last one took.
    fn longest(nodes: u32, attempts: impl IntoIterator<Item = (usize, Duration)>) -> Vec<u128> {
        let mut backoff = Backoff { attempted_at: Instant::now(), timeouts: 0 };
        let delay = |(attempt, took)| backoff.next(attempt, backoff.attempted_at + took, nodes, 1.0).as_millis();
        attempts.into_iter().map(delay).collect()
    }

    #[test]
    fn only_timeouts_widen_the_spread_and_only_until_a_connection_is_made() {
        let attempts = |took| [1, 2, 3, 4, 5, 6, 1].map(|attempt| (attempt, took));
        assert_eq!(longest(2000, attempts(Duration::ZERO)), [1050, 1100, 1150, 1200, 1250, 1300, 1050]);
        assert_eq!(longest(2000, attempts(TIMEOUT)), [1050, 2100, 4150, 8200, 16_250, 16_300, 1050]);
    }

    #[test]
    fn a_small_cluster_always_tries_again_within_a_second() {
        assert_eq!(longest(50, (1..100).map(|attempt| (attempt, TIMEOUT))).into_iter().max(), Some(900));
    }
}
