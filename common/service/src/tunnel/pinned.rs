//! A TLS connection between two ends that each know the other's key: a step's client and its daemon.

use std::io;
use std::time::Duration;

use neap_protocol::tunnel::Fingerprint;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::{TlsAcceptor, client, server};

use super::tls::{Identity, client_key};

/// A dead host is noticed after about five minutes, so a shorter outage of the network ends no step.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(30)).with_retries(8);

pub type ClientStream = client::TlsStream<TcpStream>;
pub type ServerStream = server::TlsStream<TcpStream>;

pub async fn connect(own: &Identity, address: (&str, u16), server: Fingerprint) -> io::Result<ClientStream> {
    let stream = tuned(TcpStream::connect(address).await?)?;
    own.connector(server).connect(ServerName::from(stream.peer_addr()?.ip()), stream).await
}

pub async fn accept(tls: &TlsAcceptor, stream: TcpStream, client: Fingerprint) -> io::Result<ServerStream> {
    let stream = tls.accept(tuned(stream)?).await?;
    let caller = client_key(stream.get_ref().1);
    if caller == Some(client) { Ok(stream) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn tuned(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE).map(|()| stream)
}
