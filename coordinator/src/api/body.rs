//! Bodies of requests and replies, as types, so that a handler's signature describes them.

use std::marker::PhantomData;

use axum::extract::{FromRequest, Request};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use neap_common::text_file;
use serde::de::DeserializeOwned;

use super::error::ApiError;
use super::intake::WholeBody;

/// JSON, whatever its content type, since `curl -d` sends the wrong one.
pub struct Sent<T>(pub T);

/// The same, or the default for an empty body.
pub struct SentOrDefault<T>(pub T);

/// A request's or a reply's bytes, of a kind that `K` names.
pub struct Raw<K>(pub Bytes, PhantomData<K>);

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
    Text = "text/plain; charset=utf-8",
    Metrics = neap_common::metrics::CONTENT_TYPE
);

impl<K> Raw<K> {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into(), PhantomData)
    }
}

fn whole(request: &Request) -> Bytes {
    request.extensions().get::<WholeBody>().map(|body| body.0.clone()).unwrap_or_default()
}

fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    let text = text_file::decode(body).map_err(ApiError::invalid)?;
    serde_json::from_str(&text).map_err(|error| ApiError::invalid(format!("the request's JSON is not valid: {error}")))
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Sent<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        parse_json(&whole(&request)).map(Self)
    }
}

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for SentOrDefault<T> {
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
