//! Talks to the API: finds the leader, and repeats a request until one answers.

mod connection;
mod list;
mod trust;

use std::cell::Cell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
pub use connection::Body;
use connection::{Reading, Unanswered, ask};
use futures_util::future::select_all;
use http_body_util::Full;
use hyper::{Method, Request, Response, StatusCode, header};
pub use list::{Items, Lines};
use neap_protocol::api::{ErrorBody, IDEMPOTENCY_KEY, Status};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::locate::{Endpoint, Located};
use crate::print;

/// How long a request is repeated. It outlasts a takeover, even one that waits for NATS to choose a leader.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(20);
/// How long a follower waits for the node that has an ended task's output.
const AGENT_PATIENCE: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How often, while one coordinator keeps a request waiting, the others are asked whether they lead.
const RIVAL_CHECK: Duration = Duration::from_millis(500);

const UNREADABLE: &str = "cannot read the coordinator's answer; is it the same version of neap?";

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{0}")]
    Unreachable(String),
    #[error("{}", body.error)]
    Refused { status: StatusCode, body: ErrorBody },
}

impl ClientError {
    pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
        match error.downcast_ref()? {
            Self::Refused { status, .. } => Some(*status),
            Self::Unreachable(_) => None,
        }
    }
}

pub struct Client {
    endpoints: Vec<Endpoint>,
    token: Option<String>,
    /// Ends an error that blames the token.
    token_advice: String,
    /// The endpoint to try first.
    leader: Cell<usize>,
}

impl Client {
    pub fn new(Located { endpoints, token, saved_in }: Located) -> Self {
        let advise = |file: PathBuf| {
            let remedy = "`neap login` again, with a token from `neap token create --socket` on a server";
            format!(". The token is from {}; delete that, or {remedy}", file.display())
        };
        Self { endpoints, token, token_advice: saved_in.map(advise).unwrap_or_default(), leader: Cell::new(0) }
    }

    /// Where the last answer came from, unless that was a socket.
    pub fn url(&self) -> Option<String> {
        Some(&self.endpoints[self.leader.get()])
            .filter(|each| !matches!(each, Endpoint::Unix(_)))
            .map(Endpoint::to_string)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(&self.exchange(Method::GET, path, Vec::new()).await?)
    }

    pub async fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: &impl Serialize) -> Result<T> {
        parse(&self.exchange(method, path, serde_json::to_vec(body)?).await?)
    }

    /// A `GET` that outlasts any outage of the coordinators or of NATS.
    pub async fn get_patiently<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(&self.patiently(Method::GET, path, Vec::new()).await?)
    }

    /// Only for a request that is safe to repeat without a key.
    pub async fn patiently(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>> {
        let (mut agent_missed_since, mut has_told) = (None, false);
        loop {
            let error = match self.exchange(method.clone(), path, body.clone()).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            match error.downcast_ref() {
                Some(ClientError::Unreachable(_)) => {}
                Some(ClientError::Refused { status: StatusCode::TOO_MANY_REQUESTS, .. }) => has_told = true,
                Some(ClientError::Refused { status: StatusCode::GATEWAY_TIMEOUT, .. })
                    if agent_missed_since.get_or_insert_with(Instant::now).elapsed() < AGENT_PATIENCE => {}
                _ => return Err(error),
            }
            if !std::mem::replace(&mut has_told, true) {
                print::note("the cluster is not answering; still trying");
            }
            sleep(2 * RETRY_PAUSE).await;
        }
    }

    /// A change carries an idempotency key, so that repeating one to a job does nothing twice.
    pub async fn exchange(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>> {
        Ok(self.until_answered(self.request(method, path, body)?, Reading::Whole).await?.map(|body| body.start))
    }

    /// A `GET` whose answer may be too long to hold in memory.
    pub async fn stream(&self, path: &str) -> Result<Body> {
        Ok(self.until_answered(self.request(Method::GET, path, Vec::new())?, Reading::Start).await?.into_body())
    }

    async fn until_answered(&self, request: Request<Full<Bytes>>, reading: Reading) -> Result<Response<Body>> {
        let (began, mut may_have_acted) = (Instant::now(), false);
        // What the last coordinator that was there had to say.
        let mut problem: Option<String> = None;
        let (mut absent, mut untrusted) = (Vec::new(), None);
        let caution = |may_have_acted: bool| match may_have_acted && request.method() != Method::GET {
            true => ". Look in `neap jobs` before repeating the change: it may have been made",
            false => "",
        };
        for tries in 1.. {
            let at = self.leader.get();
            let (endpoint, mut next) = (&self.endpoints[at], (at + 1) % self.endpoints.len());
            let answer = tokio::select! {
                answer = ask(endpoint, request.clone(), reading) => answer,
                rival = self.leader_other_than(at) => {
                    next = rival;
                    Err(Unanswered::Broken(anyhow::anyhow!("another has taken over")))
                }
            };
            match answer {
                Ok(response) if response.status().is_success() => {
                    self.leader.set(at);
                    return Ok(response);
                }
                Ok(response) if response.status() == StatusCode::SERVICE_UNAVAILABLE => {
                    may_have_acted |= !response.headers().contains_key(header::RETRY_AFTER);
                    problem = Some(error_body(&response).error);
                }
                Ok(response) => {
                    let (status, mut body) = (response.status(), error_body(&response));
                    body.error += caution(may_have_acted && status == StatusCode::INSUFFICIENT_STORAGE);
                    if status == StatusCode::UNAUTHORIZED {
                        body.error += &self.token_advice;
                    }
                    return Err(ClientError::Refused { status, body }.into());
                }
                Err(Unanswered::Broken(error)) => {
                    (may_have_acted, problem) = (true, Some(format!("{endpoint} did not answer ({error})")));
                }
                Err(Unanswered::Forbidden(error)) => {
                    let advice = "it is a personal cluster of another user's, or a folder on its path is closed to you";
                    return Err(ClientError::Unreachable(format!("cannot use {endpoint} ({error}); {advice}")).into());
                }
                Err(Unanswered::Untrusted(error)) => {
                    untrusted = Some(format!(
                        "cannot trust {endpoint} ({error}); use a token from that cluster, whole, and the server's \
                         name as `neap init` was given it{}",
                        self.token_advice
                    ));
                }
                Err(Unanswered::Absent(error)) => absent.push(format!("{endpoint} ({error})")),
            }
            self.leader.set(next);
            let has_tried_all = tries % self.endpoints.len() == 0;
            if problem.as_ref().map_or(has_tried_all, |_| began.elapsed() > TAKEOVER_PATIENCE) {
                break;
            }
            if has_tried_all {
                sleep(RETRY_PAUSE).await;
            }
        }
        let nobody = || format!("no coordinator at {}; {}", absent.join(" or "), self.endpoints[0].advice_if_absent());
        Err(ClientError::Unreachable(problem.or(untrusted).unwrap_or_else(nobody) + caution(may_have_acted)).into())
    }

    fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Request<Full<Bytes>>> {
        let mut request = Request::builder().uri(path).header(header::HOST, "neap");
        if method != Method::GET {
            request = request.header(IDEMPOTENCY_KEY, uuid::Uuid::new_v4().simple().to_string());
        }
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        }
        request.method(method).body(Full::from(body)).context("the token has characters that no token has")
    }

    /// A coordinator that is frozen or cut off takes a request, and never answers.
    async fn leader_other_than(&self, waited_for: usize) -> usize {
        let until_leading = async |at: usize| loop {
            sleep(RIVAL_CHECK).await;
            if at != waited_for
                && let Ok(request) = self.request(Method::GET, "/v1/status", Vec::new())
                && let Ok(Ok(response)) =
                    timeout(4 * RIVAL_CHECK, ask(&self.endpoints[at], request, Reading::Whole)).await
                && parse::<Status>(&response.map(|body| body.start)).is_ok_and(|status| status.leading)
            {
                return at;
            }
        };
        select_all((0..self.endpoints.len()).map(|at| Box::pin(until_leading(at)))).await.0
    }
}

fn error_body(response: &Response<Body>) -> ErrorBody {
    let not_neap = |_| format!("the server answered {}; is it neap?", response.status());
    serde_json::from_slice(&response.body().start)
        .unwrap_or_else(|error| ErrorBody { error: not_neap(error), problems: Vec::new() })
}

pub fn parse<T: DeserializeOwned>(response: &Response<Bytes>) -> Result<T> {
    serde_json::from_slice(response.body()).context(UNREADABLE)
}

/// A user's text as one segment of a path.
pub fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
