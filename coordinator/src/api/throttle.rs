//! Limits each user's request rate and bytes in flight, so that one user cannot starve the rest.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use neap_protocol::api::ErrorCode;
use neap_spec::units::format_size;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::ApiError;

/// How far a user may run ahead of the rate.
const BURST: Duration = Duration::from_secs(2);
const MAX_BYTES_IN_FLIGHT: u64 = 64 << 20;

pub struct Throttle {
    rate: NonZeroU32,
    users: Mutex<HashMap<String, Allowance>>,
}

struct Allowance {
    /// When the requests so far would have ended, had they come at exactly the rate.
    due: Instant,
    bytes: Arc<Semaphore>,
}

impl Throttle {
    pub fn new(rate: NonZeroU32) -> Self {
        Self { rate, users: Mutex::default() }
    }

    /// Admits or refuses a request. Keep the permit for as long as the request's body is in memory.
    pub fn admit(&self, user: &str, body_size: u64) -> Result<OwnedSemaphorePermit, ApiError> {
        self.admit_at(Instant::now(), user, body_size).map_err(|limit| ApiError::new(ErrorCode::RateLimited, limit))
    }

    fn admit_at(&self, now: Instant, user: &str, body_size: u64) -> Result<OwnedSemaphorePermit, String> {
        let mut users = self.users.lock().expect("a panic ends the process");
        let new = || Allowance { due: now, bytes: Arc::new(Semaphore::new(MAX_BYTES_IN_FLIGHT as usize)) };
        let (allowance, rate) = (users.entry(user.to_owned()).or_insert_with(new), self.rate);
        let due = allowance.due.max(now) + Duration::from_secs(1) / rate.get();
        if due > now + BURST {
            return Err(format!("requests_per_second is {rate} for each user, and {user} is over it; slow down"));
        }
        allowance.due = due;
        allowance.bytes.clone().try_acquire_many_owned(body_size.try_into().unwrap_or(u32::MAX)).map_err(|_| {
            let most = format_size(MAX_BYTES_IN_FLIGHT);
            format!("a user's requests may hold {most} at once, and {user}'s do; let some finish")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_a_burst_and_then_the_rate_whatever_others_do() {
        let (throttle, start) = (Throttle::new(10.try_into().unwrap()), Instant::now());
        let admitted = |user, second| {
            (0..100).filter(|_| throttle.admit_at(start + Duration::from_secs(second), user, 0).is_ok()).count()
        };
        assert_eq!(
            [admitted("alice", 0), admitted("bob", 0), admitted("alice", 1), admitted("alice", 60)],
            [20, 20, 10, 20]
        );
    }

    #[test]
    fn bodies_count_while_they_are_held() {
        let (throttle, now) = (Throttle::new(10.try_into().unwrap()), Instant::now());
        let held = throttle.admit_at(now, "alice", MAX_BYTES_IN_FLIGHT).unwrap();
        assert!(throttle.admit_at(now, "alice", 1).unwrap_err().contains("may hold 64"));
        assert!(throttle.admit_at(now, "bob", 1).is_ok());
        drop(held);
        assert!(throttle.admit_at(now, "alice", 1).is_ok());
    }
}
