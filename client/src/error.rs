//! The ways in which a request fails.

use hyper::StatusCode;
use neap_protocol::api::{ErrorBody, ErrorCode};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No coordinator could be reached, trusted, or got to answer.
    #[error("{0}")]
    Unreachable(String),
    /// The coordinator answered with an error. Match on `code`, since `message` is for people.
    #[error("{message}")]
    Api { code: ErrorCode, message: String },
    #[error("cannot read the coordinator's answer; is it the same version of neap?")]
    BadReply(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("the token has characters that no token has")]
    BadToken(#[source] hyper::http::Error),
}

impl Error {
    /// Returns the API's error code, if the coordinator answered with an error.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Api { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub(crate) fn bad_reply(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::BadReply(cause.into())
    }
}

/// Returns the code and message of an error reply. If it has no code that this release knows, its status decides.
pub(crate) fn read_failure(status: StatusCode, body: &[u8]) -> (ErrorCode, String) {
    let general = ErrorCode::for_status(status.as_u16());
    match serde_json::from_slice(body) {
        Ok(ErrorBody { error, code, .. }) => (code.unwrap_or(general), error),
        Err(_) => (general, format!("the server answered {status}; is it neap?")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_or_missing_code_falls_back_on_the_status() {
        for (body, code) in [
            (r#"{"error": "no", "code": "job-archived"}"#, ErrorCode::JobArchived),
            (r#"{"code": "from-a-later-release", "error": "no"}"#, ErrorCode::Conflict),
            (r#"{"code": {"of": ["a proxy"]}, "error": "no"}"#, ErrorCode::Conflict),
            (r#"{"error": "no"}"#, ErrorCode::Conflict),
        ] {
            assert_eq!(read_failure(StatusCode::CONFLICT, body.as_bytes()), (code, "no".to_owned()), "{body}");
        }
        let (code, message) = read_failure(StatusCode::TOO_MANY_REQUESTS, b"<html>");
        assert_eq!(code, ErrorCode::RateLimited);
        assert_eq!(message, "the server answered 429 Too Many Requests; is it neap?");
    }
}
