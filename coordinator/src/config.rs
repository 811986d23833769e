//! `coordinator.toml`.

use std::net::SocketAddr;
use std::num::{NonZeroU8, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use neap_files::text_file;
use neap_protocol::api::SYSTEM_SOCKET;
use neap_service::bus::NatsConfig;
use neap_service::host::{host_and_port, host_name};
use neap_service::tls::Tls;
use neap_service::token::MIN_TOKEN_LENGTH;
use neap_service::tunnel::Authority;
use neap_spec::notify::Recipient;
use neap_spec::units::{duration_text, optional_duration, optional_size};
use serde::{Deserialize, Serialize};

use crate::engine::Settings;
use crate::job_credentials::JobCredentials;
use crate::keys::Keys;
use crate::nats::DEFAULT_HISTORY;
use crate::notifications::{HOST_SENDMAIL, Mailer, Sendmail};

const DEFAULT_SNAPSHOT_EVERY: u64 = 4 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub socket: PathBuf,
    /// A TCP address on which to serve the API too, to callers with a token.
    pub listen: Option<SocketAddr>,
    /// An address that serves `/metrics` without authentication. The API serves it too, to authenticated callers.
    pub metrics_listen: Option<SocketAddr>,
    /// The URL at which clients reach this coordinator. Standbys refer their callers to the leader's.
    pub url: Option<String>,
    /// The other coordinators' URLs, for jobs and login nodes. By default they are looked for beside the NATS servers.
    pub other_urls: Option<Vec<String>>,
    /// A file with an extra administrator's token, which never expires.
    pub token_file: Option<PathBuf>,
    /// Allows `listen` without `tls` on an address other than loopback, for use behind a TLS proxy.
    pub allow_plain_http: bool,
    /// Administrators besides root and the coordinator's own user.
    pub administrators: Vec<String>,
    /// The file with the secret that the cluster's NATS keys are derived from.
    pub secret_file: Option<PathBuf>,
    /// The limit on each user's API requests.
    pub requests_per_second: NonZeroU32,
    /// A node that has not reported for this long gets no new task.
    #[serde(with = "duration_text")]
    pub silent_after: Duration,
    /// An allocated GPU that has been unused for this long is shown as idle, and so is a job with only such GPUs.
    #[serde(with = "duration_text")]
    pub idle_after: Duration,
    /// A finished job leaves memory for the archive after this long.
    #[serde(with = "duration_text")]
    pub archive_after: Duration,
    /// A job is deleted from the archive after this long. Zero keeps it for ever. If unset, NATS's setting is left
    /// alone.
    #[serde(with = "optional_duration")]
    pub keep_history: Option<Duration>,
    /// How long a finished job's inherited variables are kept, for `neap rerun`. Zero keeps them as long as the job.
    #[serde(with = "duration_text")]
    pub keep_variables: Duration,
    /// The least that the journal grows between two snapshots.
    #[serde(with = "optional_size")]
    pub snapshot_every: Option<u64>,
    /// How many NATS servers store the journal. The default is 3 in a cluster of servers.
    pub journal_replicas: Option<NonZeroU8>,
    /// A program that takes mail in place of the host's.
    pub sendmail: Option<PathBuf>,
    /// The sender of mail. The default is neap at this host.
    pub mail_from: Option<String>,
    pub tls: Option<Tls>,
    pub nats: NatsConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket: SYSTEM_SOCKET.into(),
            listen: None,
            metrics_listen: None,
            url: None,
            other_urls: None,
            token_file: None,
            allow_plain_http: false,
            administrators: Vec::new(),
            secret_file: None,
            requests_per_second: NonZeroU32::new(2000).expect("it is not zero"),
            silent_after: Duration::from_secs(15),
            idle_after: Duration::from_secs(300),
            archive_after: Duration::from_secs(3600),
            keep_history: None,
            keep_variables: Duration::from_secs(7 * 86_400),
            snapshot_every: None,
            journal_replicas: None,
            sendmail: None,
            mail_from: None,
            tls: None,
            nats: NatsConfig::default(),
        }
    }
}

impl Config {
    /// Returns how long inherited variables are kept, which is never longer than the history. Zero means for ever.
    pub(crate) fn keep_variables(&self) -> Duration {
        let limits = [self.keep_variables, self.keep_history.unwrap_or(DEFAULT_HISTORY)];
        limits.into_iter().filter(|limit| !limit.is_zero()).min().unwrap_or_default()
    }

    pub(crate) fn keys(&self) -> Result<Option<Keys>> {
        self.secret_file.as_deref().map(Keys::read).transpose()
    }

    pub(crate) fn file_token(&self) -> Result<Option<String>> {
        let Some(file) = &self.token_file else { return Ok(None) };
        let token = text_file::read(file)?.trim().to_owned();
        ensure!(token.len() >= MIN_TOKEN_LENGTH, "{} must hold at least {MIN_TOKEN_LENGTH} characters", file.display());
        Ok(Some(token))
    }

    pub(crate) fn mailer(&self) -> Result<Mailer> {
        let is_address = |text: &String| matches!(text.parse(), Ok(Recipient::Mail(address)) if address == *text);
        ensure!(self.mail_from.iter().all(is_address), "`mail_from` is not valid; write it like neap@lab.example");
        let from = self.mail_from.clone().map_or_else(|| host_name().map(|host| format!("neap@{host}")), Ok)?;
        let sendmail = match (&self.sendmail, std::env::var_os("NEAP_MAIL_SOCKET")) {
            (Some(program), _) => Sendmail::Program(program.clone()),
            (None, Some(socket)) => Sendmail::Service(socket.into()),
            (None, None) => Sendmail::Program(HOST_SENDMAIL.into()),
        };
        Ok(Mailer { sendmail, from })
    }

    pub(crate) fn pin(&self) -> Result<Option<String>> {
        Ok(self.tls.as_ref().map(Tls::pin).transpose()?.flatten())
    }

    /// The URLs at which other hosts reach the coordinators, this one first.
    pub(crate) fn urls(&self) -> Result<Vec<String>> {
        let listen = self.listen.filter(|address| !address.ip().is_loopback() && address.port() != 0);
        let own = match (&self.url, listen) {
            (Some(url), _) => url.trim_end_matches('/').to_owned(),
            (None, Some(address)) => {
                let host = if address.ip().is_unspecified() { host_name()? } else { address.ip().to_string() };
                let scheme = if self.tls.is_some() { "https" } else { "http" };
                format!("{scheme}://{}", host_and_port(&host, address.port()))
            }
            (None, None) => return Ok(Vec::new()),
        };
        let others = self.other_urls.clone().unwrap_or_else(|| urls_beside_nats(&own, &self.nats.url));
        Ok([own.clone()].into_iter().chain(others.into_iter().filter(|other| *other != own)).collect())
    }

    pub(crate) fn settings(&self, keys: Option<&Keys>) -> Result<Settings> {
        let (host, socket) = (host_name()?, std::path::absolute(&self.socket)?);
        Ok(Settings {
            address: self.url.clone().unwrap_or_else(|| format!("{host}:{}", socket.display())),
            silent_after: self.silent_after,
            snapshot_every: self.snapshot_every.unwrap_or(DEFAULT_SNAPSHOT_EVERY),
            idle_after: self.idle_after,
            credentials: JobCredentials::new(self)?.into(),
            // `keep_variables` only starts to run once a job is archived, so a short one must shorten the wait in
            // memory too.
            archive_after: Some(self.keep_variables / 7)
                .filter(|most| !most.is_zero())
                .map_or(self.archive_after, |most| most.min(self.archive_after)),
            // Without a secret, each leader generates its own authority, which nodes learn from its first commands.
            authority: keys
                .map_or_else(Authority::generate, |keys| Authority::from_seed(&keys.derive("gateway passes")))
                .into(),
        })
    }
}

/// Returns `own` with each NATS server's host, if it has one of them, as it does after `neap init`. Only TLS makes it
/// safe to send a token to a guessed address.
fn urls_beside_nats(own: &str, nats: &str) -> Vec<String> {
    let hosts = nats.split(',').filter_map(|url| Some(url.trim().split_once("://")?.1.rsplit_once(':')?.0));
    match own.strip_prefix("https://").and_then(|address| address.rsplit_once(':')) {
        Some((host, port)) if hosts.clone().any(|each| each == host) => {
            hosts.map(|host| format!("https://{host}:{port}")).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coordinators_are_looked_for_beside_nats_only_if_this_one_is() {
        let urls = |url: &str| {
            let nats = NatsConfig { url: "tls://a:4222,tls://[fd00::1]:4222".to_owned(), ..NatsConfig::default() };
            Config { url: Some(url.to_owned()), nats, ..Config::default() }.urls().unwrap()
        };
        assert_eq!(urls("https://[fd00::1]:7410"), ["https://[fd00::1]:7410", "https://a:7410"]);
        assert_eq!(urls("https://proxy:443"), ["https://proxy:443"]);
        assert_eq!(urls("http://a:7410"), ["http://a:7410"]);
    }
}
