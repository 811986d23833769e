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

/// Sent to each gateway on a change, and every second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    pub format: u32,
    pub journal: String,
    /// The journal's era and sequence.
    pub at: (u64, u64),
    /// Every unfinished inference job.
    pub jobs: Vec<JobId>,
    /// Those that the gateway is not known to have. What does not fit in the message comes in a later one.
    pub changed: Vec<Route>,
    /// One for each run of the gateway that has reported a key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passes: Vec<Pass>,
    /// Unless the gateway is known to have them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<KnownTokens>,
}

/// Every user's tokens, whether or not they open a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownTokens {
    /// The [`Routes::at`] of their last change.
    pub version: (u64, u64),
    /// By [`TokenHash::prefix`].
    pub expiries: BTreeMap<u64, Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub job: JobId,
    /// The [`Routes::at`] of its last change.
    pub version: (u64, u64),
    pub name: String,
    pub owner: String,
    /// Seconds since 1970.
    pub created: u64,
    pub public: bool,
    /// The paths that `--expose` has opened.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exposed: Vec<String>,
    /// Its owner's tokens, and when each expires.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tokens: BTreeMap<TokenHash, Time>,
    #[serde(default)]
    pub is_paused: bool,
    pub max_wait: Duration,
    pub ready: Vec<Target>,
    /// These are never ready again, and get SIGTERM once every gateway has released them.
    pub draining: Vec<TaskId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub task: TaskId,
    pub address: String,
    pub port: u16,
    /// Its node has fallen silent, so it is the last resort.
    pub is_silent: bool,
    /// With one, `port` is closed to gateways.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GatewayReport {
    pub format: u32,
    /// Differs for each start. A gateway that is finishing its requests may share its name with its successor.
    pub run: String,
    pub url: String,
    /// The journal that the ids below belong to.
    pub journal: Option<String>,
    pub loads: Vec<Load>,
    /// Its last report: it has no request left.
    pub has_left: bool,
    /// A gateway from before tunnels has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Fingerprint>,
    /// Of the [`KnownTokens`] that it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_version: Option<(u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub job: JobId,
    /// Of the route that the gateway has.
    pub version: (u64, u64),
    /// In flight or waiting now; and at least 1 if any has come since the last report.
    pub requests: u32,
    /// The replicas that have requests in flight, and how many.
    pub busy: Vec<(TaskId, u32)>,
    /// Draining replicas that have none.
    pub released: Vec<TaskId>,
}

/// Gateways are named by the same rule as nodes.
pub type GatewayName = NodeName;

/// A gateway's URL is shown to people and pasted into commands.
pub fn check_url(url: &str) -> Result<(), String> {
    let rest = url.strip_prefix("http://").or(url.strip_prefix("https://")).unwrap_or_default();
    let is_plain = |each: char| each.is_ascii_alphanumeric() || "-._~:/[]%".contains(each);
    if (1..=256).contains(&rest.len()) && rest.chars().all(is_plain) {
        return Ok(());
    }
    Err(format!("{url:?} will not do as a gateway's url; write it like https://models.example.org"))
}
