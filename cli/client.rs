//! Talks to the coordinator's API.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use neap_common::api::ErrorBody;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::locate::Endpoint;
use crate::print;

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// Longer than the coordinator ever holds a reply.
const REPLY_PATIENCE: Duration = Duration::from_secs(60);
/// How long a command that follows a job waits out a restart.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{0}")]
    Unreachable(String),
    #[error("{}", body.error)]
    Refused { status: StatusCode, body: ErrorBody },
}

pub struct Client {
    endpoints: Vec<Endpoint>,
    token: Option<String>,
}

impl Client {
    pub fn new(endpoints: Vec<Endpoint>, token: Option<String>) -> Self {
        Self { endpoints, token }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(&self.exchange(Method::GET, path, Vec::new()).await?)
    }

    pub async fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: &impl Serialize) -> Result<T> {
        parse(&self.exchange(method, path, serde_json::to_vec(body)?).await?)
    }

    /// A `GET` that outlasts a restart of the coordinator, of NATS or of an agent.
    pub async fn get_patiently(&self, path: &str) -> Result<Response<Bytes>> {
        let mut failing_since = None;
        loop {
            let error = match self.exchange(Method::GET, path, Vec::new()).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let may_pass = matches!(
                error.downcast_ref(),
                Some(ClientError::Unreachable(_) | ClientError::Refused { status: StatusCode::GATEWAY_TIMEOUT, .. })
            );
            if !may_pass || failing_since.is_some_and(|since: Instant| since.elapsed() > OUTAGE_PATIENCE) {
                return Err(error);
            }
            failing_since.get_or_insert_with(|| {
                print::note("the cluster is not answering; still trying");
                Instant::now()
            });
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    pub async fn exchange(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>> {
        let may_have_acted = if method == Method::GET { "" } else { "; it may have acted, so look before repeating" };
        let mut request = Request::builder().method(method).uri(path).header(header::HOST, "neap");
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        }
        let request = request.body(Full::from(body)).context("the token has characters that no token has")?;
        let mut connection = self.connect().await?;
        let reply = async {
            let (head, body) = connection.send_request(request).await?.into_parts();
            anyhow::Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
        };
        let response = (timeout(REPLY_PATIENCE, reply).await.map_err(Into::into).flatten()).map_err(|error| {
            ClientError::Unreachable(format!("the coordinator did not answer ({error}){may_have_acted}"))
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let not_neap =
            |_| ErrorBody { error: format!("the server answered {status}; is it neap?"), problems: Vec::new() };
        let body: ErrorBody = serde_json::from_slice(response.body()).unwrap_or_else(not_neap);
        Err(match status {
            StatusCode::SERVICE_UNAVAILABLE => ClientError::Unreachable(body.error),
            _ => ClientError::Refused { status, body },
        }
        .into())
    }

    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>, ClientError> {
        let mut problems = Vec::new();
        for endpoint in &self.endpoints {
            let attempt = async {
                match endpoint {
                    Endpoint::Unix(path) => handshake(UnixStream::connect(path).await?).await,
                    Endpoint::Tcp(address) => handshake(TcpStream::connect(address).await?).await,
                }
            };
            match timeout(CONNECT_PATIENCE, attempt).await.map_err(Into::into).flatten() {
                Ok(connection) => return Ok(connection),
                Err(error)
                    if error
                        .downcast_ref()
                        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied) =>
                {
                    let advice = "ask an administrator to add you to the socket's group, and log in again";
                    return Err(ClientError::Unreachable(format!("cannot use {endpoint} ({error}); {advice}")));
                }
                Err(error) => problems.push(format!("{endpoint} ({error})")),
            }
        }
        let tried = problems.join(" or ");
        Err(ClientError::Unreachable(format!("no coordinator at {tried}; start one with `neap up`, or set NEAP_URL")))
    }
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

pub fn parse<T: DeserializeOwned>(response: &Response<Bytes>) -> Result<T> {
    serde_json::from_slice(response.body())
        .context("cannot read the coordinator's answer; is it the same version of neap?")
}

/// A user's text as one segment of a path.
pub fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
