//! One request to one coordinator.

use std::io;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::locate::Endpoint;

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// Longer than the coordinator ever holds a reply.
const REPLY_PATIENCE: Duration = Duration::from_secs(60);

pub enum Unanswered {
    /// Nothing was sent.
    Absent(anyhow::Error),
    Forbidden(anyhow::Error),
    Broken(anyhow::Error),
}

pub async fn ask(endpoint: &Endpoint, request: Request<Full<Bytes>>) -> Result<Response<Bytes>, Unanswered> {
    let connect = async {
        match endpoint {
            Endpoint::Unix(path) => handshake(UnixStream::connect(path).await?).await,
            Endpoint::Tcp(address) => handshake(TcpStream::connect(address).await?).await,
        }
    };
    let mut connection = timeout(CONNECT_PATIENCE, connect).await.map_err(Into::into).flatten().map_err(|error| {
        match error.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => Unanswered::Forbidden(error),
            _ => Unanswered::Absent(error),
        }
    })?;
    let reply = async {
        let (head, body) = connection.send_request(request).await?.into_parts();
        anyhow::Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    timeout(REPLY_PATIENCE, reply).await.map_err(Into::into).flatten().map_err(Unanswered::Broken)
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
