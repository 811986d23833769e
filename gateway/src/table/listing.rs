//! Finds out whether a replica is a model server, by asking it for `/v1/models`.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::header::{CONTENT_TYPE, HOST, LOCATION, USER_AGENT};
use hyper::{Request, StatusCode};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::replica::Connection;

/// How long an answer other than a list is cached. A server may add its routes after it has begun to listen.
const RECHECK_AFTER: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LIST_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Listing {
    Models,
    NoModels,
    /// The replica gave no usable answer, for this reason.
    Unknown(String),
}

/// One replica's last answer. Requests that come while it is being asked wait for that answer.
#[derive(Default)]
pub struct LastListing(Mutex<Option<(Listing, Instant)>>);

impl LastListing {
    /// Returns an error only if `connect` fails.
    pub async fn get(
        &self,
        host: &str,
        connect: impl Future<Output = io::Result<Connection<Empty<Bytes>>>>,
    ) -> io::Result<Listing> {
        let mut last = self.0.lock().await;
        if let Some((listing, at)) = &*last
            && (*listing == Listing::Models || at.elapsed() < RECHECK_AFTER)
        {
            return Ok(listing.clone());
        }
        let answer = timeout(TIMEOUT, ask(connect.await?, host)).await.unwrap_or(Err("it did not answer".to_owned()));
        Ok(last.insert((answer.unwrap_or_else(Listing::Unknown), Instant::now())).0.clone())
    }
}

async fn ask(mut connection: Connection<Empty<Bytes>>, host: &str) -> Result<Listing, String> {
    let request = Request::get("/v1/models").header(HOST, host).header(USER_AGENT, "neap").body(Empty::new());
    let response = connection.sender.send_request(request.map_err(|error| error.to_string())?).await;
    let (head, body) = response.map_err(|error| error.to_string())?.into_parts();
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let lists = match head.status {
        // vLLM's own API key guards this route, and leaves its administration open.
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => true,
        status if status.is_redirection() => header(LOCATION).ends_with("/v1/models/"),
        status if status.is_success() => match Limited::new(body, MAX_LIST_BYTES).collect().await {
            Ok(body) => is_list(&body.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => header(CONTENT_TYPE).contains("json"),
            Err(error) => return Err(error.to_string()),
        },
        status if matches!(status.as_u16(), 408 | 425 | 429 | 500 | 502..) => {
            return Err(format!("it answered {status}"));
        }
        _ => false,
    };
    Ok(if lists { Listing::Models } else { Listing::NoModels })
}

/// An empty list counts, since a server with no model loaded still has its administrative routes.
fn is_list(body: &[u8]) -> bool {
    serde_json::from_slice::<Value>(body).is_ok_and(|body| {
        body.is_array() || body["object"] == "list" || body["data"].is_array() || body["models"].is_array()
    })
}

#[cfg(test)]
mod tests {
    use super::is_list;

    #[test]
    fn a_list_of_models_is_told_from_an_applications_answer_to_any_path() {
        for list in [r#"{"data": [{"id": "m"}]}"#, r#"{"object": "list", "data": null}"#, r#"{"models": []}"#, "[]"] {
            assert!(is_list(list.as_bytes()), "{list}");
        }
        for other in ["<html>", "", "{}", r#"{"data": "hello"}"#, "7"] {
            assert!(!is_list(other.as_bytes()), "{other}");
        }
    }
}
