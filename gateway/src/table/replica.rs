//! One replica: its count of requests, and its idle connections.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hyper::body::Body;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use neap_protocol::routes::Target;
use neap_protocol::tunnel::Tunnel;
use neap_service::host::host_and_port;
use neap_service::tunnel;
use neap_spec::ids::TaskId;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use super::listing::{LastListing, Listing};
use crate::credentials::Credentials;
use crate::proxy::Upload;
use crate::server::{DEAD_PEER_TIMEOUT, MAX_HEAD_BYTES, detect_dead_peer};

/// Servers close idle connections after 2 s (gunicorn) or 5 s (uvicorn, llama.cpp). A request sent at that very
/// moment would be lost, and could not be repeated.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// Long enough for a SYN that a full backlog dropped to be sent again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// This is long because the shim shares cores with a busy replica, and connects to it before it answers.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Replica {
    pub task: TaskId,
    address: String,
    port: u16,
    tunnel: Option<Tunnel>,
    listing: LastListing,
    requests: AtomicU32,
    is_routed: AtomicBool,
    /// A pool for each thread, since a connection belongs to the runtime that made it. The newest is last.
    idle: Vec<Mutex<Vec<(Instant, Connection)>>>,
    report_due: Arc<Notify>,
}

/// A connection to a replica. Dropping it closes it, which tells the replica that its request is cancelled.
pub struct Connection<B = Box<Upload>> {
    /// Bodies are boxed, since each connection sets aside room for 32 requests.
    pub sender: SendRequest<B>,
    driver: AbortHandle,
    thread: usize,
}

impl<B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static> Connection<B> {
    async fn over(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, thread: usize) -> io::Result<Self> {
        let handshake = Builder::new().max_buf_size(MAX_HEAD_BYTES).handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        Ok(Self { sender, driver: tokio::spawn(driver.with_upgrades()).abort_handle(), thread })
    }
}

impl<B> Drop for Connection<B> {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

/// A request that counts against a replica until this is dropped.
pub struct InFlight(Arc<Replica>);

impl Drop for InFlight {
    fn drop(&mut self) {
        if self.0.requests.fetch_sub(1, Ordering::SeqCst) == 1 && !self.0.is_routed.load(Ordering::SeqCst) {
            self.0.report_due.notify_one();
        }
    }
}

impl Replica {
    pub fn new(target: &Target, threads: usize, report_due: Arc<Notify>) -> Self {
        let (requests, is_routed, listing) = Default::default();
        let idle = std::iter::repeat_with(Mutex::default).take(threads).collect();
        let Target { task, address, port, tunnel, .. } = target.clone();
        Self { task, address, port, tunnel, listing, requests, is_routed, idle, report_due }
    }

    fn idle(&self, thread: usize) -> MutexGuard<'_, Vec<(Instant, Connection)>> {
        self.idle[thread].lock().expect("a panic ends the process")
    }

    pub fn has_address_of(&self, target: &Target) -> bool {
        (&self.address, self.port, self.tunnel) == (&target.address, target.port, target.tunnel)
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
        (0..self.idle.len()).for_each(|thread| self.idle(thread).retain(|(since, _)| since.elapsed() < IDLE_TIMEOUT));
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
        (since.elapsed() < IDLE_TIMEOUT).then_some(connection)
    }

    pub async fn connect<B>(&self, credentials: &Credentials, thread: usize) -> io::Result<Connection<B>>
    where
        B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let Replica { address, port, tunnel, .. } = &*self.0;
        let port = tunnel.map_or(*port, |tunnel| tunnel.port);
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect((address.as_str(), port))).await??;
        stream.set_nodelay(true)?;
        detect_dead_peer(&stream, DEAD_PEER_TIMEOUT)?;
        let Some(tunnel) = tunnel else { return Connection::over(stream, thread).await };
        let pass =
            credentials.pass().ok_or_else(|| io::Error::other("no coordinator has given this gateway a pass"))?;
        let tls = credentials.identity.connector(tunnel.key);
        let entering = Box::pin(tunnel::connect(&tls, stream, &pass));
        Connection::over(timeout(TUNNEL_TIMEOUT, entering).await??, thread).await
    }

    /// Returns an error if the replica cannot be reached.
    pub async fn listing(&self, credentials: &Credentials, thread: usize) -> io::Result<Listing> {
        self.0.listing.get(&self.address(), self.connect(credentials, thread)).await
    }

    /// Returns a connection to the pool. Its reply must have been read to the end.
    pub fn keep(&self, connection: Connection) {
        if self.0.is_routed.load(Ordering::Relaxed) && !connection.sender.is_closed() {
            self.0.idle(connection.thread).push((Instant::now(), connection));
        }
    }
}
