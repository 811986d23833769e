//! The `Idempotency-Key` header, which makes a change to a job safe to repeat.

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use neap_common::api::IDEMPOTENCY_KEY;

use super::caller::Caller;
use super::error::ApiError;

const LONGEST_KEY: usize = 128;

#[derive(Clone, Debug)]
pub struct Key {
    pub text: String,
    /// A checksum of the request, so that a key cannot pass one request off as another.
    pub request: u32,
}

pub async fn note_key(request: Request, next: Next) -> Result<Response, Response> {
    let Some(key) = request.headers().get(IDEMPOTENCY_KEY) else { return Ok(next.run(request).await) };
    let advice =
        || ApiError::invalid(format!("Idempotency-Key must be 1 to {LONGEST_KEY} ASCII characters")).into_response();
    let text = key.to_str().ok().filter(|key| (1..=LONGEST_KEY).contains(&key.len())).ok_or_else(advice)?.to_owned();
    let (mut head, body) = request.into_parts();
    let body =
        Bytes::from_request(Request::from_parts(head.clone(), body), &()).await.map_err(IntoResponse::into_response)?;
    let request = crc32fast::hash(&[head.uri.to_string().as_bytes(), &body].concat());
    if let Some(caller) = head.extensions.get_mut::<Caller>() {
        caller.key = Some(Key { text, request });
    }
    Ok(next.run(Request::from_parts(head, Body::from(body))).await)
}
