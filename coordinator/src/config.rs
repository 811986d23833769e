//! `coordinator.toml`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use neap_common::api::SYSTEM_SOCKET;
use neap_common::bus::NatsConfig;
use neap_common::units::duration_text;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub socket: PathBuf,
    /// Also serve the API over TCP, to whoever has the token in `token_file`.
    pub listen: Option<SocketAddr>,
    pub token_file: Option<PathBuf>,
    /// Besides root and the coordinator's own user.
    pub administrators: Vec<String>,
    /// A node that has not reported for this long is offered to nobody.
    #[serde(with = "duration_text")]
    pub silent_after: Duration,
    pub nats: NatsConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket: SYSTEM_SOCKET.into(),
            listen: None,
            token_file: None,
            administrators: Vec::new(),
            silent_after: Duration::from_secs(15),
            nats: NatsConfig::default(),
        }
    }
}
