//! Turns every failure into an error reply, whose code decides its HTTP status.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use neap_protocol::api::{ErrorBody, ErrorCode};
use neap_scheduler::Refusal;
use neap_spec::problem::Problem;

use crate::engine::Failure;
use crate::platform::StorageError;

#[derive(Clone)]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    pub problems: Vec<Problem>,
    /// The address of the leader, if this coordinator is a standby.
    pub leader: Option<String>,
}

pub type ApiResult<T> = Result<Json<T>, ApiError>;

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), problems: Vec::new(), leader: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.code.status()).expect("every code has a valid status")
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Invalid(_) => ErrorCode::InvalidRequest,
            Refusal::Unknown(_) => ErrorCode::NotFound,
            Refusal::Forgotten(_) => ErrorCode::VariablesForgotten,
            Refusal::Forbidden(_) => ErrorCode::Forbidden,
            Refusal::Conflict(_) => ErrorCode::Conflict,
            Refusal::Retired(_) => ErrorCode::JobArchived,
        };
        Self::new(code, refusal.to_string())
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => refusal.into(),
            Failure::Standby(leader) => {
                let message = format!("this coordinator is a standby for {leader}; list every coordinator in NEAP_URL");
                Self { leader: Some(leader), ..Self::new(ErrorCode::Standby, message) }
            }
            Failure::Full(problem) => Self::new(
                ErrorCode::StorageFull,
                format!("{problem}, so nothing can change until an administrator makes some. Running jobs go on"),
            ),
            Failure::Stalled => Self::new(
                ErrorCode::JournalUnavailable,
                "the coordinator cannot write its journal; check that most NATS servers run, and that their disks \
                 are not full",
            ),
        }
    }
}

impl From<StorageError> for ApiError {
    fn from(error: StorageError) -> Self {
        Self::new(ErrorCode::ArchiveUnavailable, format!("cannot read the archive ({error}); check NATS"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        // `Retry-After` tells a client that nothing was changed.
        let retry =
            matches!(self.code, ErrorCode::Standby | ErrorCode::RateLimited).then_some([(header::RETRY_AFTER, "1")]);
        let challenge = (self.status() == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        let body = ErrorBody { problems: self.problems.clone(), ..ErrorBody::new(self.code, &self.message) };
        (self.status(), retry, challenge, Extension(self), Json(body)).into_response()
    }
}

/// Rewrites axum's own plain-text errors in the same form.
pub async fn as_json(response: Response) -> Response {
    let status = response.status();
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if !status.is_client_error() || is_json {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let (code, message) = match status {
        StatusCode::NOT_FOUND => (ErrorCode::NoSuchRoute, "there is no such route; /openapi.json lists them".into()),
        StatusCode::METHOD_NOT_ALLOWED => {
            (ErrorCode::MethodNotAllowed, "this route takes another method; /openapi.json lists them".into())
        }
        _ => (ErrorCode::for_status(status.as_u16()), String::from_utf8_lossy(&text)),
    };
    ApiError::new(code, message).into_response()
}
