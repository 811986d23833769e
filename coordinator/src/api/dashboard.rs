//! The dashboard's files, built into the binary. They hold no data: the page asks the API, with its user's token.

use axum::extract::{Path, Request};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use neap_protocol::api::ErrorCode;

use super::error::ApiError;

/// The content security policy: nothing is loaded from elsewhere, and no text can become a script or markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      form-action 'none'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../dashboard/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = &files!(
    "index.html",
    "style.css",
    "icon.svg",
    "main.js",
    "api.js",
    "dom.js",
    "map.js",
    "jobs.js",
    "job.js",
    "chart.js",
    "output.js",
    "limits.js",
    "models.js",
    "controls.js",
    "paging.js",
    "address.js",
    "banner.js",
    "clock.js",
    "login.js",
    "nodes.js",
    "search.js",
    "terminal.js",
    "tokens.js",
    "efficiency.js",
    "reservations.js",
    "waste.js"
);

pub struct File {
    name: &'static str,
    text: &'static str,
}

pub const MEDIA_TYPES: [(&str, &str); 4] = [
    (".html", "text/html; charset=utf-8"),
    (".css", "text/css; charset=utf-8"),
    (".js", "text/javascript; charset=utf-8"),
    (".svg", "image/svg+xml"),
];

pub async fn index() -> Result<File, ApiError> {
    file(Path("index.html".to_owned())).await
}

pub async fn file(Path(asked): Path<String>) -> Result<File, ApiError> {
    let found = FILES.iter().find(|(name, _)| *name == asked).map(|&(name, text)| File { name, text });
    found.ok_or_else(|| ApiError::new(ErrorCode::NoSuchRoute, "the dashboard has no such file; it starts at /"))
}

/// Gives a person who has typed a wrong address a page, instead of the API's JSON.
pub async fn guide_the_lost(request: Request, next: Next) -> Response {
    let is_person = request.headers().get("sec-fetch-dest").is_some_and(|kind| kind == "document");
    let reply = next.run(request).await;
    // An unknown path needs a token too, which an address bar never sends.
    let is_lost = |error: &ApiError| matches!(error.code, ErrorCode::NoSuchRoute | ErrorCode::Unauthenticated);
    if is_person && reply.extensions().get().is_some_and(is_lost) {
        let page = File { name: "lost.html", text: include_str!("../../dashboard/lost.html") };
        return (StatusCode::NOT_FOUND, page).into_response();
    }
    reply
}

impl IntoResponse for File {
    fn into_response(self) -> Response {
        let media_type = MEDIA_TYPES.iter().find(|(ending, _)| self.name.ends_with(ending));
        let headers = [
            (header::CONTENT_TYPE, media_type.map_or("text/plain", |&(_, media_type)| media_type)),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (headers, self.text).into_response()
    }
}
