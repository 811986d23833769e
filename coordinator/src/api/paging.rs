//! Listings in pages. The body stays a plain array, and a `Link` header leads to the next page.

use std::num::NonZeroUsize;

use axum::Json;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

pub struct Paged<T> {
    items: Vec<T>,
    next: Option<String>,
}

/// Returns how many items to read: one more than a page, which shows whether another page follows.
pub fn to_read(limit: Option<NonZeroUsize>) -> usize {
    limit.map_or(usize::MAX, |limit| limit.get().saturating_add(1))
}

impl<T> Paged<T> {
    /// Cuts `items` to one page. `cursor` returns the value of `after` that continues from an item.
    pub fn new(mut items: Vec<T>, limit: Option<NonZeroUsize>, uri: &Uri, cursor: impl Fn(&T) -> String) -> Self {
        let limit = limit.map(NonZeroUsize::get).filter(|&limit| items.len() > limit);
        items.truncate(limit.unwrap_or(usize::MAX));
        let last = limit.and(items.last()).map(cursor);
        Self::leading_to(items, uri, "after", last)
    }

    pub fn leading_to(items: Vec<T>, uri: &Uri, key: &str, cursor: Option<String>) -> Self {
        let link = |cursor: String| {
            let others =
                form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).filter(|pair| pair.0 != key);
            let mut query = form_urlencoded::Serializer::new(String::new());
            format!("<{}?{}>; rel=\"next\"", uri.path(), query.extend_pairs(others).append_pair(key, &cursor).finish())
        };
        Self { items, next: cursor.map(link) }
    }
}

impl<T: Serialize> IntoResponse for Paged<T> {
    fn into_response(self) -> Response {
        (self.next.map(|link| [(header::LINK, link)]), Json(self.items)).into_response()
    }
}
