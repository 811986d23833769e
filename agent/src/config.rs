//! The agent's configuration file, `agent.toml`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use neap_service::bus::NatsConfig;
use neap_service::host::{host_name, short_host_name};
use neap_spec::ids::NodeName;
use neap_spec::labels::parse_labels;
use neap_spec::units::{duration_text, optional_size};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub name: Option<NodeName>,
    pub address: Option<String>,
    pub state_dir: PathBuf,
    /// Upper limits on the cores and memory that the node offers.
    pub cores: Option<u32>,
    #[serde(with = "optional_size")]
    pub memory: Option<u64>,
    /// Labels that a job's `--constraint` or a queue can require.
    pub labels: Vec<String>,
    /// Programs that may use a GPU without taking it out of service.
    pub ignore_programs: Vec<String>,
    #[serde(with = "optional_size")]
    pub output_cap: Option<u64>,
    /// Disk space preallocated for task output, to use when the disk is full.
    #[serde(with = "optional_size")]
    pub output_reserve: Option<u64>,
    /// How long an ended task's output is kept. Zero keeps it forever.
    #[serde(with = "duration_text")]
    pub keep_output: Duration,
    /// A task that survives SIGKILL for this long counts as ended, and its GPUs as stuck.
    #[serde(with = "duration_text")]
    pub stuck_after: Duration,
    /// Whether tasks stop with the agent, as in `neap up`. By default they outlive it.
    pub stop_tasks_on_exit: bool,
    pub run_as: RunAs,
    /// Whether root's own jobs run, under `run_as = "user"`.
    pub allow_root: bool,
    /// Whether to confine tasks, where a launcher can.
    pub confine: bool,
    /// More devices that every task may open, as systemd's `DeviceAllow` names them.
    pub devices: Vec<String>,
    /// `None` is `/var/cache/neap-images` where jobs run as their users, and otherwise a folder in `state_dir`.
    pub image_cache: Option<PathBuf>,
    #[serde(with = "optional_size")]
    pub image_cache_size: Option<u64>,
    /// Where the CDI specification of the GPUs may be. A later folder wins.
    pub cdi_folders: Vec<PathBuf>,
    pub prolog: Option<PathBuf>,
    pub epilog: Option<PathBuf>,
    pub health: Option<PathBuf>,
    #[serde(with = "duration_text")]
    pub health_every: Duration,
    /// The timeout for one run of the prolog, epilog or health script.
    #[serde(with = "duration_text")]
    pub script_limit: Duration,
    /// The address that serves `/metrics`, without authentication.
    pub metrics_listen: Option<SocketAddr>,
    pub nats: NatsConfig,
    pub simulate: Option<Simulated>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: None,
            address: None,
            state_dir: "/var/lib/neap-agent".into(),
            cores: None,
            memory: None,
            labels: Vec::new(),
            ignore_programs: Vec::new(),
            output_cap: None,
            output_reserve: None,
            keep_output: Duration::from_secs(30 * 86_400),
            stuck_after: Duration::from_secs(60),
            stop_tasks_on_exit: false,
            run_as: RunAs::User,
            allow_root: false,
            confine: true,
            devices: Vec::new(),
            image_cache: None,
            image_cache_size: None,
            cdi_folders: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
            prolog: None,
            epilog: None,
            health: None,
            health_every: Duration::from_secs(300),
            script_limit: Duration::from_secs(60),
            metrics_listen: None,
            nats: NatsConfig::default(),
            simulate: None,
        }
    }
}

impl Config {
    pub(crate) fn address(&self) -> Result<String> {
        self.address.clone().map_or_else(host_name, Ok)
    }

    pub(crate) fn labels(&self) -> Result<Vec<String>> {
        parse_labels(self.labels.iter().map(String::as_str)).map_err(|problem| anyhow!("in `labels`, {problem}"))
    }

    /// The configured scripts, each with its key in the file.
    pub fn scripts(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let all = [("prolog", &self.prolog), ("epilog", &self.epilog), ("health", &self.health)];
        all.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?)))
    }

    pub fn check(&self) -> Result<()> {
        self.labels()?;
        for (key, path) in self.scripts().chain(self.image_cache.as_deref().map(|path| ("image_cache", path))) {
            ensure!(path.is_absolute(), "`{key}` must be a full path, from /");
        }
        ensure!(!self.script_limit.is_zero(), "no script ends in no time; raise `script_limit`");
        ensure!(!self.health_every.is_zero(), "`health_every` cannot be zero; leave `health` out to run no script");
        for device in &self.devices {
            let is_device = ["/dev/", "char-", "block-"].iter().any(|start| device.starts_with(start));
            ensure!(
                is_device && !device.contains(char::is_whitespace),
                "`devices` takes paths in /dev/, or char-NAME with a name from /proc/devices, not {device:?}"
            );
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RunAs {
    /// Each job runs as its own user.
    User,
    /// Every job runs as the agent's account, unconfined. This is for people who trust each other.
    Agent,
}

/// Simulated GPUs. With them, `cores` and `memory` may exceed what the host has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Simulated {
    pub gpus: u8,
    pub model: String,
    /// Of each GPU.
    #[serde(with = "optional_size")]
    pub memory: Option<u64>,
}

impl Default for Simulated {
    fn default() -> Self {
        Self { gpus: 8, model: "H100".to_owned(), memory: Some(80 << 30) }
    }
}

pub fn default_name() -> Result<NodeName> {
    short_host_name()?.try_into().map_err(|problem| anyhow!("{problem}; set `name` in the agent's configuration"))
}
