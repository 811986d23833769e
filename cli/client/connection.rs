//! One request to one coordinator.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use neap_protocol::api::referral_header;
use neap_service::token;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout, timeout_at};

use super::{ClientError, trust};
use crate::locate::{Endpoint, parse_urls};

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// Longer than the coordinator ever holds a reply.
const REPLY_PATIENCE: Duration = Duration::from_secs(60);

/// Enough for most lists, which are then repeated after a failure and lined up as a whole.
const LONGEST_START: usize = 4 << 20;
const SLOWEST_START: Duration = Duration::from_secs(10);
/// A filter may pass over much of the archive before it finds another job.
const PIECE_PATIENCE: Duration = Duration::from_secs(600);

/// How much of a reply is read before the request counts as answered.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    Whole,
    Start,
}

pub struct Body {
    pub start: Bytes,
    rest: Option<Incoming>,
}

impl Body {
    async fn read(mut rest: Incoming, reading: Reading) -> Result<Self> {
        if reading == Reading::Whole {
            return Ok(Self { start: rest.collect().await?.to_bytes(), rest: None });
        }
        let (mut start, deadline) = (Vec::new(), Instant::now() + SLOWEST_START);
        while start.len() < LONGEST_START
            && let Ok(frame) = timeout_at(deadline, rest.frame()).await
        {
            match frame.transpose()? {
                Some(frame) => start.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None => return Ok(Self { start: start.into(), rest: None }),
            }
        }
        Ok(Self { start: start.into(), rest: Some(rest) })
    }

    pub async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        if !self.start.is_empty() {
            return Ok(Some(std::mem::take(&mut self.start)));
        }
        let Some(rest) = &mut self.rest else { return Ok(None) };
        let frame = async { anyhow::Ok(timeout(PIECE_PATIENCE, rest.frame()).await?.transpose()?) };
        let frame = frame.await.map_err(|error| {
            let remedy = "check the coordinator and NATS, and try again";
            ClientError::Unreachable(format!("the coordinator's answer broke off before its end ({error}); {remedy}"))
        })?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

pub enum Unanswered {
    /// Nothing was sent.
    Absent(anyhow::Error),
    Forbidden(anyhow::Error),
    /// Its certificate was not believed, so nothing was sent.
    Untrusted(anyhow::Error),
    Broken(anyhow::Error),
}

/// A standby's socket may send the request on to the leader. If that fails, the standby's own answer stands.
pub async fn ask(
    endpoint: &Endpoint,
    mut request: Request<Full<Bytes>>,
    reading: Reading,
) -> Result<Response<Body>, Unanswered> {
    let reply = ask_once(endpoint, request.clone(), reading).await?;
    let Some((leader, pass)) = referral(&reply).filter(|_| matches!(endpoint, Endpoint::Unix(_))) else {
        return Ok(reply);
    };
    request.headers_mut().insert(AUTHORIZATION, pass);
    match ask_once(&leader, request, reading).await {
        Err(Unanswered::Absent(_)) => Ok(reply),
        answer => answer,
    }
}

fn referral(reply: &Response<Body>) -> Option<(Endpoint, HeaderValue)> {
    let header = |name| reply.headers().get(name)?.to_str().ok();
    let leader = parse_urls(header(referral_header::LEADER)?).ok()?.pop()?;
    Some((leader, format!("Bearer {}", header(referral_header::PASS)?).parse().ok()?))
}

async fn ask_once(
    endpoint: &Endpoint,
    request: Request<Full<Bytes>>,
    reading: Reading,
) -> Result<Response<Body>, Unanswered> {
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
        anyhow::Ok(Response::from_parts(head, Body::read(body, reading).await?))
    };
    timeout(REPLY_PATIENCE, reply).await.map_err(Into::into).flatten().map_err(Unanswered::Broken)
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
