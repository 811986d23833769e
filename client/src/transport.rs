//! One request to one coordinator.

use std::io;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use neap_protocol::api::referral_header;
use neap_service::token;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::config::parse_urls;
use crate::stream::Buffering;
use crate::{Body, Endpoint, Result, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the coordinator ever delays a reply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub type Sender = SendRequest<Full<Bytes>>;

/// Why a request got no reply. It was sent only if the connection is `Broken`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub enum TransportError {
    Absent(anyhow::Error),
    PermissionDenied(anyhow::Error),
    Untrusted(anyhow::Error),
    Broken(anyhow::Error),
}

/// Sends a request, and follows a standby's referral to the leader. If the leader is absent, the standby's reply stands.
pub async fn send(
    endpoint: &Endpoint,
    mut request: Request<Full<Bytes>>,
    buffering: Buffering,
) -> Result<Response<Body>, TransportError> {
    let reply = send_once(endpoint, request.clone(), buffering).await?;
    let Some((leader, pass)) = referral(&reply).filter(|_| matches!(endpoint, Endpoint::Unix(_))) else {
        return Ok(reply);
    };
    request.headers_mut().insert(AUTHORIZATION, pass);
    match send_once(&leader, request, buffering).await {
        Err(TransportError::Absent(_)) => Ok(reply),
        answer => answer,
    }
}

fn referral(reply: &Response<Body>) -> Option<(Endpoint, HeaderValue)> {
    let header = |name| reply.headers().get(name)?.to_str().ok();
    let leader = parse_urls(header(referral_header::LEADER)?).ok()?.pop()?;
    Some((leader, format!("Bearer {}", header(referral_header::PASS)?).parse().ok()?))
}

async fn send_once(
    endpoint: &Endpoint,
    request: Request<Full<Bytes>>,
    buffering: Buffering,
) -> Result<Response<Body>, TransportError> {
    let token = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let mut sender = connect(endpoint, token).await?;
    exchange(&mut sender, request, buffering).await
}

/// Opens a connection on which it is safe to send `token`.
pub async fn connect(endpoint: &Endpoint, token: Option<&str>) -> Result<Sender, TransportError> {
    let pin = token.and_then(token::pin_in);
    if matches!(endpoint, Endpoint::Tcp(_)) && pin.is_some() {
        return Err(TransportError::Untrusted(anyhow!("it has no TLS, and this token is for https://")));
    }
    let connect = async {
        match endpoint {
            Endpoint::Unix(path) => handshake(UnixStream::connect(path).await?).await,
            Endpoint::Tcp(address) => handshake(connect_tcp(address).await?).await,
            Endpoint::Tls(address) => handshake(tls::connect(connect_tcp(address).await?, address, pin).await?).await,
        }
    };
    timeout(CONNECT_TIMEOUT, connect).await.map_err(Into::into).flatten().map_err(|error| {
        match error.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => TransportError::PermissionDenied(error),
            Some(io::ErrorKind::InvalidData) => TransportError::Untrusted(error),
            _ => TransportError::Absent(error),
        }
    })
}

async fn connect_tcp(address: &str) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true).map(|()| stream)
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> anyhow::Result<Sender> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

pub async fn exchange(
    sender: &mut Sender,
    request: Request<Full<Bytes>>,
    buffering: Buffering,
) -> Result<Response<Body>, TransportError> {
    let reply = async {
        sender.ready().await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        anyhow::Ok(Response::from_parts(head, Body::read(body, buffering).await?))
    };
    timeout(REPLY_TIMEOUT, reply).await.map_err(Into::into).flatten().map_err(TransportError::Broken)
}
