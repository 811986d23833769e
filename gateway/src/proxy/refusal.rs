//! The gateway's own error replies, in OpenAI's format.

use std::time::Duration;

use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use neap_spec::units::{format_duration, format_size};
use serde_json::{Value, json};

use super::bodies::{Reply, json_reply};
use super::exchange::MAX_FAILURES;

const RETRY_AFTER: HeaderValue = HeaderValue::from_static("5");

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "there is no model {0:?}; GET /v1/models lists them. Paths start with /MODEL, or for OpenAI's clients with /v1"
    )]
    UnknownModel(String),
    #[error("there is no such response; send the id that the gateway gave it")]
    UnknownResponse,
    #[error("the token is missing or wrong, or not for this model; send `Authorization: Bearer TOKEN`")]
    BadToken,
    #[error(
        "only the inference routes of {0} are open to others; send its owner's token, or ask them to open this path with \
         `neap update {0} --expose PATH`"
    )]
    NotExposed(String),
    #[error(
        "this path is closed until {0} shows whether it is a model server, by its answer to GET /v1/models ({1}); try \
         again, or ask its owner to open the path with `neap update {0} --expose PATH`"
    )]
    ListingUnknown(String, String),
    #[error("the path has a `..` segment; send it resolved")]
    ParentSegment,
    #[error("this path does not take that method")]
    Method,
    #[error("the request names no model; give `model` as a string in its JSON, or send it to /MODEL/v1/...")]
    NoModel,
    #[error("the body is not a JSON object with a string for `model` ({0}); mend it, or send it to /MODEL/v1/...")]
    Malformed(String),
    #[error("`model` must be in the body's first {}; move it up, or send the request to /MODEL/v1/...", format_size(*.0))]
    ModelTooLate(u64),
    #[error("`model` did not come within {} (client_timeout); move it up, or send the request to /MODEL/v1/...", format_duration(*.0))]
    ModelTooSlow(Duration),
    #[error("the body is over the gateway's max_body of {}; send less", format_size(*.0))]
    TooLarge(u64),
    #[error("nothing of the body came for {} (client_timeout); send it without pauses", format_duration(*.0))]
    Stalled(Duration),
    #[error("the body broke off or is badly chunked; send it again")]
    BrokenBody,
    #[error("no replica of {0} was ready within {wait} (--max-wait); try again, or see `neap show {0}`", wait = format_duration(*.1))]
    NoReplica(String, Duration),
    #[error("{0} has been updated, and no replica is left of the version that began the reply")]
    VersionGone(String),
    #[error("{0} is paused; its owner can `neap resume {0}`")]
    Paused(String),
    #[error("no replica of {0} is ready, and {1} requests are waiting already (queue_length); try again later")]
    QueueFull(String, u32),
    #[error("the gateway holds too many large requests; try again, or send this one to /MODEL/v1/...")]
    LookaheadFull,
    #[error("the gateway has not yet heard from a coordinator; try again later")]
    NoRoutes,
    #[error("a replica of {0} took the request and did not answer ({1}); see `neap logs {0}`")]
    Unanswered(String, String),
    #[error(
        "replicas of {0} failed on this request {MAX_FAILURES} times ({1}), so it may be the cause; see `neap logs {0}`"
    )]
    KeepsFailing(String, String),
    #[error("this reply is incomplete, so send the request again: {0}")]
    Cut(String),
    #[error("{0:?} could mean the model {jobs}; send the request to /MODEL/v1/... to choose", jobs = .1.join(" or "))]
    AmbiguousModel(String, Vec<String>),
    #[error("the owner of {0} limits your requests under way to {1} (--caller-limit); wait for one to end")]
    CallerLimit(String, u32),
}

impl Refusal {
    pub fn unknown_model(name: &str) -> Self {
        Self::UnknownModel(name.chars().take(200).collect())
    }

    pub fn status_and_error(&self) -> (StatusCode, Value) {
        let (status, code) = match self {
            Self::UnknownModel(_) => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::UnknownResponse => (StatusCode::NOT_FOUND, "response_not_found"),
            Self::BadToken => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::NotExposed(_) => (StatusCode::FORBIDDEN, "path_not_exposed"),
            Self::ListingUnknown(..) => (StatusCode::SERVICE_UNAVAILABLE, "path_not_exposed"),
            Self::ParentSegment => (StatusCode::BAD_REQUEST, "invalid_path"),
            Self::Method => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::NoModel => (StatusCode::BAD_REQUEST, "missing_model"),
            Self::Malformed(_) | Self::BrokenBody => (StatusCode::BAD_REQUEST, "invalid_body"),
            Self::ModelTooLate(_) | Self::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::Stalled(_) | Self::ModelTooSlow(_) => (StatusCode::REQUEST_TIMEOUT, "body_timeout"),
            Self::NoReplica(..) | Self::Paused(_) => (StatusCode::SERVICE_UNAVAILABLE, "no_replica"),
            Self::QueueFull(..) => (StatusCode::SERVICE_UNAVAILABLE, "queue_full"),
            Self::LookaheadFull | Self::NoRoutes => (StatusCode::SERVICE_UNAVAILABLE, "gateway_unavailable"),
            Self::Unanswered(..) | Self::KeepsFailing(..) => (StatusCode::BAD_GATEWAY, "replica_failed"),
            Self::Cut(_) | Self::VersionGone(_) => (StatusCode::BAD_GATEWAY, "reply_cut"),
            Self::AmbiguousModel(..) => (StatusCode::BAD_REQUEST, "ambiguous_model"),
            Self::CallerLimit(..) => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
        };
        let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        (status, json!({"message": self.to_string(), "type": kind, "param": null, "code": code}))
    }

    pub fn into_response(self) -> Response<Reply> {
        let (status, error) = self.status_and_error();
        let mut response = json_reply(&json!({"error": error}));
        *response.status_mut() = status;
        response.headers_mut().extend(match status {
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, RETRY_AFTER)),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            // OpenAI's and Anthropic's clients would send it twice more, to six more replicas.
            _ if matches!(self, Self::KeepsFailing(..)) => {
                Some((HeaderName::from_static("x-should-retry"), HeaderValue::from_static("false")))
            }
            _ => None,
        });
        response
    }
}
