//! Bodies of requests and replies, as types, so that a handler's signature describes them.

use std::marker::PhantomData;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use neap_files::text_file;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::error::ApiError;
use super::middleware::WholeBody;

/// A reply that is complete within this size and time is sent in one piece.
const MAX_BUFFERED_BYTES: usize = 256 << 10;
const MAX_BUFFERING_TIME: Duration = Duration::from_secs(10);

/// A JSON request body. The content type is ignored, since `curl -d` sends the wrong one.
pub struct JsonBody<T>(pub T);

/// A JSON request body, or the default value if the body is empty.
pub struct OptionalJsonBody<T>(pub T);

/// The bytes of a request or reply, with the media type `K`.
pub struct Raw<K>(pub Bytes, PhantomData<K>);

/// A reply that may be too long to hold in memory, so it is produced as the client reads it.
pub struct Streamed<K>(Body, PhantomData<K>);

pub trait Kind {
    const MEDIA_TYPE: &str;
}

macro_rules! kinds {
    ($($name:ident = $media_type:expr),*) => {$(
        pub struct $name;

        impl Kind for $name {
            const MEDIA_TYPE: &str = $media_type;
        }
    )*};
}

kinds!(
    Binary = "application/octet-stream",
    Json = "application/json",
    Text = "text/plain; charset=utf-8",
    Metrics = neap_service::metrics::CONTENT_TYPE
);

impl<K> Raw<K> {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into(), PhantomData)
    }
}

impl<K> Streamed<K> {
    /// Buffers the start of the reply, so that an early failure still gets an error status. A later failure can only
    /// break the connection before the last chunk.
    pub async fn new(pieces: impl Stream<Item = Result<Bytes, ApiError>> + Send + 'static) -> Result<Self, ApiError> {
        let (mut pieces, mut start, deadline) = (pieces.boxed(), Vec::new(), Instant::now() + MAX_BUFFERING_TIME);
        while start.iter().map(Bytes::len).sum::<usize>() < MAX_BUFFERED_BYTES
            && let Ok(piece) = timeout_at(deadline, pieces.try_next()).await
        {
            match piece? {
                Some(piece) => start.push(piece),
                None => return Ok(Self(start.concat().into(), PhantomData)),
            }
        }
        let rest = pieces.map_err(|ApiError { message, .. }| {
            tracing::warn!("broke off a reply: {message}");
            message
        });
        Ok(Self(Body::from_stream(stream::iter(start).map(Ok).chain(rest)), PhantomData))
    }
}

fn whole(request: &Request) -> Bytes {
    request.extensions().get::<WholeBody>().map(|body| body.0.clone()).unwrap_or_default()
}

fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    let text = text_file::decode(body).map_err(ApiError::invalid)?;
    serde_json::from_str(&text).map_err(|error| {
        let remedy = if error.is_data() { "; /openapi.json describes the fields" } else { "" };
        ApiError::invalid(format!("the request's JSON is not valid: {error}{remedy}"))
    })
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        parse_json(&whole(&request)).map(Self)
    }
}

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for OptionalJsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let body = whole(&request);
        if body.is_empty() { Ok(Self(T::default())) } else { parse_json(&body).map(Self) }
    }
}

impl<S: Sync, K> FromRequest<S> for Raw<K> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        Ok(Self::new(whole(&request)))
    }
}

impl<K: Kind> IntoResponse for Raw<K> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, K::MEDIA_TYPE)], self.0).into_response()
    }
}

impl<K: Kind> IntoResponse for Streamed<K> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, K::MEDIA_TYPE)], self.0).into_response()
    }
}
