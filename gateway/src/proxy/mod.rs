//! Serves a request: finds its model, decides whether the caller may use it, and sends it on.
//!
//! Inference goes through an `exchange`, which can turn to another replica. Anything else is `forward`ed once.

mod bodies;
mod cors;
mod exchange;
mod exposure;
mod forward;
mod headers;
mod lookahead;
mod models;
mod refusal;
mod responses;
mod search;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

pub use bodies::Upload;
use bodies::{Reply, json_reply};
use exchange::Exchange;
pub use headers::is_event_stream;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
pub use lookahead::Budgets;
use percent_encoding::percent_decode_str;
use refusal::Refusal;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::secrets::Token;
use crate::server::Client;
use crate::table::{Model, Table};
use crate::usage::{Call, Caller};

/// How long a request waits for the routes of a gateway that has just started.
const ROUTES_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn handle(client: Arc<Client>, request: Request<Incoming>) -> Result<Response<Reply>, Infallible> {
    let gateway = &client.gateway;
    if !gateway.table.is_complete() && request.uri().path() != "/health" {
        Box::pin(wait_for_routes(&gateway.table)).await;
    }
    let token = gateway.secrets().authenticate(request.headers(), &gateway.table);
    let is_from_page = request.headers().contains_key(header::ORIGIN);
    if is_from_page && let Some(answer) = cors::answer_preflight(gateway, &request) {
        return Ok(answer);
    }
    let mut reply = dispatch(&client, &token, request).await.unwrap_or_else(|refusal| {
        let reply = refusal.into_response();
        gateway.refusals.count(reply.status());
        reply
    });
    if is_from_page {
        cors::let_page_read(gateway, &token, &mut reply);
    }
    if gateway.stop.has_begun() {
        reply.headers_mut().entry(header::CONNECTION).or_insert(HeaderValue::from_static("close"));
    }
    Ok(reply)
}

async fn wait_for_routes(table: &Table) {
    let deadline = Instant::now() + ROUTES_TIMEOUT;
    while !table.is_complete() && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
}

async fn dispatch(client: &Arc<Client>, token: &Token, request: Request<Incoming>) -> Result<Response<Reply>, Refusal> {
    let (gateway, (mut head, body)) = (&*client.gateway, request.into_parts());
    let path = head.uri.path().strip_prefix('/').filter(|_| head.method != Method::CONNECT).ok_or(Refusal::Method)?;
    if has_parent_segment(path) {
        return Err(Refusal::ParentSegment);
    }
    let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    let is_read = matches!(head.method, Method::GET | Method::HEAD);
    let mut upload = Box::new(Upload::new(body, &gateway.config)?);
    let (model, is_by_name) = match (first, rest) {
        _ if !gateway.table.is_complete() => return Err(Refusal::NoRoutes),
        ("health", "") if is_read => return Ok(json_reply(&json!({"status": "ok"}))),
        ("v1", "/models" | "/models/") if is_read => return models::list(gateway, token),
        ("v1", _) if is_read && rest.starts_with("/models/") => {
            return models::describe(gateway, token, &rest["/models/".len()..]);
        }
        ("v1", _) => (Box::pin(models::of_request(gateway, token, &head, &mut upload)).await?, false),
        _ => {
            let model = models::authorize(first, token, gateway.table.by_job_name(first))?;
            head.uri = origin_form(rest, head.uri.query());
            (model, true)
        }
    };
    if !is_by_name {
        head.uri = origin_form(head.uri.path(), head.uri.query());
    }
    let reply = serve(client, token, &model, is_by_name, head, upload).await.unwrap_or_else(Refusal::into_response);
    model.replies.count(reply.status());
    Ok(reply)
}

/// `is_by_name` if the path began with the model's name, which `head` no longer has.
async fn serve(
    client: &Arc<Client>,
    token: &Token,
    model: &Arc<Model>,
    is_by_name: bool,
    mut head: Parts,
    mut upload: Box<Upload>,
) -> Result<Response<Reply>, Refusal> {
    let (gateway, caller) = (&*client.gateway, Caller::of(client, token));
    let has_token = !matches!(caller, Caller::Anonymous(_));
    let call = Call::begin(client, model, caller).map_err(|limit| Refusal::CallerLimit(model.name.clone(), limit))?;
    let home = responses::untag_path(&mut head.uri);
    let (path, is_post) = (head.uri.path(), head.method == Method::POST);
    let is_restricted =
        !token.has_full_access(model) && !model.route(|route| exposure::is_exposed(&route.exposed, path));
    let is_inference = (is_restricted || is_post || home.is_some()) && exposure::is_inference(&head.method, path);
    if is_restricted && is_inference {
        exposure::remove_overrides(&mut head.headers);
    }
    let is_generation = is_inference && is_post;
    // An application's own /generate or /score may not be safe to repeat.
    let is_repeatable = (is_generation || is_inference && home.is_some())
        && model.route(|route| !route.is_verbatim && (path.starts_with("/v1/") || !route.listed.is_empty()));
    let routing =
        forward::Routing { home, is_generation, is_forbidden_on_model_servers: is_restricted && !is_inference };

    let prefix = model.prefix.as_ref().filter(|_| is_by_name);
    headers::prepare_request(&mut head.headers, client, prefix);
    head.version = Version::HTTP_11;
    // A copy, since a clone would keep the whole buffer that the head was read into.
    let host = HeaderValue::from_bytes(head.headers[header::HOST].as_bytes()).expect("it was a header's value");
    let body = match is_repeatable {
        true => Box::pin(lookahead::read_whole(gateway, has_token, &mut upload)).await?,
        false => None,
    };
    let mut reply = match body {
        Some(body) => Box::pin(Exchange::new(call, head, body, home).run()).await?,
        None => forward::forward(call, routing, Request::from_parts(head, upload)).await?,
    };
    *reply.version_mut() = Version::HTTP_11;
    headers::prepare_reply(reply.headers_mut(), &host, prefix);
    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        headers::ask_for_websocket(reply.headers_mut());
    }
    Ok(reply)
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
