//! `gateway.toml`.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use neap_protocol::routes::{GatewayName, check_url};
use neap_service::bus::NatsConfig;
use neap_service::host::{host_name, short_host_name};
use neap_service::tls::Tls;
use neap_spec::units::{duration_text, optional_size};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub name: Option<GatewayName>,
    pub listen: SocketAddr,
    /// The URL at which clients reach the gateway. Jobs' endpoints start with it.
    pub url: Option<String>,
    /// Files with one token on each line. These give access to every model, and a user's token to that user's models.
    pub token_files: Vec<PathBuf>,
    pub threads: Option<NonZeroUsize>,
    pub max_connections: NonZeroUsize,
    /// How many requests may wait for each model.
    pub queue_length: u32,
    #[serde(with = "optional_size")]
    pub max_body: Option<u64>,
    /// How long a client may take to send a request's headers, pause within a body, or stay idle.
    #[serde(with = "duration_text")]
    pub client_timeout: Duration,
    /// How long requests in flight may take to end after SIGTERM.
    #[serde(with = "duration_text")]
    pub stop_timeout: Duration,
    /// Where `/metrics` is served, to anyone. The page names private models, so it is not served on `listen`.
    pub metrics_listen: Option<SocketAddr>,
    pub tls: Option<Tls>,
    pub nats: NatsConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: None,
            listen: ([127, 0, 0, 1], 7411).into(),
            url: None,
            token_files: Vec::new(),
            threads: None,
            max_connections: NonZeroUsize::new(20_000).expect("it is not zero"),
            queue_length: 1000,
            max_body: None,
            client_timeout: Duration::from_secs(60),
            stop_timeout: Duration::from_secs(30),
            metrics_listen: None,
            tls: None,
            nats: NatsConfig::default(),
        }
    }
}

impl Config {
    pub(crate) fn max_body(&self) -> u64 {
        self.max_body.unwrap_or(1 << 30)
    }

    pub(crate) fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// The gateway's name and URL, whose defaults depend on the port that was bound.
    pub(crate) fn identity(&self, bound: SocketAddr) -> Result<(GatewayName, String)> {
        let default_name = || {
            let name = format!("{}-{}", short_host_name()?, bound.port());
            name.try_into().map_err(|problem| anyhow!("{problem}; set `name` in the gateway's configuration"))
        };
        let scheme = self.scheme();
        let url = match &self.url {
            Some(url) => url.trim().trim_end_matches('/').to_owned(),
            None if bound.ip().is_unspecified() => format!("{scheme}://{}:{}", host_name()?, bound.port()),
            None => format!("{scheme}://{bound}"),
        };
        check_url(&url).map_err(|problem| anyhow!(problem))?;
        Ok((self.name.clone().map_or_else(default_name, Ok)?, url))
    }
}
