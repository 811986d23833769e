//! Lets a page from any origin call a model, if it sends a token.
//!
//! A page without one learns nothing, so that a visit to a web site does not expose the public models of an intranet.

use http_body_util::{Either, Full};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::bodies::Reply;
use super::exposure;
use crate::Gateway;
use crate::secrets::{KEY_HEADERS, Token};

const ANY: HeaderValue = HeaderValue::from_static("*");
/// The longest that Chromium keeps an answer.
const MAX_AGE: HeaderValue = HeaderValue::from_static("7200");

/// Answers a browser that asks whether it may send a token.
pub fn answer_preflight<B>(gateway: &Gateway, request: &Request<B>) -> Option<Response<Reply>> {
    let method = request.headers().get(header::ACCESS_CONTROL_REQUEST_METHOD)?;
    let names = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS)?;
    let is_token = |name: &str| {
        KEY_HEADERS.iter().chain([&header::AUTHORIZATION]).any(|each| name.trim().eq_ignore_ascii_case(each.as_str()))
    };
    let path = request.uri().path().strip_prefix('/')?;
    let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    // A public application takes any token, and may rely on its own answer to keep other sites out.
    let is_applications = gateway.table.by_job_name(first).is_ok_and(|model| model.is_public())
        && !(rest.starts_with("/v1/") && exposure::is_inference(&Method::OPTIONS, rest));
    if request.method() != Method::OPTIONS || !names.to_str().ok()?.split(',').any(is_token) || is_applications {
        return None;
    }
    let mut answer = Response::new(Either::Left(Full::default()));
    *answer.status_mut() = StatusCode::NO_CONTENT;
    answer.headers_mut().extend([
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, ANY),
        (header::ACCESS_CONTROL_ALLOW_METHODS, method.clone()),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone()),
        (header::ACCESS_CONTROL_MAX_AGE, MAX_AGE),
    ]);
    Some(answer)
}

/// A page may also read that its token is wrong. What a server allows by itself stands.
pub fn let_page_read(gateway: &Gateway, token: &Token, reply: &mut Response<Reply>) {
    if reply.status() == StatusCode::UNAUTHORIZED || token.is_valid(&gateway.table) {
        reply.headers_mut().entry(header::ACCESS_CONTROL_ALLOW_ORIGIN).or_insert(ANY);
        reply.headers_mut().entry(header::ACCESS_CONTROL_EXPOSE_HEADERS).or_insert(ANY);
    }
}
