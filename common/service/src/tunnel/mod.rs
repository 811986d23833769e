//! The tunnel from a gateway to a replica whose node keeps everyone else out: TLS 1.3, to the replica's shim.
//!
//! Each gateway and each shim makes a key when it starts, and only fingerprints and signatures are sent or stored.
//! The gateway knows the shim's key from its route. The shim knows a gateway by a [`Pass`] from the coordinator.
//!
//! After the handshake the gateway sends its pass, behind one byte of length, and the shim answers with one byte.

mod pass;
mod tls;

use std::io;

use neap_protocol::codec;
use neap_protocol::tunnel::Pass;
pub use pass::{Authority, is_valid};
pub use tls::Identity;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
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

/// The gateway's side. `ConnectionRefused` means what it would without a tunnel: the replica does not listen.
pub async fn enter(tls: &TlsConnector, stream: TcpStream, pass: &Pass) -> io::Result<client::TlsStream<TcpStream>> {
    let mut stream = tls.connect(ServerName::from(stream.peer_addr()?.ip()), stream).await?;
    let pass = codec::encode(pass);
    stream.write_all(&[&[u8::try_from(pass.len()).map_err(io::Error::other)?], &pass[..]].concat()).await?;
    stream.flush().await?;
    match stream.read_u8().await? {
        answer if answer == Answer::Connected as u8 => Ok(stream),
        answer if answer == Answer::NotListening as u8 => Err(io::ErrorKind::ConnectionRefused.into()),
        _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, "its node does not accept this gateway's pass")),
    }
}

/// The shim's side. The pass is the caller's own, and is yet to be [checked](is_valid).
pub async fn greet(tls: &TlsAcceptor, stream: TcpStream) -> io::Result<(server::TlsStream<TcpStream>, Pass)> {
    let mut stream = tls.accept(stream).await?;
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    let pass: Pass = codec::decode(&bytes).map_err(io::Error::other)?;
    let caller = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(|key| tls::fingerprint_of(key));
    if caller == Some(pass.gateway) { Ok((stream, pass)) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

#[cfg(test)]
mod tests {
    use neap_protocol::tunnel::Fingerprint;
    use tokio::net::TcpListener;

    use super::*;

    /// Whether the gateway, and the shim, got through.
    async fn meet(gateway: &Identity, expected: Fingerprint, pass: &Pass, shim: &Identity) -> [bool; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (connector, acceptor) = (gateway.connector(expected), shim.acceptor());
        let answer = async {
            let (mut stream, _) = greet(&acceptor, listener.accept().await?.0).await?;
            stream.write_u8(Answer::Connected as u8).await.and(stream.flush().await)
        };
        let (entered, greeted) = tokio::join!(enter(&connector, stream, pass), answer);
        [entered.is_ok(), greeted.is_ok()]
    }

    #[tokio::test]
    async fn each_side_must_hold_the_key_that_the_other_expects() {
        let [gateway, shim, stranger] = [(); 3].map(|()| Identity::generate());
        let pass = Authority::generate().issue(gateway.fingerprint(), (u64::MAX, u64::MAX));
        assert_eq!(meet(&gateway, shim.fingerprint(), &pass, &shim).await, [true; 2]);
        assert_eq!(meet(&stranger, shim.fingerprint(), &pass, &shim).await, [false; 2], "with a copy of the pass");
        assert_eq!(meet(&gateway, shim.fingerprint(), &pass, &stranger).await, [false; 2], "on the shim's port");
    }
}
