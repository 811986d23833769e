//! One request to one coordinator.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use neap_common::api::referral_header;
use neap_common::token;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::trust;
use crate::locate::{Endpoint, parse_urls};

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// Longer than the coordinator ever holds a reply.
const REPLY_PATIENCE: Duration = Duration::from_secs(60);

pub enum Unanswered {
    /// Nothing was sent.
    Absent(anyhow::Error),
    Forbidden(anyhow::Error),
    /// Its certificate was not believed, so nothing was sent.
    Untrusted(anyhow::Error),
    Broken(anyhow::Error),
}

/// A standby's socket may send the request on to the leader. If that fails, the standby's own answer stands.
pub async fn ask(endpoint: &Endpoint, mut request: Request<Full<Bytes>>) -> Result<Response<Bytes>, Unanswered> {
    let reply = ask_once(endpoint, request.clone()).await?;
    let Some((leader, pass)) = referral(&reply).filter(|_| matches!(endpoint, Endpoint::Unix(_))) else {
        return Ok(reply);
    };
    request.headers_mut().insert(AUTHORIZATION, pass);
    match ask_once(&leader, request).await {
        Err(Unanswered::Absent(_)) => Ok(reply),
        answer => answer,
    }
}

fn referral(reply: &Response<Bytes>) -> Option<(Endpoint, HeaderValue)> {
    let header = |name| reply.headers().get(name)?.to_str().ok();
    let leader = parse_urls(header(referral_header::LEADER)?).ok()?.pop()?;
    Some((leader, format!("Bearer {}", header(referral_header::PASS)?).parse().ok()?))
}

async fn ask_once(endpoint: &Endpoint, request: Request<Full<Bytes>>) -> Result<Response<Bytes>, Unanswered> {
    let token = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    if matches!(endpoint, Endpoint::Tcp(_)) && token.and_then(token::pin_in).is_some() {
        return Err(Unanswered::Untrusted(anyhow!("it has no TLS, and this token is for https://")));
    }
    let connect = async {
        match endpoint {
            Endpoint::Unix(path) => handshake(UnixStream::connect(path).await?).await,
            Endpoint::Tcp(address) => handshake(TcpStream::connect(address).await?).await,
            Endpoint::Tls(address) => handshake(trust::connect(address, token).await?).await,
        }
    };
    let mut connection = timeout(CONNECT_PATIENCE, connect).await.map_err(Into::into).flatten().map_err(|error| {
        match error.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => Unanswered::Forbidden(error),
            Some(io::ErrorKind::InvalidData) => Unanswered::Untrusted(error),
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
