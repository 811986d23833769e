//! The HTTP API, on a Unix socket and optionally on TCP.

mod caller;
mod cluster;
mod dlworkspace;
mod error;
mod idempotency;
mod jobs;
mod output;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::routing::{delete, get, post};
use axum::serve::ListenerExt;
use neap_common::{lock, text_file};
use tokio::net::{TcpListener, UnixListener};

use crate::config::Config;
use crate::engine::Handle;
use crate::nats::Nats;

const LARGEST_BODY: usize = 8 << 20;
const SHORTEST_TOKEN: usize = 16;

struct Api {
    engine: Handle,
    nats: Nats,
    url: Option<String>,
    access: caller::Access,
}

type Shared = axum::extract::State<Arc<Api>>;

fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/v1/status", get(cluster::status))
        .route("/v1/jobs", get(jobs::list).post(jobs::submit))
        .route("/v1/jobs/{job}", get(jobs::show))
        .route("/v1/jobs/{job}/why", get(jobs::why))
        .route("/v1/jobs/{job}/cancel", post(jobs::cancel))
        .route("/v1/jobs/{job}/pause", post(jobs::pause))
        .route("/v1/jobs/{job}/resume", post(jobs::resume))
        .route("/v1/jobs/{job}/scale", post(jobs::scale))
        .route("/v1/jobs/{job}/update", post(jobs::update))
        .route("/v1/jobs/{job}/abort-update", post(jobs::abort_update))
        .route("/v1/jobs/{job}/forecast", post(jobs::forecast))
        .route("/v1/gateways", get(cluster::gateways))
        .route("/v1/tasks/{task}/output", get(output::read))
        .route("/v1/nodes", get(cluster::nodes))
        .route("/v1/nodes/{target}", delete(cluster::remove_node))
        .route("/v1/nodes/{target}/drain", post(cluster::drain))
        .route("/v1/nodes/{target}/undrain", post(cluster::undrain))
        .route("/v1/limits", get(cluster::limits).patch(cluster::set_limits))
        .route("/v1/policy", get(cluster::policy).put(cluster::apply_policy))
        .route("/v1/backup", get(cluster::backup))
        .route("/PostJob", post(dlworkspace::post_job))
        .route("/ScaleJob", post(dlworkspace::scale_job))
        .route("/PauseJob", get(dlworkspace::pause_job))
        .route("/ResumeJob", get(dlworkspace::resume_job))
        .route("/KillJob", get(dlworkspace::kill_job))
        .route("/GetJobStatus", get(dlworkspace::job_status))
        .layer(from_fn(idempotency::note_key))
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .layer(map_response(error::as_json))
}

/// The right to serve on the configured addresses.
pub struct Claim {
    _lock: File,
    tcp: Option<(TcpListener, String)>,
}

impl Claim {
    pub async fn new(config: &Config) -> Result<Self> {
        let socket = config.socket.display();
        let lock = lock::try_lock(&config.socket.with_extension("lock"))
            .context("check that the folder of `socket` exists and is writable")?
            .with_context(|| format!("another coordinator is serving {socket}; stop it first"))?;
        let Some(address) = config.listen else { return Ok(Self { _lock: lock, tcp: None }) };
        let token_file = config.token_file.as_ref().context("`listen` needs `token_file`: TCP is never open to all")?;
        let token = text_file::read(token_file)?.trim().to_owned();
        ensure!(
            token.len() >= SHORTEST_TOKEN,
            "{} must hold at least {SHORTEST_TOKEN} characters",
            token_file.display()
        );
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { _lock: lock, tcp: Some((listener, token)) })
    }

    /// The socket appears only now, so that until the journal is read a client is told at once that nobody is there.
    pub async fn serve(self, config: &Config, mut engine: Handle, nats: Nats) -> Result<()> {
        engine.standing.wait_for(|standing| !standing.journal.is_empty()).await?;
        let (tcp, token) = self.tcp.unzip();
        let url = tcp.as_ref().map(TcpListener::local_addr).transpose()?.map(|address| format!("http://{address}"));
        let access = caller::Access::new(config.administrators.clone(), token);
        let api = Arc::new(Api { engine, nats, url, access });

        let socket = &config.socket;
        if fs::symlink_metadata(socket).is_ok_and(|stale| stale.file_type().is_socket()) {
            fs::remove_file(socket)?;
        }
        let unix = UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        fs::set_permissions(socket, Permissions::from_mode(0o660))?;
        tracing::info!("serving on unix:{} {}", socket.display(), api.url.as_deref().unwrap_or_default());
        neap_common::supervision::ready();

        let by_peer = routes().layer(from_fn_with_state(api.clone(), caller::by_peer)).with_state(api.clone());
        let by_token = routes().layer(from_fn_with_state(api.clone(), caller::by_token)).with_state(api);
        let on_tcp = async {
            let Some(listener) = tcp else { return Ok(()) };
            axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), by_token).await
        };
        let on_unix = axum::serve(unix, by_peer.into_make_service_with_connect_info::<caller::Peer>());
        tokio::try_join!(on_unix.into_future(), on_tcp)?;
        Ok(())
    }
}
