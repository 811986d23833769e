//! `/v1/overview`. Every open dashboard polls it each second, so the reply is cached briefly.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use neap_protocol::api::{NodeTile, Overview};
use neap_scheduler::view;
use tokio::sync::Mutex;

use super::error::ApiResult;
use super::{Api, Shared};
use crate::engine::Failure;

const CACHE_TIME: Duration = Duration::from_millis(500);

pub type Latest = Mutex<Option<(Instant, Arc<Overview>)>>;

pub async fn show(State(api): Shared) -> ApiResult<Arc<Overview>> {
    let mut latest = api.overview.lock().await;
    let (at, overview) = match latest.take().filter(|(at, _)| at.elapsed() < CACHE_TIME) {
        Some(fresh) => fresh,
        None => (Instant::now(), Arc::new(read(&api).await?)),
    };
    Ok(Json(latest.insert((at, overview)).1.clone()))
}

pub async fn read(api: &Api) -> Result<Overview, Failure> {
    let read = api.engine.read(|committed| Ok((committed.node_views(), view::count_jobs(committed.scheduler.state()))));
    let (nodes, jobs) = read.await?;
    Ok(Overview { nodes: nodes.into_iter().map(NodeTile::from).collect(), jobs })
}
