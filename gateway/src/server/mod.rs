//! Taking connections. Each thread has a runtime of its own, so a request never crosses threads.

mod stall;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::HeaderValue;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use stall::ClientStream;
pub use stall::Stall;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{self, Handle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::{Gateway, proxy};

/// It is also the most that is buffered of a body, in each direction.
pub const LONGEST_HEAD: usize = 64 << 10;
pub const DEAD_AFTER: Duration = Duration::from_secs(60);
const BACKLOG: u32 = 4096;
/// Files for all else than requests.
const SPARE_FILES: u64 = 256;

pub struct Server {
    gateway: Arc<Gateway>,
    threads: Vec<Handle>,
    most_connections: u32,
    places: Arc<Semaphore>,
}

/// One connection. A WebSocket keeps it alive.
pub struct Client {
    pub gateway: Arc<Gateway>,
    pub thread: usize,
    pub address: HeaderValue,
    _place: OwnedSemaphorePermit,
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// A reply may take any time, so only this ends a request whose other end has lost its power.
pub fn notice_dead_peer(stream: &TcpStream, patience: Duration) -> io::Result<()> {
    let (socket, interval) = (SockRef::from(stream), Duration::from_secs(15));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))?;
    // This covers unanswered data as well as unanswered probes.
    socket.set_tcp_user_timeout(Some(patience.clamp(DEAD_AFTER, Duration::from_secs(86_400))))
}

impl Server {
    pub fn start(gateway: &Arc<Gateway>, threads: usize) -> io::Result<Self> {
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        // Each request needs a second connection, to its replica.
        let possible = u32::try_from(most_files.saturating_sub(SPARE_FILES) / 2).unwrap_or(u32::MAX).max(1);
        let wanted = u32::try_from(gateway.config.max_connections.get()).unwrap_or(u32::MAX);
        if possible < wanted {
            tracing::warn!(
                "the limit of {most_files} open files allows {possible} connections; raise LimitNOFILE for more"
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
        let (threads, most_connections) = ((0..threads).map(start).collect::<io::Result<_>>()?, wanted.min(possible));
        let places = Arc::new(Semaphore::new(most_connections as usize));
        Ok(Self { gateway: gateway.clone(), threads, most_connections, places })
    }

    /// At `max_connections`, further ones wait in the kernel's backlog.
    pub async fn accept(&self, listener: TcpListener) -> Infallible {
        for thread in (0..self.threads.len()).cycle() {
            let place = self.places.clone().acquire_owned().await.expect("it is never closed");
            match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
                Ok((stream, peer)) => {
                    let address = peer.ip().to_canonical().to_string().try_into().expect("an address is plain text");
                    let client = Client { gateway: self.gateway.clone(), thread, address, _place: place };
                    self.threads[thread].spawn(greet(Arc::new(client), stream));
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
        self.gateway.is_stopping.send_replace(true);
        if timeout(self.gateway.config.stop_timeout, self.places.acquire_many(self.most_connections)).await.is_err() {
            let open = self.most_connections as usize - self.places.available_permits();
            tracing::warn!("stop_timeout has passed, with {open} connections still open");
        }
    }
}

async fn greet(client: Arc<Client>, stream: std::net::TcpStream) -> io::Result<()> {
    let (stream, patience) = (TcpStream::from_std(stream)?, client.gateway.config.client_timeout);
    stream.set_nodelay(true)?;
    notice_dead_peer(&stream, patience)?;
    let (stream, tls) = (ClientStream::new(stream, patience), client.gateway.secrets().tls.clone());
    match tls {
        // Boxed, so that a plain connection's task is not as large as these.
        Some(tls) => Box::pin(serve(client, Box::pin(timeout(patience, tls.accept(stream))).await??)).await,
        None => serve(client, stream).await,
    }
    Ok(())
}

async fn serve(client: Arc<Client>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let gateway = client.gateway.clone();
    let service = service_fn(move |request| proxy::handle(client.clone(), request));
    let mut builder = Builder::new();
    builder.max_buf_size(LONGEST_HEAD).timer(TokioTimer::new()).header_read_timeout(gateway.config.client_timeout);
    // For the small writes of a token stream, a copy and `send` cost less than `writev`.
    builder.writev(false);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    // A connection's errors are its client's own.
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = gateway.stopping() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
