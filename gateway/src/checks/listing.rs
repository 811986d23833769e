//! Finds out whether a replica is a model server, and its names, by asking it for `/v1/models`.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::header::{CONTENT_TYPE, LOCATION};
use hyper::{Method, StatusCode};
use neap_protocol::routes::MAX_LISTED_NAME_BYTES;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::own_request;
use crate::dialer::Dialer;
use crate::table::{Connection, Replica};

/// How long an answer other than a list is cached. A server may add its routes after it has begun to listen.
const RECHECK_AFTER: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LIST_BYTES: usize = 1 << 20;

type Names = Arc<BTreeSet<String>>;

#[derive(Clone, Debug, PartialEq)]
pub enum Listing {
    Models,
    NoModels,
    /// The replica gave no usable answer, for this reason.
    Unknown(String),
}

/// One replica's last answer.
#[derive(Default)]
pub struct LastListing {
    /// Requests that come while the replica is being asked wait for that answer.
    answer: tokio::sync::Mutex<Option<(Listing, Instant)>>,
    names: Mutex<Option<(Names, Instant)>>,
    /// Notified when the names may have changed.
    pub is_due: Notify,
}

impl LastListing {
    fn lock(&self) -> MutexGuard<'_, Option<(Names, Instant)>> {
        self.names.lock().expect("a panic ends the process")
    }

    /// The names, and when they were asked for.
    pub fn names(&self) -> Option<(Names, Instant)> {
        self.lock().clone()
    }

    pub fn has(&self, name: &str) -> bool {
        self.lock().as_ref().is_some_and(|(names, _)| names.contains(name))
    }
}

impl Replica {
    /// Whether it is a model server. Returns an error only if it cannot be reached.
    pub async fn listing(&self, dialer: &Dialer) -> io::Result<Listing> {
        let mut last = self.listing.answer.lock().await;
        if let Some((listing, at)) = &*last
            && (*listing == Listing::Models || at.elapsed() < RECHECK_AFTER)
        {
            return Ok(listing.clone());
        }
        Ok(last.insert((self.list_names(dialer).await?, Instant::now())).0.clone())
    }

    /// Asks it, and keeps the names.
    pub(super) async fn list_names(&self, dialer: &Dialer) -> io::Result<Listing> {
        let (asked_at, asking) = (Instant::now(), ask(self, self.connect(dialer).await?));
        Ok(match timeout(TIMEOUT, asking).await.unwrap_or(Err("it did not answer".to_owned())) {
            Ok(names) => {
                let listing = if names.is_some() { Listing::Models } else { Listing::NoModels };
                *self.listing.lock() = Some((names.unwrap_or_default().into(), asked_at));
                listing
            }
            Err(why) => Listing::Unknown(why),
        })
    }
}

/// Returns `None` if the replica is no model server.
async fn ask(replica: &Replica, mut connection: Connection) -> Result<Option<BTreeSet<String>>, String> {
    let response = connection.sender.send_request(own_request(replica, Method::GET, "/v1/models", Bytes::new())).await;
    let (head, body) = response.map_err(|error| error.to_string())?.into_parts();
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let lists = match head.status {
        // vLLM's own API key guards this route, and leaves its administration open.
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => true,
        status if status.is_redirection() => header(LOCATION).ends_with("/v1/models/"),
        status if status.is_success() => match Limited::new(body, MAX_LIST_BYTES).collect().await {
            Ok(body) => return Ok(names_in(&body.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => header(CONTENT_TYPE).contains("json"),
            Err(error) => return Err(error.to_string()),
        },
        status if matches!(status.as_u16(), 408 | 425 | 429 | 500 | 502..) => {
            return Err(format!("it answered {status}"));
        }
        _ => false,
    };
    Ok(lists.then(BTreeSet::new))
}

/// An empty list counts, since a server with no model loaded still has its administrative routes.
fn names_in(body: &[u8]) -> Option<BTreeSet<String>> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let is_list = body.is_array() || body["object"] == "list" || body["data"].is_array() || body["models"].is_array();
    let is_name = |name: &&str| (1..=MAX_LISTED_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
    let models = body["data"].as_array().into_iter().flatten();
    // llama.cpp has its further names in `aliases`.
    let names = models.flat_map(|model| model["aliases"].as_array().into_iter().flatten().chain([&model["id"]]));
    is_list.then(|| names.filter_map(Value::as_str).filter(is_name).map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::names_in;

    #[test]
    fn a_list_of_models_is_told_from_an_applications_answer_to_any_path() {
        for list in [r#"{"data": [{"id": "m"}]}"#, r#"{"object": "list", "data": null}"#, r#"{"models": []}"#, "[]"] {
            assert!(names_in(list.as_bytes()).is_some(), "{list}");
        }
        for other in ["<html>", "", "{}", r#"{"data": "hello"}"#, "7"] {
            assert!(names_in(other.as_bytes()).is_none(), "{other}");
        }
    }

    #[test]
    fn only_printable_names_are_taken() {
        let list = r#"{"data": [{"id": "Lab/M:q4", "aliases": ["m", 7]}, {"id": "\u001b[2J"}, {"id": ""}, 7]}"#;
        assert!(names_in(list.as_bytes()).unwrap().iter().eq(["Lab/M:q4", "m"]));
    }
}
