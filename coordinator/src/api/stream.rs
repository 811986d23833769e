//! `/v1/stream`: each change to a job or a node, as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::broadcast::error::RecvError;

use super::error::ApiError;
use super::listen::Peer;
use super::{Shared, intake};
use crate::engine::News;

pub const MEDIA_TYPE: &str = "text/event-stream";
/// So that proxies keep the connection, and a follower that has gone is noticed.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub struct EventStream(Body);

impl IntoResponse for EventStream {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, MEDIA_TYPE), (header::CACHE_CONTROL, "no-store")], self.0).into_response()
    }
}

/// It ends rather than skip a change: when the follower falls behind, or the lead is lost. It ends with its token too.
pub async fn follow(
    State(api): Shared,
    Extension(Peer(local_user)): Extension<Peer>,
    headers: HeaderMap,
) -> Result<EventStream, ApiError> {
    let feed = api.engine.read(|stored| Ok(stored.follow())).await?;
    let credentials = local_user.is_none().then_some(headers);
    let changes = stream::unfold((feed, api, credentials), |(mut feed, api, credentials)| async move {
        let text = match tokio::time::timeout(KEEP_ALIVE, feed.recv()).await {
            Ok(Ok(news)) => render(&news),
            Ok(Err(RecvError::Closed | RecvError::Lagged(_))) => return None,
            Err(_) => ":\n\n".to_owned(),
        };
        if let Some(headers) = &credentials {
            intake::by_token(&api, headers).await.ok()?;
        }
        Some((text, (feed, api, credentials)))
    });
    let texts = stream::iter(["event: ready\ndata: {}\n\n".to_owned()]).chain(changes);
    Ok(EventStream(Body::from_stream(texts.map(Ok::<_, Infallible>))))
}

fn render(News { jobs, nodes }: &News) -> String {
    fn event(name: &str, data: &impl Serialize) -> String {
        format!("event: {name}\ndata: {}\n\n", serde_json::json!(data))
    }
    jobs.iter().map(|job| event("job", job)).chain(nodes.iter().map(|node| event("node", node))).collect()
}
