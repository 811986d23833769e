//! A replica's place in the routes, and whether the gateway can reach it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::prefixes::Holders;
use super::replica::Replica;

/// How long a replica that could not be reached is only a last resort.
const UNREACHABLE_BACKOFF: Duration = Duration::from_secs(5);
/// An agent reports within this time that a replica has closed its port.
const MAX_AGENT_REPORT_DELAY: Duration = Duration::from_secs(2);

pub struct Slot {
    pub replica: Arc<Replica>,
    pub bit: Holders,
    pub is_silent: bool,
    pub unreachable_at: Option<Instant>,
    /// Another process may have the replica's port by now, so it gets no requests until it is confirmed ready.
    blocked_at: Option<Instant>,
    /// Dropping this ends the replica's checks.
    _checked: oneshot::Sender<()>,
}

impl Slot {
    pub fn new(replica: Arc<Replica>, bit: Holders, checked: oneshot::Sender<()>) -> Self {
        Self { replica, bit, is_silent: false, unreachable_at: None, blocked_at: None, _checked: checked }
    }

    pub fn is_usable(&self) -> bool {
        self.blocked_at.is_none()
    }

    pub fn block(&mut self) {
        self.blocked_at.get_or_insert_with(Instant::now);
    }

    /// Returns whether the replica was unblocked. A confirmation that may be older than the block does not count.
    pub fn unblock(&mut self) -> bool {
        self.blocked_at.take_if(|at| at.elapsed() >= MAX_AGENT_REPORT_DELAY).is_some()
    }

    /// Returns whether the replica was not yet marked in this way.
    pub fn note_unreachable(&mut self, error: &io::Error) -> bool {
        let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
        let mark = if is_refused { &mut self.blocked_at } else { &mut self.unreachable_at };
        mark.replace(Instant::now()).is_none()
    }

    pub fn expire_stale(&mut self) {
        self.unreachable_at.take_if(|at| at.elapsed() >= UNREACHABLE_BACKOFF);
        self.replica.close_stale_connections();
    }
}
