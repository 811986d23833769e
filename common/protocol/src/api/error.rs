//! The body of every error reply, and the error codes.

use neap_spec::problem::Problem;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    /// The cause and the remedy, for people. Its wording may change.
    pub error: String,
    /// The kind of error, for programs. If it is missing or you do not know it, go by the HTTP status.
    #[serde(default, deserialize_with = "known_code")]
    #[schemars(with = "ErrorCode", !default)]
    pub code: Option<ErrorCode>,
    /// For `invalid-policy`, each problem with its line.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
}

impl ErrorBody {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { error: message.into(), code: Some(code), problems: Vec::new() }
    }
}

fn known_code<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ErrorCode>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Code {
        Known(ErrorCode),
        Unknown(IgnoredAny),
    }
    Code::deserialize(deserializer).map(|code| if let Code::Known(code) = code { Some(code) } else { None })
}

macro_rules! error_codes {
    ($($status:literal $variant:ident $word:literal $meaning:literal)*) => {
        neap_spec::words!(
            /// The kind of an error. A code keeps its meaning and its HTTP status. Later releases may add codes.
            ErrorCode { $($variant = $word),* }
        );

        impl ErrorCode {
            pub fn status(self) -> u16 {
                match self { $(Self::$variant => $status),* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning),* }
            }
        }
    };
}

// Where codes share a status, the most general one comes first: see `for_status`.
error_codes! {
    400 InvalidRequest "invalid-request" "The request is malformed."
    400 InvalidPolicy "invalid-policy" "The policy file has the listed `problems`."
    401 Unauthenticated "unauthenticated" "The token is missing, wrong, revoked, or only for models."
    401 TokenExpired "token-expired" "The token has expired."
    403 Forbidden "forbidden" "The caller may not do this."
    404 NotFound "not-found" "There is no such job, task, node, gateway, name or token."
    404 NoSuchRoute "no-such-route" "There is no such route."
    405 MethodNotAllowed "method-not-allowed" "The route takes another method."
    408 RequestTimeout "request-timeout" "The body did not arrive in time."
    409 Conflict "conflict" "The policy, the hardware or the job's state does not allow it."
    409 JobArchived "job-archived" "The job has been archived, or was lost in a restore, so it cannot be changed."
    410 OutputGone "output-gone" "The output has been cleaned up, or its node was lost."
    413 TooLarge "too-large" "The body is too large."
    428 VariablesForgotten "variables-forgotten" "A rerun needs the caller's variables."
    429 RateLimited "rate-limited" "The caller is over a limit on requests or connections. Nothing was changed."
    500 Internal "internal" "The coordinator has a fault, or is configured wrongly."
    502 NodeFailed "node-failed" "The task's node answered with an error."
    502 NatsFailed "nats-failed" "NATS could not be asked about keys. A recorded change of keys stands, and is retried."
    503 JournalUnavailable "journal-unavailable" "The journal could not be written. A change may have been made."
    503 ArchiveUnavailable "archive-unavailable" "The archive could not be read."
    503 Standby "standby" "This coordinator is not the leader. Nothing was changed."
    504 NodeUnreachable "node-unreachable" "The task's node does not answer."
    507 StorageFull "storage-full" "NATS's disk is full. Nothing was changed."
}

impl ErrorCode {
    /// Returns the most general code for an HTTP status, for a reply that has no known code.
    pub fn for_status(status: u16) -> Self {
        let otherwise = if status < 500 { Self::InvalidRequest } else { Self::Internal };
        Self::ALL.into_iter().find(|code| code.status() == status).unwrap_or(otherwise)
    }
}
