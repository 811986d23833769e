//! The coordinator: it runs the scheduler, stores each decision in the journal, and only then acts on it.

mod api;
mod archive;
mod backup;
mod config;
mod engine;
mod fleet;
mod gateways;
mod journal;
mod nats;
pub mod platform;
mod sealed;

use anyhow::Result;
pub use archive::read_pages as read_archive;
pub use backup::{Backup, restore_as_is};
pub use config::Config;
pub use engine::{Engine, Failure, Handle, Settings};
pub use journal::Journal;
use tokio::signal::unix::{SignalKind, signal};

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
    // First, so that a second coordinator in this seat is refused before it writes to the journal.
    let claim = api::Claim::new(&config).await?;
    let (nats, arrivals) = nats::Nats::connect(&config).await?;
    let (engine, handle) = Engine::new(nats.clone(), arrivals, config.settings()?);
    let (mut standing, streams, settings) = (handle.standing.clone(), nats.clone(), config.clone());
    tokio::spawn(async move {
        let leads = standing.wait_for(|standing| standing.is_leading()).await.is_ok();
        if leads && let Err(error) = streams.apply_settings(&settings).await {
            tracing::warn!("cannot apply journal_replicas and keep_history: {error}");
        }
    });
    tokio::select! {
        fault = engine.run() => Err(fault.into()),
        served = claim.serve(&config, handle, nats) => served,
    }
}
