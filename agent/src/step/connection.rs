//! The daemon's end of the connection to the step's client.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Result, bail};
use neap_protocol::step::stream::{Event, Launch, Order};
use neap_protocol::tunnel::Fingerprint;
use neap_service::frames;
use neap_service::tunnel::Identity;
use neap_service::tunnel::pinned::{self, ServerStream};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::shim::tunnel;

/// Anyone can connect until the client has. Beyond this many handshakes, the oldest is dropped.
const MAX_PENDING_HANDSHAKES: usize = 64;

/// Listens on every interface, unless the node's address is on loopback. A host's own name often resolves to an address
/// that others cannot reach.
pub fn listen(address: &str) -> io::Result<TcpListener> {
    let own = if address == "localhost" { Ok(IpAddr::from(Ipv4Addr::LOCALHOST)) } else { address.parse::<IpAddr>() };
    let socket = match own {
        Ok(own) if own.is_loopback() => tunnel::listen((own, 0).into()),
        _ => tunnel::listen_everywhere(0),
    };
    TcpListener::from_std(socket?.into())
}

/// Waits for the client, and for its first order.
pub async fn accept(
    listener: TcpListener,
    identity: &Identity,
    client: Fingerprint,
) -> Result<(ReadHalf<ServerStream>, WriteHalf<ServerStream>, Launch)> {
    let (tls, mut handshakes, mut oldest_first) = (identity.acceptor(), JoinSet::new(), VecDeque::new());
    let stream = loop {
        tokio::select! {
            accepted = listener.accept() => {
                let Ok((stream, _)) = accepted else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let tls = tls.clone();
                oldest_first.push_back(handshakes.spawn(async move { pinned::accept(&tls, stream, client).await }));
                if oldest_first.len() > MAX_PENDING_HANDSHAKES {
                    oldest_first.pop_front().inspect(|handshake| handshake.abort());
                }
            }
            Some(handshake) = handshakes.join_next() => if let Ok(Ok(stream)) = handshake { break stream },
        }
    };
    let (mut from_client, to_client) = tokio::io::split(stream);
    let Order::Start(launch) = frames::read(&mut from_client).await? else { bail!("the first order is not a start") };
    Ok((from_client, to_client, *launch))
}

/// Sends events until no more can come, and then `Done`. If the client has gone, they are dropped, so that the processes
/// do not block while they stop.
pub async fn send_events(mut client: WriteHalf<ServerStream>, mut events: mpsc::Receiver<Event>) {
    let mut batch = Vec::new();
    while events.recv_many(&mut batch, 16).await > 0 {
        let bytes = Vec::from_iter(batch.drain(..).map(|event| frames::encode(&event))).concat();
        if client.write_all(&bytes).await.is_ok() {
            let _ = client.flush().await;
        }
    }
    let _ = frames::write(&mut client, &Event::Done).await;
}
