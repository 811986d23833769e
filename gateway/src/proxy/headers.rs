//! Removes and adds headers as requests and replies pass through.

use hyper::HeaderMap;
use hyper::header::{self, Entry, HeaderName, HeaderValue};

use crate::secrets::KEY_HEADERS;
use crate::server::Client;

static NOT_FORWARDED: [HeaderName; 5] =
    [header::AUTHORIZATION, header::PROXY_AUTHORIZATION, header::EXPECT, header::TE, header::FORWARDED];
static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static FORWARDED_PREFIX: HeaderName = HeaderName::from_static("x-forwarded-prefix");

/// Only this upgrade is allowed. Another, such as to HTTP/2, would carry further requests past the gateway's checks.
pub fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// `prefix` is what has been taken off the path.
pub fn prepare_request(headers: &mut HeaderMap, client: &Client, prefix: Option<&HeaderValue>) {
    let is_websocket = is_websocket(headers);
    remove_hop_headers(headers);
    let is_not_forwarded = |name: &&HeaderName| NOT_FORWARDED.contains(name) || KEY_HEADERS.contains(name);
    while let Some(name) = headers.keys().find(is_not_forwarded).cloned() {
        headers.remove(name);
    }
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    if is_websocket {
        ask_for_websocket(headers);
    }
    headers.insert(&FORWARDED_FOR, client.address.clone());
    headers.insert(&FORWARDED_PROTO, HeaderValue::from_static(client.gateway.config.scheme()));
    match prefix {
        Some(prefix) => headers.insert(&FORWARDED_PREFIX, prefix.clone()),
        None => headers.remove(&FORWARDED_PREFIX),
    };
    // An HTTP/1.0 request may have no Host, which HTTP/1.1 requires.
    headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
}

pub fn prepare_reply(headers: &mut HeaderMap, host: &HeaderValue, prefix: Option<&HeaderValue>) {
    remove_hop_headers(headers);
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    if let Some((location, prefix)) = headers.get_mut(header::LOCATION).zip(prefix)
        && let Some(moved) = with_prefix(location, host, prefix)
    {
        *location = moved;
    }
}

pub fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

fn remove_hop_headers(headers: &mut HeaderMap) {
    if let Entry::Occupied(entry) = headers.entry(header::CONNECTION) {
        let listed: Vec<HeaderValue> = entry.remove_entry_mult().1.filter(|value| value != "keep-alive").collect();
        let names = listed.iter().filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(','));
        // Removing Transfer-Encoding would lose the body.
        let names = names.map(str::trim).filter(|name| !name.eq_ignore_ascii_case("transfer-encoding"));
        names.for_each(|name| _ = headers.remove(name));
    }
    headers.remove(&KEEP_ALIVE);
    headers.remove(header::UPGRADE);
}

/// Adds the model's prefix to a redirect, which would otherwise lead away from the model.
fn with_prefix(location: &HeaderValue, host: &HeaderValue, prefix: &HeaderValue) -> Option<HeaderValue> {
    let (location, host, prefix) = (location.to_str().ok()?, host.to_str().ok()?, prefix.to_str().ok()?);
    let after_host =
        ["http://", "https://"].iter().find_map(|scheme| location.strip_prefix(scheme)?.strip_prefix(host));
    let path = after_host.unwrap_or(location);
    let has_prefix = path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
    let origin = &location[..location.len() - path.len()];
    let needs_prefix = path.starts_with('/') && !path.starts_with("//") && !has_prefix;
    needs_prefix.then(|| format!("{origin}{prefix}{path}").try_into().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_replica_itself_gets_the_prefix() {
        let moved = |location| {
            let [location, host, prefix] = [location, "gw:80", "/m"].map(HeaderValue::from_static);
            with_prefix(&location, &host, &prefix)
        };
        for (from, to) in [("/docs", "/m/docs"), ("/model", "/m/model"), ("http://gw:80/a?b", "http://gw:80/m/a?b")] {
            assert_eq!(moved(from).unwrap(), to);
        }
        for location in ["docs", "/m/docs", "//other/a", "https://other/a", "http://gw:8080/a"] {
            assert_eq!(moved(location), None);
        }
    }
}
