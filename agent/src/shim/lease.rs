//! A lease: how long a task with `--requeue` may run without hearing from the coordinator.
//!
//! The coordinator starts the job elsewhere after a lease's length of silence. The node counts from when it made its
//! report, which is before the coordinator received it, so the two need no common clock.

use std::time::Duration;

use neap_protocol::wire::Uptime;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// When the node made the last report that the coordinator is known to have received.
    pub heard: Uptime,
    pub length: Duration,
}

impl Lease {
    pub fn renew(&mut self, heard: Uptime) {
        self.heard = self.heard.max(heard);
    }

    pub fn stop_at(&self) -> Uptime {
        self.heard + self.length / 4 * 3
    }

    /// When to send SIGKILL. The last eighth of the lease allows for it to take effect, and for clock drift.
    pub fn kill_at(&self) -> Uptime {
        self.heard + self.length / 8 * 7
    }
}

/// The time since boot, including any time suspended.
pub fn uptime() -> Uptime {
    Uptime(0) + clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}
