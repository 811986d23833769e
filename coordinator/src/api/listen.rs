//! Accepts connections, with a limit for each user or address so that one cannot lock out the rest.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hash;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1::Builder;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use neap_protocol::api::{ErrorBody, ErrorCode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::identity::UserNames;

/// The limit for one user or address. Following a job takes one connection for each task.
const MAX_CONNECTIONS_PER_PEER: usize = 2048;
/// The limit for each of the two listeners.
const MAX_CONNECTIONS: usize = 24_576;
/// The timeout for a TLS handshake, for a request's headers, and between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_HEADER_BYTES: usize = 64 << 10;

/// The user at the other end of the Unix socket. `None` over TCP.
#[derive(Clone)]
pub struct Peer(pub Option<String>);

/// A connection counts against its limit for as long as a copy of this exists, so that one that is upgraded still does.
#[derive(Clone)]
pub struct KeepsSlot {
    _slot: Arc<dyn Send + Sync>,
}

pub async fn on_socket(listener: UnixListener, router: Router) -> Infallible {
    let (counts, names) = (Arc::new(ConnectionCounts::default()), Arc::new(UserNames::default()));
    loop {
        let (stream, _) = accepted(|| listener.accept()).await;
        let Ok(uid) = stream.peer_cred().map(|credentials| credentials.uid()) else { continue };
        let Some(slot) = counts.take(uid) else {
            // The connection closes whether or not the error can be written.
            let _ = stream.into_std().and_then(|mut stream| io::Write::write(&mut stream, refusal().as_bytes()));
            continue;
        };
        let (router, names) = (router.clone(), names.clone());
        tokio::spawn(async move {
            if let Some(user) = names.of(uid).await {
                serve(stream, Peer(Some(user)), slot, router).await;
            }
        });
    }
}

pub async fn on_tcp(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) -> Infallible {
    let counts = Arc::new(ConnectionCounts::default());
    loop {
        let (stream, address) = accepted(|| listener.accept()).await;
        let Some(slot) = counts.take(address.ip()) else { continue };
        let (tls, router, _) = (tls.clone(), router.clone(), stream.set_nodelay(true));
        tokio::spawn(async move {
            match tls {
                None => serve(stream, Peer(None), slot, router).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(IDLE_TIMEOUT, tls.accept(stream)).await {
                        serve(stream, Peer(None), slot, router).await;
                    }
                }
            }
        });
    }
}

async fn accepted<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        sleep(Duration::from_millis(100)).await;
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    slot: impl Send + Sync + 'static,
    router: Router,
) {
    let (router, slot) = (TowerToHyperService::new(router), KeepsSlot { _slot: Arc::new(slot) });
    let service = service_fn(move |mut request| {
        request.extensions_mut().insert(peer.clone());
        request.extensions_mut().insert(slot.clone());
        router.call(request)
    });
    let mut builder = Builder::new();
    builder.max_buf_size(MAX_HEADER_BYTES).timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    // An error on one connection concerns only its client.
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

fn refusal() -> String {
    let message = format!("a user may have {MAX_CONNECTIONS_PER_PEER} connections open; close some");
    let body = serde_json::json!(ErrorBody::new(ErrorCode::RateLimited, message)).to_string();
    let length = body.len();
    format!("HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\ncontent-length: {length}\r\n\r\n{body}")
}

/// The number of open connections of each user or address.
struct ConnectionCounts<K>(Mutex<HashMap<K, usize>>);

impl<K> Default for ConnectionCounts<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

struct ConnectionSlot<K: Copy + Eq + Hash>(Arc<ConnectionCounts<K>>, K);

impl<K: Copy + Eq + Hash> ConnectionCounts<K> {
    fn take(self: &Arc<Self>, who: K) -> Option<ConnectionSlot<K>> {
        let mut counts = self.0.lock().expect("a panic ends the process");
        // Each slot holds one reference, so this counts all open connections.
        if Arc::strong_count(self) > MAX_CONNECTIONS || counts.get(&who) == Some(&MAX_CONNECTIONS_PER_PEER) {
            return None;
        }
        *counts.entry(who).or_default() += 1;
        Some(ConnectionSlot(self.clone(), who))
    }
}

impl<K: Copy + Eq + Hash> Drop for ConnectionSlot<K> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock().expect("a panic ends the process");
        if let Some(left @ 1..) = counts.remove(&self.1).map(|count| count - 1) {
            counts.insert(self.1, left);
        }
    }
}
