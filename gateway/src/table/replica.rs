//! One replica: its count of requests, and its idle connections.

use std::io;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use neap_protocol::routes::Target;
use neap_service::host::host_and_port;
use neap_spec::ids::TaskId;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::Shared;
use super::vitals::Vitals;
use crate::checks::{LastListing, Version};
use crate::dialer::Dialer;
use crate::proxy::Upload;
use crate::server::MAX_HEAD_BYTES;

/// Servers close idle connections after 2 s (gunicorn) or 5 s (uvicorn, llama.cpp). A request sent at that very
/// moment would be lost, and could not be repeated.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Replica {
    target: Target,
    pub version: Arc<Version>,
    pub listing: LastListing,
    pub vitals: Vitals,
    requests: AtomicU32,
    /// The uncached bytes of the prompts that have no first token yet.
    queued_bytes: AtomicU64,
    is_routed: AtomicBool,
    pub(super) is_draining: AtomicBool,
    has_been_checked: AtomicBool,
    /// A [`Leave`]. A `watch` would wake requests in a random order, which the simulation could not repeat.
    leave: AtomicU8,
    leave_changed: Notify,
    /// A pool for each thread, since a connection belongs to the runtime that made it. The newest is last.
    idle: Vec<Mutex<Vec<(Instant, Connection)>>>,
    shared: Arc<Shared>,
}

/// Which of a replica's requests should go to another, if they can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leave {
    None,
    /// The replica is unfit, and only another version could take them: those whose client has no text yet.
    Unbegun,
    All,
}

/// A connection to a replica. Dropping it closes it, which tells the replica that its request is cancelled.
pub struct Connection {
    /// Bodies are boxed, since each connection sets aside room for 32 requests.
    pub sender: SendRequest<Box<Upload>>,
    driver: AbortHandle,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Replica {
    pub fn new(target: Target, version: Arc<Version>, shared: Arc<Shared>) -> Self {
        let (listing, vitals, requests, queued_bytes, is_routed, is_draining, has_been_checked) = Default::default();
        let idle = std::iter::repeat_with(Mutex::default).take(shared.threads).collect();
        Self {
            target,
            version,
            listing,
            vitals,
            requests,
            queued_bytes,
            is_routed,
            is_draining,
            has_been_checked,
            leave: AtomicU8::new(Leave::None as u8),
            leave_changed: Notify::new(),
            idle,
            shared,
        }
    }

    fn idle(&self, thread: usize) -> MutexGuard<'_, Vec<(Instant, Connection)>> {
        self.idle[thread].lock().expect("a panic ends the process")
    }

    pub fn task(&self) -> TaskId {
        self.target.task
    }

    pub fn address(&self) -> String {
        host_and_port(&self.target.address, self.target.port)
    }

    pub fn is(&self, target: &Target) -> bool {
        self.target == Target { is_silent: self.target.is_silent, ..target.clone() }
    }

    pub fn requests(&self) -> u32 {
        self.requests.load(Ordering::SeqCst)
    }

    pub fn queued_bytes(&self) -> u64 {
        self.queued_bytes.load(Ordering::Relaxed)
    }

    pub fn is_routed(&self) -> bool {
        self.is_routed.load(Ordering::SeqCst)
    }

    /// Whether it is well, and is being stopped only to make room or to be replaced.
    pub fn is_giving_way(&self) -> bool {
        self.is_draining.load(Ordering::SeqCst) && !self.vitals.is_sick()
    }

    pub fn has_been_checked(&self) -> bool {
        self.has_been_checked.load(Ordering::Relaxed)
    }

    /// Records that the replica has been through the checks that a new one gets.
    pub fn note_checked(&self) {
        if !self.has_been_checked.swap(true, Ordering::Relaxed) {
            self.shared.report_due.notify_one();
        }
    }

    pub(super) fn begin_request(self: &Arc<Self>, uncached_bytes: u32) -> InFlight {
        self.requests.fetch_add(1, Ordering::SeqCst);
        self.queued_bytes.fetch_add(uncached_bytes.into(), Ordering::Relaxed);
        InFlight { replica: self.clone(), queued_bytes: uncached_bytes, is_stream: false }
    }

    pub(super) fn set_routed(&self, is_routed: bool) {
        self.is_routed.store(is_routed, Ordering::SeqCst);
        match is_routed {
            true => self.version.await_probe_of(self.task()),
            false => self.version.stop_awaiting(self.task()),
        }
        self.set_leave(Leave::None);
        (0..self.idle.len()).for_each(|thread| self.idle(thread).clear());
    }

    pub(super) fn set_leave(&self, leave: Leave) {
        if self.leave.swap(leave as u8, Ordering::SeqCst) < leave as u8 {
            self.leave_changed.notify_waiters();
        }
    }

    /// Waits until a request that leaves at `threshold` should. Without one, it stays.
    pub async fn until_told(&self, threshold: Option<Leave>) {
        loop {
            let changed = self.leave_changed.notified();
            if threshold.is_some_and(|threshold| self.leave.load(Ordering::SeqCst) >= threshold as u8) {
                return;
            }
            changed.await;
        }
    }

    pub(super) fn close_stale_connections(&self) {
        (0..self.idle.len()).for_each(|thread| self.idle(thread).retain(|(since, _)| since.elapsed() < IDLE_TIMEOUT));
    }

    pub fn idle_connection(&self, thread: usize) -> Option<Connection> {
        let mut idle = self.idle(thread);
        let at = idle.iter().rposition(|(_, connection)| connection.sender.is_ready())?;
        let (since, connection) = idle.remove(at);
        (since.elapsed() < IDLE_TIMEOUT).then_some(connection)
    }

    pub async fn connect(&self, dialer: &Dialer) -> io::Result<Connection> {
        let stream = TokioIo::new(dialer.dial(&self.target).await?);
        let handshake = Builder::new().max_buf_size(MAX_HEAD_BYTES).handshake(stream);
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        Ok(Connection { sender, driver: tokio::spawn(driver.with_upgrades()).abort_handle() })
    }

    /// Returns a connection to the pool of the thread that made it. Its reply must have been read to the end.
    pub fn keep(&self, connection: Connection, thread: usize) {
        if self.is_routed() && !connection.sender.is_closed() {
            self.idle(thread).push((Instant::now(), connection));
        }
    }
}

/// A request that counts against a replica until this is dropped.
pub struct InFlight {
    pub replica: Arc<Replica>,
    queued_bytes: u32,
    is_stream: bool,
}

impl InFlight {
    /// Records that the gateway will see each token of the reply, or soon all of it.
    pub fn note_stream(&mut self) {
        self.vitals.streams.fetch_add((!self.is_stream).into(), Ordering::Relaxed);
        self.is_stream = true;
    }

    pub fn note_prompt_read(&mut self) {
        if self.queued_bytes > 0 {
            self.replica.queued_bytes.fetch_sub(std::mem::take(&mut self.queued_bytes).into(), Ordering::Relaxed);
        }
    }
}

impl Deref for InFlight {
    type Target = Replica;

    fn deref(&self) -> &Replica {
        &self.replica
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.note_prompt_read();
        if self.is_stream {
            self.vitals.streams.fetch_sub(1, Ordering::Relaxed);
        }
        if self.requests.fetch_sub(1, Ordering::SeqCst) == 1 && !self.is_routed() {
            self.shared.report_due.notify_one();
        }
    }
}
