//! One replica: its count of requests, and its idle connections.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use neap_common::host::host_and_port;
use neap_common::ids::TaskId;
use neap_common::routes::Target;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use crate::proxy::Upload;
use crate::server::{DEAD_AFTER, LONGEST_HEAD, notice_dead_peer};

/// Servers close idle connections after 2 s (gunicorn) or 5 s (uvicorn, llama.cpp). A request sent at that very
/// moment would be lost, and could not be repeated.
const LONGEST_IDLE: Duration = Duration::from_secs(1);
/// Long enough for a SYN that a full backlog dropped to be sent again.
const CONNECT_PATIENCE: Duration = Duration::from_millis(2500);

pub struct Replica {
    pub task: TaskId,
    address: String,
    port: u16,
    requests: AtomicU32,
    is_routed: AtomicBool,
    /// For each thread, since a connection belongs to the runtime that made it. The newest is last.
    idle: Vec<Mutex<Vec<(Instant, Connection)>>>,
    news: Arc<Notify>,
}

/// Dropping it closes it, which is how a replica learns that a request is cancelled.
pub struct Connection {
    /// Boxed, since each connection sets aside room for 32 requests.
    pub sender: SendRequest<Box<Upload>>,
    driver: AbortHandle,
    thread: usize,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

/// A request that counts against a replica until this is dropped.
pub struct InFlight(Arc<Replica>);

impl Drop for InFlight {
    fn drop(&mut self) {
        if self.0.requests.fetch_sub(1, Ordering::SeqCst) == 1 && !self.0.is_routed.load(Ordering::SeqCst) {
            self.0.news.notify_one();
        }
    }
}

impl Replica {
    pub fn new(target: &Target, threads: usize, news: Arc<Notify>) -> Self {
        let (requests, is_routed) = Default::default();
        let idle = std::iter::repeat_with(Mutex::default).take(threads).collect();
        Self { task: target.task, address: target.address.clone(), port: target.port, requests, is_routed, idle, news }
    }

    fn idle(&self, thread: usize) -> MutexGuard<'_, Vec<(Instant, Connection)>> {
        self.idle[thread].lock().expect("a panic ends the process")
    }

    pub fn is_at(&self, target: &Target) -> bool {
        (&self.address, self.port) == (&target.address, target.port)
    }

    pub fn requests(&self) -> u32 {
        self.requests.load(Ordering::SeqCst)
    }

    pub fn begin_request(self: &Arc<Self>) -> InFlight {
        self.requests.fetch_add(1, Ordering::SeqCst);
        InFlight(self.clone())
    }

    pub fn set_routed(&self, is_routed: bool) {
        self.is_routed.store(is_routed, Ordering::SeqCst);
        (0..self.idle.len()).for_each(|thread| self.idle(thread).clear());
    }

    pub fn close_stale_connections(&self) {
        (0..self.idle.len()).for_each(|thread| self.idle(thread).retain(|(since, _)| since.elapsed() < LONGEST_IDLE));
    }
}

impl InFlight {
    pub fn task(&self) -> TaskId {
        self.0.task
    }

    pub fn address(&self) -> String {
        host_and_port(&self.0.address, self.0.port)
    }

    pub fn idle_connection(&self, thread: usize) -> Option<Connection> {
        let mut idle = self.0.idle(thread);
        let at = idle.iter().rposition(|(_, connection)| connection.sender.is_ready())?;
        let (since, connection) = idle.remove(at);
        (since.elapsed() < LONGEST_IDLE).then_some(connection)
    }

    pub async fn connect(&self, thread: usize) -> io::Result<Connection> {
        let stream = timeout(CONNECT_PATIENCE, TcpStream::connect((self.0.address.as_str(), self.0.port))).await??;
        stream.set_nodelay(true)?;
        notice_dead_peer(&stream, DEAD_AFTER)?;
        let handshake = Builder::new().max_buf_size(LONGEST_HEAD).handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        Ok(Connection { sender, driver: tokio::spawn(driver.with_upgrades()).abort_handle(), thread })
    }

    /// For a connection whose reply has been read to its end.
    pub fn keep(&self, connection: Connection) {
        if self.0.is_routed.load(Ordering::Relaxed) && !connection.sender.is_closed() {
            self.0.idle(connection.thread).push((Instant::now(), connection));
        }
    }
}
