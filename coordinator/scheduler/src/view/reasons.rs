//! The pieces from which `why` builds its reasons.

use neap_protocol::api::Reason;
use neap_spec::units::{Time, format_duration};

use crate::state::State;

pub fn wait_until(state: &State, time: Time) -> String {
    format_duration(std::time::Duration::from_secs(time.since(state.now()).as_secs_f64().ceil() as u64))
}

pub fn reason(code: &str, message: String) -> Reason {
    Reason { code: code.to_owned(), message, remedy: None, excess: None }
}

pub fn with_remedy(code: &str, message: String, remedy: impl Into<String>) -> Reason {
    Reason { remedy: Some(remedy.into()), ..reason(code, message) }
}

pub fn status(message: impl Into<String>) -> Reason {
    reason("status", message.into())
}
