//! Connecting to NATS.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_nats::connection::State;
use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use futures_util::StreamExt;
use neap_files::text_file;
use neap_protocol::codec;
use neap_protocol::wire::subject;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::reconnect::{self, Backoff};
use crate::tls;

/// The prefix of the coordinator's reply subjects. It is not the default `_INBOX`, which operators may read.
pub const INBOX: &str = "neap-inbox";
/// Older servers cannot sync each write, or can lose a stream when they are killed.
const MIN_SERVER_VERSION: [u32; 3] = [2, 10, 23];
/// How long to go without the leader's heartbeat before trying another server. It is longer than a takeover.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

/// The `[nats]` table of a service's configuration.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NatsConfig {
    /// One URL, or several separated by commas.
    pub url: String,
    pub token_file: Option<PathBuf>,
    /// A key and its permissions, as `neap init` and `neap join` write them.
    pub credentials_file: Option<PathBuf>,
    /// The authority that signed the servers' certificates. With it, TLS is required.
    pub ca_file: Option<PathBuf>,
}

impl Default for NatsConfig {
    fn default() -> Self {
        Self { url: "nats://127.0.0.1:4222".to_owned(), token_file: None, credentials_file: None, ca_file: None }
    }
}

/// Checks a version such as `2.10.27` or `v2.11.0-RC.1`.
pub fn check_server_version(version: &str) -> Result<()> {
    let numbers: Vec<u32> =
        version.trim_start_matches('v').split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect();
    if numbers[..] < MIN_SERVER_VERSION[..] {
        let oldest = MIN_SERVER_VERSION.map(|number| number.to_string()).join(".");
        bail!("nats-server {version} is too old: neap needs {oldest} or later to keep its journal safe");
    }
    Ok(())
}

/// Whether a cluster of this version can stall, and lose the journal when disks fill.
pub fn is_unfit_for_a_cluster(version: &str) -> bool {
    version.starts_with("2.10.")
}

/// Connects, retrying while the server is unreachable. The [`Notify`] fires after each connection and reconnection.
pub async fn connect(config: &NatsConfig, client_name: &str) -> Result<(Client, Arc<Notify>)> {
    let connected = Arc::new(Notify::new());
    let notify = connected.clone();
    Ok((Dialer::new(config, client_name)?.connect(move || notify.notify_one()).await?, connected))
}

/// Publishes a report, unless the connection is down: it would arrive late, and reconnecting prompts a fresh one.
pub async fn publish_report(client: &Client, subject: String, report: &impl Serialize) {
    if client.connection_state() == State::Connected
        && let Err(error) = client.publish(subject, codec::encode(report).into()).await
    {
        tracing::warn!("cannot report: {error}");
    }
}

/// A [`NatsConfig`] whose files have been read, ready to connect.
#[derive(Clone)]
pub struct Dialer {
    pub servers: Vec<ServerAddr>,
    client_name: String,
    token: Option<String>,
    pub credentials: Option<String>,
    ca_file: Option<PathBuf>,
}

impl Dialer {
    pub fn new(config: &NatsConfig, client_name: &str) -> Result<Self> {
        let servers: Result<Vec<ServerAddr>, _> = config.url.split(',').map(|url| url.trim().parse()).collect();
        let read = |file: &Option<PathBuf>| file.as_deref().map(text_file::read).transpose();
        config.ca_file.as_deref().map(tls::read_certificates).transpose()?;
        Ok(Self {
            servers: servers.context("nats.url is not valid; write it like nats://HOST:4222")?,
            client_name: client_name.to_owned(),
            token: read(&config.token_file)?.map(|token| token.trim().to_owned()),
            credentials: read(&config.credentials_file)?.map(|text| text + "\n"),
            ca_file: config.ca_file.clone(),
        })
    }

    pub async fn connect(&self, on_connect: impl Fn() + Clone + Send + Sync + 'static) -> Result<Client> {
        let (backoff, mut has_warned) = (Backoff::default(), false);
        loop {
            match self.attempt(backoff.clone(), on_connect.clone()).await {
                Err(error) if error.is::<ConnectError>() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("cannot reach NATS ({error}); `neap doctor` checks why. Still trying");
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Tries to connect once. A transient failure is a [`ConnectError`].
    pub async fn connect_once(&self) -> Result<Client> {
        self.attempt(Backoff::default(), || {}).await
    }

    /// Tries each server once, each after the backoff's delay.
    async fn attempt(&self, backoff: Backoff, on_connect: impl Fn() + Send + Sync + 'static) -> Result<Client> {
        let client = match self.options(backoff, on_connect)?.connect(&self.servers).await {
            Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => match self.credentials {
                Some(_) => bail!(
                    "NATS refused the key in nats.credentials_file, which is revoked or another cluster's; get a new \
                     one with `neap nodes add` or `neap gateways add`, and `neap join` it"
                ),
                None => bail!("NATS refused the credentials; check nats.credentials_file, or nats.token_file"),
            },
            connected => connected?,
        };
        check_server_version(&client.server_info().version).map(|()| client)
    }

    fn options(&self, backoff: Backoff, on_connect: impl Fn() + Send + Sync + 'static) -> Result<ConnectOptions> {
        let delays = backoff.clone();
        let mut options = ConnectOptions::new()
            .name(&self.client_name)
            .custom_inbox_prefix(INBOX)
            // Short, so that a frozen or cut-off server is left within seconds. It varies, or a roll call would
            // leave all nodes pinging at the same instant.
            .ping_interval(Duration::from_millis(fastrand::u64(1600..=2000)))
            .connection_timeout(reconnect::TIMEOUT)
            .reconnect_delay_callback(move |_| delays.next_delay())
            .event_callback(move |event| {
                match event {
                    Event::Connected => {
                        backoff.reset();
                        on_connect();
                    }
                    Event::Disconnected => tracing::warn!("lost the connection to NATS; reconnecting"),
                    Event::ServerError(error) => tracing::warn!("NATS: {error}"),
                    _ => {}
                }
                async {}
            });
        if let Some(token) = &self.token {
            options = options.token(token.clone());
        }
        if let Some(credentials) = &self.credentials {
            let advice = "nats.credentials_file has no key in it; `neap join` writes it again";
            options = options.credentials(credentials).ok().context(advice)?;
        }
        if let Some(file) = &self.ca_file {
            // The addresses that servers advertise for each other do not match their certificates.
            options = options.add_root_certificates(file.clone()).require_tls(true).ignore_discovered_servers();
        }
        Ok(options)
    }
}

/// Moves to another server if there is one. A server that is cut off from the others still answers pings.
pub async fn try_another_server(client: &Client) {
    if client.server_info().cluster.is_some() && client.connection_state() == State::Connected {
        let _ = client.force_reconnect().await;
    }
}

/// Moves to another server whenever the leader's heartbeat stops arriving.
pub async fn reconnect_without_heartbeat(client: Client) {
    // With a single server there is nowhere to go, and sending each heartbeat to every node would delay commands.
    while client.server_info().cluster.is_none() {
        tokio::time::sleep(HEARTBEAT_TIMEOUT).await;
    }
    let Ok(mut heartbeats) = client.subscribe(subject::LEADER_HEARTBEAT).await else { return };
    loop {
        match tokio::time::timeout(HEARTBEAT_TIMEOUT, heartbeats.next()).await {
            Ok(Some(_)) => {}
            Ok(None) => return,
            Err(_) => try_another_server(&client).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::check_server_version;

    #[test]
    fn versions_compare_as_numbers() {
        for version in ["2.10.23", "v2.10.100", "2.11.0-RC.1", "3.0.0"] {
            assert!(check_server_version(version).is_ok(), "{version}");
        }
        for version in ["2.9.10", "v2.10.22", "2.10.3", "unknown"] {
            assert!(check_server_version(version).is_err(), "{version}");
        }
    }
}
