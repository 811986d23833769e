//! Connects to replicas, through their tunnels if they have them.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use neap_protocol::routes::Target;
use neap_protocol::tunnel::Pass;
use neap_service::tunnel::{self, Identity};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::platform::{Network, Stream};
use crate::server::{DEAD_PEER_TIMEOUT, detect_dead_peer};

/// Long enough for a SYN that a full backlog dropped to be sent again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// This is long because the shim shares cores with a busy replica, and connects to it before it answers.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Dialer {
    network: Box<dyn Network>,
    pub identity: Identity,
    pass: Mutex<Option<Pass>>,
}

impl Dialer {
    pub fn new(network: Box<dyn Network>) -> Self {
        Self { network, identity: Identity::generate(), pass: Mutex::default() }
    }

    fn pass(&self) -> MutexGuard<'_, Option<Pass>> {
        self.pass.lock().expect("a panic ends the process")
    }

    /// Keeps the pass for this gateway's key. Any others are for gateways with the same name.
    pub fn keep_own_pass(&self, passes: &[Pass]) {
        let own = self.identity.fingerprint();
        if let Some(pass) = passes.iter().find(|pass| pass.gateway == own) {
            *self.pass() = Some(pass.clone());
        }
    }

    pub async fn dial(&self, Target { address, port, tunnel, .. }: &Target) -> io::Result<Box<dyn Stream>> {
        let port = tunnel.map_or(*port, |tunnel| tunnel.port);
        let stream = timeout(CONNECT_TIMEOUT, self.network.connect(address, port)).await??;
        let Some(tunnel) = tunnel else { return Ok(stream) };
        let pass =
            self.pass().clone().ok_or_else(|| io::Error::other("no coordinator has given this gateway a pass"))?;
        let tls = self.identity.connector(tunnel.key);
        let entering = Box::pin(tunnel::connect(&tls, stream, &pass));
        Ok(Box::new(timeout(TUNNEL_TIMEOUT, entering).await??))
    }
}

pub struct Tcp;

impl Network for Tcp {
    fn connect<'a>(&'a self, address: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let stream = TcpStream::connect((address, port)).await?;
            stream.set_nodelay(true)?;
            detect_dead_peer(&stream, DEAD_PEER_TIMEOUT)?;
            Ok(Box::new(ReplicaStream(stream)) as Box<dyn Stream>)
        })
    }
}

/// Writes a single slice with `send`, which costs less than `writev`.
struct ReplicaStream(TcpStream);

impl AsyncRead for ReplicaStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for ReplicaStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        match slices {
            [only] => self.poll_write(context, only),
            _ => Pin::new(&mut self.0).poll_write_vectored(context, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
