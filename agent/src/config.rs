//! `agent.toml`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use neap_common::bus::NatsConfig;
use neap_common::host::{host_name, short_host_name};
use neap_common::ids::NodeName;
use neap_common::units::{duration_text, optional_size};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub name: Option<NodeName>,
    pub address: Option<String>,
    pub state_dir: PathBuf,
    /// Offer at most this many cores, and this much memory.
    pub cores: Option<u32>,
    #[serde(with = "optional_size")]
    pub memory: Option<u64>,
    /// Programs that may use a GPU without taking it out of service.
    pub ignore_programs: Vec<String>,
    #[serde(with = "optional_size")]
    pub output_cap: Option<u64>,
    /// How long an ended task's output is kept. Zero keeps it for good.
    #[serde(with = "duration_text")]
    pub keep_output: Duration,
    /// A task that outlives SIGKILL by this long counts as ended, and its GPUs as stuck.
    #[serde(with = "duration_text")]
    pub stuck_after: Duration,
    /// For a cluster that lives only as long as its agents. Otherwise tasks outlive the agent.
    pub stop_tasks_on_exit: bool,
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
            ignore_programs: Vec::new(),
            output_cap: None,
            keep_output: Duration::from_secs(30 * 86_400),
            stuck_after: Duration::from_secs(60),
            stop_tasks_on_exit: false,
            nats: NatsConfig::default(),
            simulate: None,
        }
    }
}

impl Config {
    pub(crate) fn address(&self) -> Result<String> {
        self.address.clone().map_or_else(host_name, Ok)
    }
}

/// Pretend GPUs. The node's `cores` and `memory` are then taken at their word too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Simulated {
    pub gpus: u8,
    pub model: String,
}

impl Default for Simulated {
    fn default() -> Self {
        Self { gpus: 8, model: "H100".to_owned() }
    }
}

pub fn default_name() -> Result<NodeName> {
    short_host_name()?.try_into().map_err(|problem| anyhow!("{problem}; set `name` in the agent's configuration"))
}
