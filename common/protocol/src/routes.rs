//! The messages between the coordinator and the gateways. Their format number is [`crate::wire::FORMAT`].

use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use crate::token::TokenHash;
use crate::tunnel::{Fingerprint, Pass, Tunnel};

/// The longest that a gateway goes without reporting.
pub const GATEWAY_HEARTBEAT: Duration = Duration::from_secs(1);

/// The routing table, sent to each gateway on every change and every second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    pub format: u32,
    pub journal: String,
    /// The journal's era and sequence.
    pub at: (u64, u64),
    /// Every unfinished inference job.
    pub jobs: Vec<JobId>,
    /// The routes that the gateway may lack. Those that do not fit come in a later message.
    pub changed: Vec<Route>,
    /// A tunnel pass for each instance of the gateway that has reported a key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passes: Vec<Pass>,
    /// The users' tokens, unless the gateway already has this version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<KnownTokens>,
}

/// Every user's tokens, including those of users who own no model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownTokens {
    /// The [`Routes::at`] of the last change to the tokens.
    pub version: (u64, u64),
    /// Each token's expiry, by [`TokenHash::prefix`].
    pub expiries: BTreeMap<u64, Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub job: JobId,
    /// The [`Routes::at`] of the route's last change.
    pub version: (u64, u64),
    pub name: String,
    pub owner: String,
    /// When the job was submitted, in seconds since 1970.
    pub created: u64,
    pub public: bool,
    /// The paths that `--expose` has opened.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exposed: Vec<String>,
    /// The owner's tokens, and when each expires.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tokens: BTreeMap<TokenHash, Time>,
    pub is_paused: bool,
    pub max_wait: Duration,
    pub ready: Vec<Target>,
    /// Replicas that get no new request. Each is sent SIGTERM once every gateway has released it.
    pub draining: Vec<TaskId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub task: TaskId,
    pub address: String,
    pub port: u16,
    /// The replica's node is silent, so it is used only if no other replica is ready.
    pub is_silent: bool,
    /// If this is set, `port` is closed to gateways and they must use the tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GatewayReport {
    pub format: u32,
    /// Identifies one start of the gateway. An instance that is finishing its requests may share a name with its
    /// successor.
    pub run: String,
    pub url: String,
    /// The journal that the ids below belong to.
    pub journal: Option<String>,
    pub loads: Vec<Load>,
    /// This is the instance's final report, and it has no request left.
    pub has_left: bool,
    /// The fingerprint of the gateway's tunnel key. A gateway without one cannot use tunnels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Fingerprint>,
    /// The version of [`KnownTokens`] that the gateway has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_version: Option<(u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub job: JobId,
    /// The version of the route that the gateway has.
    pub version: (u64, u64),
    /// Requests in flight or waiting. It is at least 1 if any has arrived since the last report.
    pub requests: u32,
    /// The replicas that have requests in flight, and how many.
    pub busy: Vec<(TaskId, u32)>,
    /// Draining replicas that have no request in flight.
    pub released: Vec<TaskId>,
}

/// Gateways are named by the same rule as nodes.
pub type GatewayName = NodeName;

/// Allows only plain characters, since a gateway's URL is shown to people and pasted into commands.
pub fn check_url(url: &str) -> Result<(), String> {
    let rest = url.strip_prefix("http://").or(url.strip_prefix("https://")).unwrap_or_default();
    let is_plain = |each: char| each.is_ascii_alphanumeric() || "-._~:/[]%".contains(each);
    if (1..=256).contains(&rest.len()) && rest.chars().all(is_plain) {
        return Ok(());
    }
    Err(format!("{url:?} will not do as a gateway's url; write it like https://models.example.org"))
}
