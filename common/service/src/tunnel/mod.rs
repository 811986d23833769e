//! The TLS 1.3 tunnel from a gateway to the shim of a replica whose port is firewalled.
//!
//! Each gateway and each shim generates a key when it starts, and only fingerprints and signatures are sent or stored.
//! The gateway learns the shim's key from its route. The shim recognises a gateway by a [`Pass`] from the coordinator.
//!
//! After the handshake, the gateway sends one byte of length and then its pass, and the shim answers with one byte.

mod pass;
pub mod pinned;
mod tls;

use std::io;

use neap_protocol::codec;
use neap_protocol::tunnel::Pass;
pub use pass::{Authority, is_valid};
pub use tls::Identity;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

/// The shim's answer to a pass. The gateway waits for it, so a request that is turned away can go to another replica.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Connected = 0,
    NotListening = 1,
    BadPass = 2,
}

/// Opens a tunnel, on the gateway's side. `ConnectionRefused` means that the replica is not listening, as it would
/// without a tunnel.
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    tls: &TlsConnector,
    stream: S,
    pass: &Pass,
) -> io::Result<client::TlsStream<S>> {
    // The server is known by its key, so its name plays no part.
    let mut stream = tls.connect(ServerName::from(std::net::Ipv4Addr::UNSPECIFIED), stream).await?;
    let pass = codec::encode(pass);
    stream.write_all(&[&[u8::try_from(pass.len()).map_err(io::Error::other)?], &pass[..]].concat()).await?;
    stream.flush().await?;
    match stream.read_u8().await? {
        answer if answer == Answer::Connected as u8 => Ok(stream),
        answer if answer == Answer::NotListening as u8 => Err(io::ErrorKind::ConnectionRefused.into()),
        _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, "its node does not accept this gateway's pass")),
    }
}

/// Accepts a tunnel, on the shim's side. The pass matches the caller's key, but must still be [checked](is_valid).
pub async fn accept(tls: &TlsAcceptor, stream: TcpStream) -> io::Result<(server::TlsStream<TcpStream>, Pass)> {
    let mut stream = tls.accept(stream).await?;
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    let pass: Pass = codec::decode(&bytes).map_err(io::Error::other)?;
    let caller = tls::client_key(stream.get_ref().1);
    if caller == Some(pass.gateway) { Ok((stream, pass)) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

#[cfg(test)]
mod tests {
    use neap_protocol::tunnel::Fingerprint;
    use tokio::net::TcpListener;

    use super::*;

    /// Connects a gateway to a shim, and returns whether each side succeeded.
    async fn handshake(gateway: &Identity, expected: Fingerprint, pass: &Pass, shim: &Identity) -> [bool; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (connector, acceptor) = (gateway.connector(expected), shim.acceptor());
        let answer = async {
            let (mut stream, _) = accept(&acceptor, listener.accept().await?.0).await?;
            stream.write_u8(Answer::Connected as u8).await.and(stream.flush().await)
        };
        let (connected, accepted) = tokio::join!(connect(&connector, stream, pass), answer);
        [connected.is_ok(), accepted.is_ok()]
    }

    #[tokio::test]
    async fn each_side_must_hold_the_key_that_the_other_expects() {
        let [gateway, shim, stranger] = [(); 3].map(|()| Identity::generate());
        let pass = Authority::generate().issue(gateway.fingerprint(), (u64::MAX, u64::MAX));
        assert_eq!(handshake(&gateway, shim.fingerprint(), &pass, &shim).await, [true; 2]);
        assert_eq!(handshake(&stranger, shim.fingerprint(), &pass, &shim).await, [false; 2], "with a copy of the pass");
        assert_eq!(handshake(&gateway, shim.fingerprint(), &pass, &stranger).await, [false; 2], "on the shim's port");
    }
}
