//! How long a task with `--requeue` may run without word from the coordinator.
//!
//! The coordinator starts the job elsewhere once it has heard nothing for the lease's length. A lease runs from when
//! this node made a report, which is before the coordinator heard it, so the two need no common clock.

use std::time::Duration;

use neap_protocol::wire::Uptime;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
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

    /// The last eighth is for SIGKILL to work, and for clocks that run at different rates.
    pub fn kill_at(&self) -> Uptime {
        self.heard + self.length / 8 * 7
    }
}

/// Counts the time that the machine is suspended, too.
pub fn uptime() -> Uptime {
    Uptime(0) + clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}
