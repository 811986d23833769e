//! Finds a request's model, and decides whether the caller may use it.

mod bodies;
mod exposure;
mod forward;
mod headers;
mod openai;
mod refusal;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

pub use bodies::Upload;
use bodies::{Reply, json_reply};
pub use exposure::is_exposed;
use hyper::body::Incoming;
use hyper::{Method, Request, Response, Uri};
pub use openai::MAX_TOTAL_LOOKAHEAD;
use percent_encoding::percent_decode_str;
use refusal::Refusal;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::Gateway;
use crate::secrets::Token;
use crate::server::Client;
use crate::table::{Missing, Model};

/// How long a request waits for the routes of a gateway that has just started.
const ROUTES_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn handle(client: Arc<Client>, request: Request<Incoming>) -> Result<Response<Reply>, Infallible> {
    let refuse = |refusal: Refusal| {
        let reply = refusal.into_response();
        client.gateway.refusals.count(reply.status());
        reply
    };
    Ok(dispatch(&client, request).await.unwrap_or_else(refuse))
}

async fn dispatch(client: &Arc<Client>, request: Request<Incoming>) -> Result<Response<Reply>, Refusal> {
    let (gateway, (mut head, body)) = (&*client.gateway, request.into_parts());
    let path = head.uri.path().strip_prefix('/').filter(|_| head.method != Method::CONNECT).ok_or(Refusal::Method)?;
    if has_parent_segment(path) {
        return Err(Refusal::ParentSegment);
    }
    let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    let token = gateway.secrets().authenticate(&head.headers);
    let (token, is_read) = (&token, matches!(head.method, Method::GET | Method::HEAD));
    let mut upload = Box::new(Upload::new(body, &gateway.config)?);
    let (model, is_by_name) = match (first, rest) {
        ("health", "") if is_read => {
            return gateway.table.all().map(|_| json_reply(&json!({"status": "ok"}))).ok_or(Refusal::NoRoutes);
        }
        ("v1", "/models" | "/models/") if is_read => return Box::pin(openai::list(gateway, token)).await,
        ("v1", _) if is_read && rest.starts_with("/models/") => {
            let model = gateway.authorize(&rest["/models/".len()..], token).await?;
            return Ok(json_reply(&openai::describe(&model)));
        }
        ("v1", _) => (Box::pin(openai::find_model(gateway, token, &head, &mut upload)).await?, false),
        _ => {
            let model = gateway.authorize(first, token).await?;
            head.uri = origin_form(rest, head.uri.query());
            (model, true)
        }
    };
    if !is_by_name {
        head.uri = origin_form(head.uri.path(), head.uri.query());
    }
    let is_restricted = !token.has_full_access(&model) && !model.exposes(head.uri.path());
    let is_inference = is_restricted && exposure::is_inference(&head.method, head.uri.path());
    if is_inference {
        exposure::remove_overrides(&mut head.headers);
    }
    let routing = forward::Routing { is_by_name, is_forbidden_on_model_servers: is_restricted && !is_inference };
    let reply = forward::forward(client, &model, routing, Request::from_parts(head, upload)).await;
    let reply = reply.unwrap_or_else(Refusal::into_response);
    model.replies.count(reply.status());
    Ok(reply)
}

impl Gateway {
    async fn authorize(&self, name: &str, token: &Token) -> Result<Arc<Model>, Refusal> {
        let found = self.wait_for_routes(|| match self.table.find(name) {
            Err(Missing::NoRoutesYet) => None,
            found => Some(found),
        });
        let model = found.await?.map_err(|_| Refusal::unknown_model(name))?;
        if token.may_use(&model) { Ok(model) } else { Err(Refusal::BadToken) }
    }

    async fn wait_for_routes<T>(&self, lookup: impl Fn() -> Option<T>) -> Result<T, Refusal> {
        let mut since = None;
        loop {
            match lookup() {
                Some(found) => return Ok(found),
                None if since.get_or_insert_with(Instant::now).elapsed() > ROUTES_TIMEOUT => {
                    return Err(Refusal::NoRoutes);
                }
                None => Box::pin(sleep(Duration::from_millis(20))).await,
            }
        }
    }
}

/// A replica may decode the path, take `\` for `/`, or drop what follows `;` in a segment, before it resolves `..`.
fn has_parent_segment(path: &str) -> bool {
    let decoded: std::borrow::Cow<[u8]> = percent_decode_str(path).into();
    decoded.split(|byte| b"/\\".contains(byte)).any(|segment| segment == b".." || segment.starts_with(b"..;"))
}

/// The target as a replica gets it: a path, even if the client sent a whole URL.
fn origin_form(path: &str, query: Option<&str>) -> Uri {
    let path = if path.is_empty() { "/" } else { path };
    let target = query.map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"));
    target.try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::has_parent_segment;

    #[test]
    fn every_spelling_of_a_parent_segment_is_found() {
        for path in ["a/../b", "a/..", "..", "a/%2e%2E/b", "a/.%2e", "a/..%2fb", "a/x%5c..%5cb", "a/..;x/b"] {
            assert!(has_parent_segment(path), "{path}");
        }
        for path in ["a/b..c", "a/..b", "a/.well-known", "a/./b", "a//b", "a/%zz"] {
            assert!(!has_parent_segment(path), "{path}");
        }
    }
}
