//! `/v1/stream`: each change to a job or a node, as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;

use super::error::ApiError;
use super::listen::Peer;
use super::{Shared, middleware};
use crate::engine::Notification;

pub const MEDIA_TYPE: &str = "text/event-stream";
/// The interval of keep-alive comments, which stop proxies from closing the connection and detect departed clients.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub struct EventStream(Body);

impl IntoResponse for EventStream {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, MEDIA_TYPE), (header::CACHE_CONTROL, "no-store")], self.0).into_response()
    }
}

/// Streams changes. Rather than skip one, the stream ends if the client falls behind or leadership is lost. It also
/// ends when the caller's token stops being valid.
pub async fn follow(
    State(api): Shared,
    Extension(Peer(local_user)): Extension<Peer>,
    headers: HeaderMap,
) -> Result<EventStream, ApiError> {
    let mut feed = api.engine.read(|committed| Ok(committed.subscribe())).await?;
    let (sender, texts) = mpsc::channel(1);
    // Use a separate task, so that a client that has stopped reading cannot keep notifications in memory.
    tokio::spawn(async move {
        let mut text = "event: ready\ndata: {}\n\n".to_owned();
        while sender.send_timeout(text, KEEP_ALIVE).await.is_ok() {
            text = match tokio::time::timeout(KEEP_ALIVE, feed.recv()).await {
                Ok(Ok(notification)) => render(&notification),
                Ok(Err(RecvError::Closed | RecvError::Lagged(_))) => return,
                Err(_) => ":\n\n".to_owned(),
            };
            if local_user.is_none() && middleware::authenticate(&api, &headers).await.is_err() {
                return;
            }
        }
    });
    let next =
        |mut texts: mpsc::Receiver<String>| async { texts.recv().await.map(|text| (Ok::<_, Infallible>(text), texts)) };
    Ok(EventStream(Body::from_stream(stream::unfold(texts, next))))
}

fn render(Notification { jobs, nodes }: &Notification) -> String {
    fn event(name: &str, data: &impl Serialize) -> String {
        format!("event: {name}\ndata: {}\n\n", serde_json::json!(data))
    }
    jobs.iter().map(|job| event("job", job)).chain(nodes.iter().map(|node| event("node", node))).collect()
}
