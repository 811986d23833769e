//! The coordinator: it runs the scheduler, stores each decision in the journal, and only then acts on it.

mod agents;
mod allocator;
mod api;
mod archive;
mod backup;
mod checksum;
mod config;
mod engine;
mod gateways;
mod inspection;
mod job_credentials;
mod journal;
pub mod keys;
mod nats;
mod notifications;
pub mod platform;
mod unix_groups;

use std::sync::Arc;

use anyhow::Result;
pub use api::route_names;
pub use archive::read_pages as read_archive;
pub use backup::{Backup, restore_as_is};
pub use config::Config;
pub use engine::{Engine, Failure, Handle, Settings};
pub use job_credentials::JobCredentials;
pub use journal::{Journal, StoredSnapshot};
use keys::Registry;
use tokio::signal::unix::{SignalKind, signal};

/// Runs the coordinator until a signal. Stopping is always safe, since nothing is promised before it is stored.
pub async fn run(config: Config) -> Result<()> {
    allocator::return_large_buffers();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        stopped = serve(config) => stopped,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn serve(config: Config) -> Result<()> {
    // This comes first, so that a second coordinator on this socket is refused before it writes to the journal.
    let listeners = api::Listeners::new(&config).await?;
    let keys = config.keys()?;
    let (nats, arrivals) = nats::Nats::connect(&config).await?;
    let registry = match keys.clone() {
        Some(keys) => Some(Arc::new(Registry::connect(keys, &config.nats).await?)),
        None => None,
    };
    let (engine, handle) = Engine::new(nats.clone(), arrivals, config.settings(keys.as_ref())?);
    let (mut leadership, streams, settings) = (handle.leadership.clone(), nats.clone(), config.clone());
    tokio::spawn(async move {
        let leads = leadership.wait_for(|leadership| leadership.is_leading()).await.is_ok();
        if leads && let Err(error) = streams.apply_settings(&settings).await {
            tracing::warn!("cannot apply journal_replicas, keep_history and keep_variables: {error}");
        }
    });
    if let Some(registry) = registry.clone() {
        let handle = handle.clone();
        tokio::spawn(async move { registry.sync_revocations(handle).await });
    }
    tokio::spawn(notifications::deliver_forever(handle.clone(), config.mailer()?));
    tokio::spawn(unix_groups::refresh_forever(handle.clone()));
    let (bus, inspected) = (config.nats.clone(), handle.clone());
    tokio::spawn(async move {
        let Err(error) = inspection::run(&bus, keys.as_ref(), inspected).await;
        tracing::error!("requests on {}.* go unanswered: {error:#}", inspection::SUBJECT);
    });
    tokio::select! {
        fault = engine.run() => Err(fault.into()),
        served = listeners.serve(&config, handle, nats, registry) => served,
    }
}
