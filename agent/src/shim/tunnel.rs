//! The shim's end of [the tunnel](neap_service::tunnel) from the gateways to a replica. It runs on its own thread, and
//! keeps working while the agent is down.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::tunnel::Tunnel;
use neap_service::tunnel::{self, Answer, Identity};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::store::Store;

/// Anyone can connect, and each handshake costs memory. Beyond this many, the oldest is dropped.
const MAX_PENDING_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: i32 = 4096;
/// A gateway whose host has died must not hold requests open for ever.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TunnelPlan {
    /// The node's address, where the replica listens.
    pub address: String,
    /// The tunnel's port. If it is taken, any free one is used.
    pub port: u16,
    /// The journal's era and sequence when the replica started. Passes issued earlier are refused.
    pub started_at: (u64, u64),
}

struct Server {
    store: Store,
    plan: TunnelPlan,
    port: u16,
    tls: TlsAcceptor,
}

/// Opens a tunnel to the replica that listens on `port`.
pub fn open(store: &Store, plan: &TunnelPlan, port: u16) -> io::Result<Tunnel> {
    let identity = Identity::generate();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().enable_time().max_blocking_threads(4).build()?;
    let socket = listen_everywhere(plan.port).or_else(|_| listen_everywhere(0))?;
    let listener = runtime.block_on(async { TcpListener::from_std(socket.into()) })?;
    let tunnel = Tunnel { port: listener.local_addr()?.port(), key: identity.fingerprint() };
    let server = Arc::new(Server { store: store.clone(), plan: plan.clone(), port, tls: identity.acceptor() });
    std::thread::Builder::new()
        .name("neap-tunnel".to_owned())
        .spawn(move || runtime.block_on(server.serve(listener)))?;
    Ok(tunnel)
}

pub(crate) fn listen_everywhere(port: u16) -> io::Result<Socket> {
    listen((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| listen((Ipv4Addr::UNSPECIFIED, port).into()))
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG).map(|()| socket)
}

impl Server {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut pending: VecDeque<JoinHandle<_>> = VecDeque::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            pending.retain(|caller| !caller.is_finished());
            if pending.len() >= MAX_PENDING_HANDSHAKES {
                pending.pop_front().inspect(JoinHandle::abort);
            }
            pending.push_back(tokio::spawn(timeout(HANDSHAKE_TIMEOUT, self.clone().admit(stream))));
            // Let the handshakes progress, or a burst from the gateways would overflow the list.
            tokio::task::yield_now().await;
        }
    }

    async fn admit(self: Arc<Self>, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let (mut gateway, pass) = tunnel::accept(&self.tls, stream).await?;
        // Read each time, since the cluster's keys can be replaced under a running replica.
        let authority = self.store.read_authority();
        if !authority.is_some_and(|authority| tunnel::is_valid(&pass, &authority, self.plan.started_at)) {
            return answer(&mut gateway, Answer::BadPass).await;
        }
        tokio::spawn(self.relay(gateway));
        Ok(())
    }

    async fn relay(self: Arc<Self>, mut gateway: TlsStream<TcpStream>) -> io::Result<()> {
        let mut replica = match TcpStream::connect((self.plan.address.as_str(), self.port)).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                return answer(&mut gateway, Answer::NotListening).await;
            }
            connected => connected?,
        };
        replica.set_nodelay(true)?;
        answer(&mut gateway, Answer::Connected).await?;
        copy_bidirectional(&mut gateway, &mut replica).await.map(drop)
    }
}

async fn answer(gateway: &mut TlsStream<TcpStream>, answer: Answer) -> io::Result<()> {
    gateway.write_u8(answer as u8).await?;
    gateway.flush().await
}
