//! The gateway: one stable address for each inference job, in front of replicas that come and go.
//!
//! `link` keeps the routing `table` as the coordinator wants it, and reports back. `server` takes connections, and
//! `proxy` serves their requests from the table alone, so routing goes on without the coordinator or NATS. `checks`
//! find out what each replica can do and whether it is well, and `openai` joins a reply that several have worked on.

mod checks;
mod config;
mod dialer;
mod link;
mod metrics;
mod nats;
mod openai;
pub mod platform;
mod proxy;
mod secrets;
mod server;
mod table;
mod usage;

use std::pin::pin;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, ensure};
pub use config::Config;
use dialer::{Dialer, Tcp};
use metrics::ReplyCounts;
use nats::Nats;
use platform::Network;
use secrets::Secrets;
use table::Table;
use tokio::signal::unix::{SignalKind, signal};

pub struct Gateway {
    config: Config,
    secrets: RwLock<Secrets>,
    dialer: Dialer,
    table: Table,
    /// Counts the requests that were refused before they had a model.
    refusals: ReplyCounts,
    budgets: proxy::Budgets,
    usage: usage::Usage,
    stop: server::Stop,
}

pub async fn run(config: Config) -> Result<()> {
    ensure!(!config.client_timeout.is_zero(), "with a client_timeout of 0, no request could arrive; raise it");
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let threads = config.threads.map_or_else(std::thread::available_parallelism, Ok)?.get();
    let gateway = Gateway::new(config, threads, Box::new(Tcp))?;
    let address = gateway.config.listen;
    let listener = server::listen(address)
        .await
        .with_context(|| format!("cannot listen on {address}; stop what has that port, or change `listen`"))?;
    let (name, url) = gateway.config.identity(listener.local_addr()?)?;
    let server = server::Server::start(&gateway, threads)?;
    let for_metrics = gateway.clone();
    neap_service::metrics::listen(gateway.config.metrics_listen, move || std::future::ready(for_metrics.metrics()))
        .await?;
    tracing::info!("{name} is serving {url}");
    neap_service::supervision::ready();

    let until_stop_signal = async {
        loop {
            tokio::select! {
                _ = hangup.recv() => gateway.reload(),
                _ = terminate.recv() => return,
                _ = interrupt.recv() => return,
            }
        }
    };
    let mut serving = pin!(async {
        tokio::select! {
            never = server.accept(listener) => match never {},
            () = until_stop_signal => server.finish().await,
        }
    });
    // Connections are served even while NATS cannot be reached.
    let mut nats = tokio::select! {
        connection = Nats::connect(&gateway.config.nats, name) => connection?,
        () = &mut serving => return Ok(()),
    };
    gateway.link(&mut nats, uuid::Uuid::new_v4().simple().to_string(), url, serving).await?;
    nats.close().await;
    Ok(())
}

impl Gateway {
    pub fn new(config: Config, threads: usize, network: Box<dyn Network>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            secrets: RwLock::new(Secrets::read(&config)?),
            config,
            dialer: Dialer::new(network),
            table: Table::new(threads),
            refusals: ReplyCounts::default(),
            budgets: proxy::Budgets::default(),
            usage: usage::Usage::default(),
            stop: server::Stop::default(),
        }))
    }

    fn secrets(&self) -> std::sync::RwLockReadGuard<'_, Secrets> {
        self.secrets.read().expect("a panic ends the process")
    }

    fn reload(&self) {
        match Secrets::read(&self.config) {
            Ok(secrets) => {
                *self.secrets.write().expect("a panic ends the process") = secrets;
                tracing::info!("read the tokens and the certificate again");
            }
            Err(error) => tracing::error!("{error:#}. The earlier tokens and certificate stay in force"),
        }
    }
}
