//! Accepts connections. Each thread has a runtime of its own, so a request never crosses threads.

mod socket;
mod stall;
mod stop;

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::header::HeaderValue;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use socket::listen;
use socket2::{SockRef, TcpKeepalive};
use stall::ClientStream;
pub use stall::StallTimer;
pub use stop::Stop;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Handle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::platform::Stream;
use crate::{Gateway, proxy};

/// This also limits how much of a body is buffered, in each direction.
pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(60);
/// When the gateway stops, a connection stays open this long for a request that may be on its way.
const LINGER: Duration = Duration::from_millis(500);
/// File descriptors kept for everything other than requests.
const SPARE_FILES: u64 = 256;

pub struct Server {
    gateway: Arc<Gateway>,
    threads: Vec<Handle>,
    max_connections: u32,
    permits: Arc<Semaphore>,
}

/// A client's connection. It counts towards `max_connections` until it is dropped, which a WebSocket delays.
pub struct Client {
    pub gateway: Arc<Gateway>,
    pub thread: usize,
    pub ip: IpAddr,
    pub address: HeaderValue,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Client {
    fn new(gateway: Arc<Gateway>, thread: usize, ip: IpAddr, permit: Option<OwnedSemaphorePermit>) -> Arc<Self> {
        let address = ip.to_string().try_into().expect("an address is plain text");
        Arc::new(Self { gateway, thread, ip, address, _permit: permit })
    }
}

impl Gateway {
    /// Serves a connection that came from no socket, on the caller's thread.
    pub async fn serve(self: Arc<Self>, ip: IpAddr, stream: impl Stream + 'static) {
        serve(Client::new(self, 0, ip, None), stream).await;
    }
}

/// Turns on TCP keepalive. Replies have no timeout, so only this ends a request whose peer has lost power.
pub fn detect_dead_peer(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    let (socket, interval) = (SockRef::from(stream), Duration::from_secs(15));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))?;
    // This covers unanswered data as well as unanswered probes.
    socket.set_tcp_user_timeout(Some(timeout.clamp(DEAD_PEER_TIMEOUT, Duration::from_secs(86_400))))
}

impl Server {
    pub fn start(gateway: &Arc<Gateway>, threads: usize) -> io::Result<Self> {
        let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files)?;
        // Each request needs a second connection, to its replica.
        let possible = u32::try_from(max_files.saturating_sub(SPARE_FILES) / 2).unwrap_or(u32::MAX).max(1);
        let wanted = u32::try_from(gateway.config.max_connections.get()).unwrap_or(u32::MAX);
        if possible < wanted {
            tracing::warn!(
                "the limit of {max_files} open files allows {possible} connections; raise LimitNOFILE for more"
            );
        }
        let start = |_| {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new()
                .name("proxy".into())
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        let (threads, max_connections) = ((0..threads).map(start).collect::<io::Result<_>>()?, wanted.min(possible));
        let permits = Arc::new(Semaphore::new(max_connections as usize));
        Ok(Self { gateway: gateway.clone(), threads, max_connections, permits })
    }

    /// At `max_connections`, further connections wait in the kernel's backlog.
    pub async fn accept(&self, listener: TcpListener) -> Infallible {
        for thread in (0..self.threads.len()).cycle() {
            let permit = self.permits.clone().acquire_owned().await.expect("it is never closed");
            match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
                Ok((stream, peer)) => {
                    let client = Client::new(self.gateway.clone(), thread, peer.ip().to_canonical(), Some(permit));
                    self.threads[thread].spawn(handle_connection(client, stream));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        unreachable!("there is at least one thread")
    }

    /// Closes idle connections, and gives the others `stop_timeout`.
    pub async fn finish(&self) {
        self.gateway.stop.begin();
        if timeout(self.gateway.config.stop_timeout, self.permits.acquire_many(self.max_connections)).await.is_err() {
            let open = self.max_connections as usize - self.permits.available_permits();
            tracing::warn!("stop_timeout has passed, with {open} connections still open");
        }
    }
}

async fn handle_connection(client: Arc<Client>, stream: std::net::TcpStream) -> io::Result<()> {
    let (stream, client_timeout) = (TcpStream::from_std(stream)?, client.gateway.config.client_timeout);
    stream.set_nodelay(true)?;
    detect_dead_peer(&stream, client_timeout)?;
    let (stream, tls) = (ClientStream::new(stream, client_timeout), client.gateway.secrets().tls.clone());
    match tls {
        // Boxed, so that TLS does not enlarge the task of every plain connection.
        Some(tls) => Box::pin(serve(client, Box::pin(timeout(client_timeout, tls.accept(stream))).await??)).await,
        None => serve(client, stream).await,
    }
    Ok(())
}

async fn serve(client: Arc<Client>, stream: impl Stream + 'static) {
    let gateway = client.gateway.clone();
    let service = service_fn(move |request| proxy::handle(client.clone(), request));
    let mut builder = Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).timer(TokioTimer::new()).header_read_timeout(gateway.config.client_timeout);
    // For the small writes of a token stream, a copy and `send` cost less than `writev`.
    builder.writev(false);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    // A connection's errors concern only its client, so they are not logged.
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = gateway.stop.wait().then(|()| Box::pin(sleep(LINGER))) => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
