//! The HTTP API, on a Unix socket and optionally on TCP.
//!
//! A request passes `listen`, which limits connections; `middleware`, which finds the caller's `identity` and applies
//! the `throttle`; and the `access` rule that `routes` gives it. Only then does it reach its handler.

mod access;
mod body;
mod cluster;
mod control;
mod dashboard;
mod dlworkspace;
mod error;
mod events;
mod identity;
mod jobs;
mod listen;
mod listing;
mod login_nodes;
mod members;
mod metrics;
mod middleware;
mod names;
mod openapi;
mod output;
mod overview;
mod paging;
mod policy;
mod relay;
mod reservations;
mod routes;
mod sessions;
mod signals;
mod steps;
mod stream;
mod submissions;
mod tasks;
mod throttle;
mod tokens;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use identity::Identities;
use neap_protocol::routes::check_url;
use neap_scheduler::Scheduler;
use neap_service::bus::NatsConfig;
use neap_service::tls::Tls;
use neap_service::{lock, supervision};
pub use routes::route_names;
use throttle::Throttle;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Mutex, Semaphore};
use tokio_rustls::TlsAcceptor;

use crate::config::Config;
use crate::engine::{Failure, Handle};
use crate::keys::Registry;
use crate::nats::Nats;

struct Api {
    engine: Handle,
    nats: Nats,
    nats_config: NatsConfig,
    registry: Option<Arc<Registry>>,
    url: Option<String>,
    identities: Identities,
    throttle: Throttle,
    /// Limits concurrent requests that hold much of the archive, or of a long queue, in memory.
    long_readers: Arc<Semaphore>,
    /// Allows one dry run at a time, since copying the scheduler blocks the engine.
    dry_runs: Mutex<()>,
    overview: overview::Latest,
    step_queues: steps::Queues,
}

impl Api {
    fn journal_id(&self) -> String {
        self.engine.leadership.borrow().journal.clone()
    }

    async fn on_scheduler_copy<R>(&self, rehearse: impl FnOnce(Scheduler) -> R) -> Result<R, Failure> {
        let _permit = self.dry_runs.lock().await;
        let copy = self.engine.read(|committed| Ok(committed.scheduler.clone())).await?;
        Ok(tokio::task::block_in_place(|| rehearse(copy)))
    }
}

type Shared = axum::extract::State<Arc<Api>>;

/// The socket's lock and the TCP listener, which are acquired before the coordinator does anything else.
pub struct Listeners {
    _lock: File,
    tcp: Option<TcpListener>,
    tls: Option<TlsAcceptor>,
    identities: Identities,
}

impl Listeners {
    pub async fn new(config: &Config) -> Result<Self> {
        let socket = config.socket.display();
        let lock = lock::try_lock(&config.socket.with_extension("lock"))
            .context("check that the folder of `socket` exists and is writable")?
            .with_context(|| format!("another coordinator is serving {socket}; stop it first"))?;
        let advice = |_| anyhow!("`url` is not valid; write it like https://HOST:7410");
        config.url.as_deref().map(check_url).transpose().map_err(advice)?;
        for url in config.other_urls.iter().flatten() {
            check_url(url).map_err(|_| anyhow!("`other_urls` has {url:?}; write each like https://HOST:7410"))?;
        }
        let tls = config.tls.as_ref().map(Tls::acceptor).transpose()?;
        let mut tcp = None;
        if let Some(address) = config.listen {
            ensure!(
                tls.is_some() || address.ip().is_loopback() || config.allow_plain_http,
                "tokens would cross the network in the clear; add [tls], or behind a TLS proxy, allow_plain_http = true"
            );
            tcp = Some(TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?);
        }
        Ok(Self { _lock: lock, tcp, tls, identities: Identities::new(config)? })
    }

    /// Serves the API once the journal has been read. The socket is created only then, so that earlier clients fail at
    /// once.
    pub async fn serve(
        self,
        config: &Config,
        mut engine: Handle,
        nats: Nats,
        registry: Option<Arc<Registry>>,
    ) -> Result<()> {
        engine.leadership.wait_for(|leadership| !leadership.journal.is_empty()).await?;
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let bound = self.tcp.as_ref().map(TcpListener::local_addr).transpose()?;
        let api = Arc::new(Api {
            engine,
            nats,
            nats_config: config.nats.clone(),
            registry,
            url: config.url.clone().or(bound.map(|address| format!("{scheme}://{address}"))),
            identities: self.identities,
            throttle: Throttle::new(config.requests_per_second),
            long_readers: Arc::new(Semaphore::new(2)),
            dry_runs: Mutex::new(()),
            overview: Default::default(),
            step_queues: Default::default(),
        });
        let measured = api.clone();
        neap_service::metrics::listen(config.metrics_listen, move || metrics::page(measured.clone())).await?;

        let socket = &config.socket;
        if fs::symlink_metadata(socket).is_ok_and(|stale| stale.file_type().is_socket()) {
            fs::remove_file(socket)?;
        }
        let unix = UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        // Everyone may connect, since the kernel identifies each caller.
        fs::set_permissions(socket, Permissions::from_mode(0o666))?;
        tracing::info!("serving on unix:{} {}", socket.display(), api.url.as_deref().unwrap_or_default());
        supervision::ready();

        let router = routes::router(&api);
        if let Some(listener) = self.tcp {
            tokio::spawn(listen::on_tcp(listener, self.tls, router.clone()));
        }
        match tokio::spawn(listen::on_socket(unix, router)).await? {}
    }
}
