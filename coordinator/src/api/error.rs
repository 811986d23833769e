//! Every failure is a status and `{"error": TEXT}`.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use neap_protocol::api::ErrorBody;
use neap_scheduler::Refusal;

use crate::engine::Failure;
use crate::platform::Trouble;

#[derive(Clone)]
pub struct ApiError {
    pub status: StatusCode,
    pub body: ErrorBody,
    /// Set by a standby.
    pub leader: Option<String>,
}

pub type ApiResult<T> = Result<Json<T>, ApiError>;

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, body: ErrorBody { error: message.into(), problems: Vec::new() }, leader: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::Invalid(_) => StatusCode::BAD_REQUEST,
            Refusal::Unknown(_) => StatusCode::NOT_FOUND,
            Refusal::Forgotten(_) => StatusCode::PRECONDITION_REQUIRED,
            Refusal::Forbidden(_) => StatusCode::FORBIDDEN,
            Refusal::Conflict(_) | Refusal::Retired(_) => StatusCode::CONFLICT,
        };
        Self::new(status, refusal.to_string())
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => refusal.into(),
            Failure::Standby(leader) => {
                let message = format!("this coordinator is a standby for {leader}; list every coordinator in NEAP_URL");
                Self { leader: Some(leader), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, message) }
            }
            Failure::Full(problem) => Self::new(
                StatusCode::INSUFFICIENT_STORAGE,
                format!("{problem}, so nothing can change until an administrator makes some. Running jobs go on"),
            ),
            Failure::Stalled => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the coordinator cannot write its journal; check that most NATS servers run, and that their disks \
                 are not full",
            ),
        }
    }
}

impl From<Trouble> for ApiError {
    fn from(trouble: Trouble) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot read the archive ({trouble}); check NATS"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        // `Retry-After` tells a client that nothing was changed.
        let is_early = self.leader.is_some() || self.status == StatusCode::TOO_MANY_REQUESTS;
        let retry = is_early.then_some([(header::RETRY_AFTER, "1")]);
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.status, retry, challenge, Extension(self.clone()), Json(self.body)).into_response()
    }
}

/// Gives axum's own refusals the same form.
pub async fn as_json(response: Response) -> Response {
    let status = response.status();
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if !status.is_client_error() || is_json {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let message = match status {
        StatusCode::NOT_FOUND => "there is no such route; /openapi.json lists them".to_owned(),
        StatusCode::METHOD_NOT_ALLOWED => "this route takes another method; /openapi.json lists them".to_owned(),
        _ => String::from_utf8_lossy(&text).into_owned(),
    };
    ApiError::new(status, message).into_response()
}
