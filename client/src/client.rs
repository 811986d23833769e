//! Sending requests: finding the leader among the coordinators, and retrying until one answers.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::select_all;
use http_body_util::Full;
use hyper::{Method, Request, Response, StatusCode, header};
use neap_protocol::api::{ErrorCode, IDEMPOTENCY_KEY, Status};
use neap_protocol::session::STREAM_PROTOCOL;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::config::TokenSource;
use crate::error::read_failure;
use crate::stream::Buffering;
use crate::transport::{self, Sender, TransportError};
use crate::{Body, Config, Endpoint, Error, RelayInput, RelayOutput, Result, credential, relay};

/// How long a request is retried. It outlasts a takeover, even one that waits for NATS to elect a leader.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long to wait for an unreachable node, such as the one that has an ended task's output.
const NODE_TIMEOUT: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// While one coordinator keeps a request waiting, the others are asked this often whether they have taken over.
const LEADER_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The age at which a login node's token is replaced. The rest of its life allows for a difference between clocks.
const RENEW_AFTER: Duration = Duration::from_secs(30);

pub struct Client {
    endpoints: Vec<Endpoint>,
    /// The token, and when it was got.
    token: Mutex<(Option<String>, SystemTime)>,
    token_source: Option<TokenSource>,
    /// Appended to errors about the token, to say where it came from.
    token_advice: String,
    /// The index of the endpoint to try first.
    leader: AtomicUsize,
    on_outage: fn(),
}

impl Client {
    pub fn new(Config { endpoints, token, token_source }: Config) -> Self {
        let token_advice = match &token_source {
            Some(TokenSource::File(file)) => {
                let remedy = "`neap login` again, with a token from `neap token create --socket` on a server";
                format!(". The token is from {}; delete that, or {remedy}", file.display())
            }
            Some(TokenSource::LoginNode(_)) => {
                ". The token is from this login node; ask an administrator whether it is still trusted".to_owned()
            }
            None => String::new(),
        };
        let token = Mutex::new((token, SystemTime::now()));
        Self { endpoints, token, token_source, token_advice, leader: AtomicUsize::new(0), on_outage: || {} }
    }

    fn token(&self) -> Option<String> {
        let mut token = self.token.lock().expect("a panic ends the process");
        if let Some(TokenSource::LoginNode(socket)) = &self.token_source
            && !token.1.elapsed().is_ok_and(|age| age < RENEW_AFTER)
            // While the service restarts, the last token still holds.
            && let Ok(renewed) = credential::of_login_node(socket)
        {
            *token = (renewed.token, SystemTime::now());
        }
        token.0.clone()
    }

    /// Sets a function to call, once for each request, when a request starts to wait out an outage.
    pub fn on_outage(self, on_outage: fn()) -> Self {
        Self { on_outage, ..self }
    }

    /// Returns the endpoint that answered last.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoints[self.leader.load(Ordering::Relaxed)]
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(&self.request(Method::GET, path, Vec::new()).await?)
    }

    /// Sends a JSON body, and parses the JSON reply.
    pub async fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: &impl Serialize) -> Result<T> {
        parse(&self.request(method, path, serde_json::to_vec(body).expect("the API's types are JSON")).await?)
    }

    /// Sends a request and reads its whole reply. A change carries an idempotency key, so that retrying it is safe.
    pub async fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>> {
        Ok(self.with_failover(self.build(method, path, body)?, Buffering::Whole).await?.map(|body| body.buffered))
    }

    /// Sends a `GET` whose reply may be too long to hold in memory.
    pub async fn stream(&self, path: &str) -> Result<Body> {
        Ok(self.with_failover(self.build(Method::GET, path, Vec::new())?, Buffering::Start).await?.into_body())
    }

    /// Opens the stream of the session at this path.
    pub async fn relay(&self, session: &str) -> Result<(RelayInput, RelayOutput)> {
        let mut request = self.build(Method::GET, &format!("{session}/stream"), Vec::new())?;
        for (name, value) in [(header::CONNECTION, "upgrade"), (header::UPGRADE, STREAM_PROTOCOL)] {
            request.headers_mut().insert(name, header::HeaderValue::from_static(value));
        }
        loop {
            match self.with_failover(request.clone(), Buffering::Whole).await {
                Err(Error::Api { code: ErrorCode::RateLimited, .. }) => sleep(2 * RETRY_INTERVAL).await,
                reply => return hyper::upgrade::on(reply?).await.map(relay::split).map_err(Error::bad_reply),
            }
        }
    }

    pub async fn get_through_outages<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(&self.request_through_outages(Method::GET, path, Vec::new()).await?)
    }

    /// Retries for as long as the cluster is down. The request must be safe to repeat without an idempotency key.
    pub async fn request_through_outages(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>> {
        let (mut node_missed_since, mut has_notified) = (None, false);
        loop {
            match self.request(method.clone(), path, body.clone()).await {
                Err(Error::Unreachable(_)) => {}
                Err(Error::Api { code: ErrorCode::RateLimited, .. }) => has_notified = true,
                Err(Error::Api { code: ErrorCode::NodeUnreachable, .. })
                    if node_missed_since.get_or_insert_with(Instant::now).elapsed() < NODE_TIMEOUT => {}
                outcome => return outcome,
            }
            if !std::mem::replace(&mut has_notified, true) {
                (self.on_outage)();
            }
            sleep(2 * RETRY_INTERVAL).await;
        }
    }

    /// Opens a connection that stays open. Other methods open one for each request.
    pub async fn connect(&self) -> Result<Connection<'_>> {
        let sender = transport::connect(self.endpoint(), self.token().as_deref()).await;
        Ok(Connection { client: self, sender: sender.map_err(|error| self.unreachable(error))? })
    }

    fn unreachable(&self, error: TransportError) -> Error {
        Error::Unreachable(format!("cannot use {} ({error})", self.endpoint()))
    }

    /// Tries the endpoints in turn. It gives up after one pass if no coordinator is there at all.
    async fn with_failover(&self, request: Request<Full<Bytes>>, buffering: Buffering) -> Result<Response<Body>> {
        let (began, mut may_have_acted) = (Instant::now(), false);
        // The last failure of a coordinator that accepted the connection.
        let mut problem: Option<String> = None;
        let (mut absent, mut untrusted) = (Vec::new(), None);
        let caution = |may_have_acted: bool| match may_have_acted && request.method() != Method::GET {
            true => ". Look in `neap jobs` before repeating the change: it may have been made",
            false => "",
        };
        for tries in 1.. {
            let at = self.leader.load(Ordering::Relaxed);
            let (endpoint, mut next) = (&self.endpoints[at], (at + 1) % self.endpoints.len());
            let answer = tokio::select! {
                answer = transport::send(endpoint, request.clone(), buffering) => answer,
                leader = self.leader_other_than(at) => {
                    next = leader;
                    Err(TransportError::Broken(anyhow::anyhow!("another has taken over")))
                }
            };
            match answer {
                Ok(response)
                    if response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS =>
                {
                    self.leader.store(at, Ordering::Relaxed);
                    return Ok(response);
                }
                Ok(response) if response.status() == StatusCode::SERVICE_UNAVAILABLE => {
                    may_have_acted |= !response.headers().contains_key(header::RETRY_AFTER);
                    problem = Some(read_failure(response.status(), &response.body().buffered).1);
                }
                Ok(response) => {
                    let (code, mut message) = read_failure(response.status(), &response.body().buffered);
                    message += caution(may_have_acted && code == ErrorCode::StorageFull);
                    if response.status() == StatusCode::UNAUTHORIZED {
                        message += &self.token_advice;
                    }
                    return Err(Error::Api { code, message });
                }
                Err(TransportError::Broken(error)) => {
                    (may_have_acted, problem) = (true, Some(format!("{endpoint} did not answer ({error})")));
                }
                Err(TransportError::PermissionDenied(error)) => {
                    let advice = "it is a personal cluster of another user's, or a folder on its path is closed to you";
                    return Err(Error::Unreachable(format!("cannot use {endpoint} ({error}); {advice}")));
                }
                Err(TransportError::Untrusted(error)) => {
                    untrusted = Some(format!(
                        "cannot trust {endpoint} ({error}); use a token from that cluster, whole, and the server's \
                         name as `neap init` was given it{}",
                        self.token_advice
                    ));
                }
                Err(TransportError::Absent(error)) => absent.push(format!("{endpoint} ({error})")),
            }
            self.leader.store(next, Ordering::Relaxed);
            let has_tried_all = tries % self.endpoints.len() == 0;
            if problem.as_ref().map_or(has_tried_all, |_| began.elapsed() > FAILOVER_TIMEOUT) {
                break;
            }
            if has_tried_all {
                sleep(RETRY_INTERVAL).await;
            }
        }
        let nobody = || format!("no coordinator at {}; {}", absent.join(" or "), self.endpoints[0].advice_if_absent());
        Err(Error::Unreachable(problem.or(untrusted).unwrap_or_else(nobody) + caution(may_have_acted)))
    }

    fn build(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Request<Full<Bytes>>> {
        let mut request = Request::builder().uri(path).header(header::HOST, "neap");
        if method != Method::GET {
            request = request.header(IDEMPOTENCY_KEY, uuid::Uuid::new_v4().simple().to_string());
        }
        if let Some(token) = self.token() {
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        }
        request.method(method).body(Full::from(body)).map_err(Error::BadToken)
    }

    /// Returns once another coordinator leads. A frozen or isolated coordinator accepts a request and never answers.
    async fn leader_other_than(&self, waited_for: usize) -> usize {
        let until_leading = |at: usize| async move {
            loop {
                sleep(LEADER_POLL_INTERVAL).await;
                if at != waited_for
                    && let Ok(request) = self.build(Method::GET, "/v1/status", Vec::new())
                    && let reply = transport::send(&self.endpoints[at], request, Buffering::Whole)
                    && let Ok(Ok(response)) = timeout(4 * LEADER_POLL_INTERVAL, reply).await
                    && parse::<Status>(&response.map(|body| body.buffered)).is_ok_and(|status| status.leading)
                {
                    return at;
                }
            }
        };
        select_all((0..self.endpoints.len()).map(|at| Box::pin(until_leading(at)))).await.0
    }
}

/// An open connection to one coordinator, for many requests in a row. It neither retries nor fails over.
pub struct Connection<'a> {
    client: &'a Client,
    sender: Sender,
}

impl Connection<'_> {
    pub async fn request(&mut self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>> {
        let reply = transport::exchange(&mut self.sender, self.client.build(method, path, body)?, Buffering::Whole);
        let reply = reply.await.map_err(|error| self.client.unreachable(error))?.map(|body| body.buffered);
        if reply.status().is_success() {
            return Ok(reply);
        }
        let (code, message) = read_failure(reply.status(), reply.body());
        Err(Error::Api { code, message })
    }
}

/// Parses a reply's JSON body.
pub fn parse<T: DeserializeOwned>(response: &Response<Bytes>) -> Result<T> {
    serde_json::from_slice(response.body()).map_err(Error::bad_reply)
}
