//! Relays the connections by which an MPI program's processes find each other. The step's client answers them.
//!
//! A library that speaks PMI is served. One that speaks PMIx is sent here too, so that the client can end the step: left
//! alone, it would make each process a world of its own.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use neap_protocol::step::stream::Event;
use neap_service::listeners;
use neap_spec::text::OsText;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::shim::tunnel;

/// Each release of PMIx reads the newest of these that it knows.
const PMIX_SERVERS: [&str; 3] = ["PMIX_SERVER_URI2", "PMIX_SERVER_URI3", "PMIX_SERVER_URI4"];
/// MPICH 5 refuses to choose between PMI and PMIx. A process's own value of this overrides it.
pub const PREFER_PMI: (&str, &str) = ("MPIR_CVAR_PMI_VERSION", "1");
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Dropping it closes the port and the connections.
pub struct Relay {
    port: u16,
    replies: mpsc::UnboundedSender<(u32, Vec<u8>)>,
}

impl Relay {
    pub fn start(events: mpsc::Sender<Event>) -> io::Result<Self> {
        let listener = TcpListener::from_std(tunnel::listen((Ipv4Addr::LOCALHOST, 0).into())?.into())?;
        let (port, (replies, unsent)) = (listener.local_addr()?.port(), mpsc::unbounded_channel());
        tokio::spawn(serve(listener, port, unsent, events));
        Ok(Self { port, replies })
    }

    /// The variables that lead a process here. Unlike `PMI_FD`, a port is found through a wrapper that closes
    /// descriptors, and needs no `PMI_SIZE`, for which libraries such as accelerate change their ways.
    pub fn variables(&self, rank: u32) -> Vec<(OsText, OsText)> {
        let (address, rank) = (format!("{}:{}", Ipv4Addr::LOCALHOST, self.port), rank.to_string());
        let server = format!("neap.0;tcp4://{address}");
        let own = [("PMI_PORT", &*address), ("PMI_ID", &rank), ("PMIX_NAMESPACE", "neap.step"), ("PMIX_RANK", &rank)];
        let all = own.into_iter().chain(PMIX_SERVERS.map(|name| (name, &*server)));
        all.map(|(name, value)| (name.into(), value.into())).collect()
    }

    pub fn reply(&self, connection: u32, bytes: Vec<u8>) {
        let _ = self.replies.send((connection, bytes));
    }
}

async fn serve(
    listener: TcpListener,
    port: u16,
    mut replies: mpsc::UnboundedReceiver<(u32, Vec<u8>)>,
    events: mpsc::Sender<Event>,
) {
    let (mut open, mut tasks, mut last_id) = (BTreeMap::new(), JoinSet::new(), 0u32);
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                // Every user of the node can reach the port.
                Ok((stream, peer)) if listeners::connection_owner(peer.port(), port) == Some(nix::unistd::geteuid().as_raw()) => {
                    let (sender, unsent) = mpsc::unbounded_channel();
                    last_id = last_id.wrapping_add(1);
                    open.insert(last_id, sender);
                    tasks.spawn(relay(last_id, stream, unsent, events.clone()));
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
            Some(Ok(id)) = tasks.join_next() => drop(open.remove(&id)),
            reply = replies.recv() => match reply {
                Some((id, bytes)) => drop(open.get(&id).map(|connection| connection.send(bytes))),
                None => return,
            },
        }
    }
}

/// Returns the connection's number once it has closed.
async fn relay(
    connection: u32,
    mut stream: TcpStream,
    mut replies: mpsc::UnboundedReceiver<Vec<u8>>,
    events: mpsc::Sender<Event>,
) -> u32 {
    let (_, mut buffer) = (stream.set_nodelay(true), [0; 4096]);
    loop {
        tokio::select! {
            read = stream.read(&mut buffer) => {
                let length = read.unwrap_or(0);
                let _ = events.send(Event::Mpi { connection, bytes: OsText(buffer[..length].into()) }).await;
                if length == 0 {
                    return connection;
                }
            }
            // If this fails, so does the next read.
            Some(reply) = replies.recv() => drop(stream.write_all(&reply).await),
        }
    }
}
