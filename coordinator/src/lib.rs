//! The coordinator: it runs the scheduler, stores each decision in the journal, and only then acts on it.

mod api;
mod config;
mod engine;
mod fleet;
mod journal;

use std::sync::Arc;

use anyhow::Result;
pub use config::Config;
use neap_common::bus;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

/// Stopping at any point is safe: nothing has been promised that the journal does not hold.
pub async fn run(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        stopped = serve(config) => stopped,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn serve(config: Config) -> Result<()> {
    // First, so that a second coordinator on this host is refused before it writes to the journal.
    let claim = api::Claim::new(&config).await?;
    let connected = Arc::new(Notify::new());
    let on_connect = connected.clone();
    let nats = bus::connect(&config.nats, "neap coordinator", move || on_connect.notify_one()).await?;
    let (engine, handle) = engine::Engine::recover(nats.clone(), config.silent_after).await?;
    let journal = engine.journal_id().to_owned();
    tokio::try_join!(engine.run(connected), claim.serve(&config, handle, nats, journal))?;
    Ok(())
}
