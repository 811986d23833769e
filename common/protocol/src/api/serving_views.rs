//! What the coordinator answers about serving.

use neap_spec::ids::NodeName;
use neap_spec::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

words!(
    /// Whether a live replica gets requests. One that is `running` has no `--ready`, and has never listened.
    ReplicaState { Running = "running", Loading = "loading", Ready = "ready", Unready = "unready", Draining = "draining" }
);

words!(RolloutState { Rolling = "rolling", Done = "done", Stopped = "stopped" });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReplicaView {
    /// `null` before it runs, and once it has been sent SIGTERM.
    pub state: Option<ReplicaState>,
    pub version: u32,
    /// As the gateways last reported.
    pub requests: u32,
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServingView {
    pub ready_replicas: u32,
    /// The maximum, or under `target_concurrency` what its load needs.
    pub wanted_replicas: u32,
    /// From 1. A new version counts here once one replica of it has been ready.
    pub version: u32,
    /// The last update that replaced replicas.
    pub rollout: Option<RolloutView>,
    pub ready: Option<String>,
    pub startup_limit: String,
    pub unready_limit: String,
    pub drain: String,
    pub max_wait: String,
    pub public: bool,
    /// The paths that callers other than the owner may reach, beside inference routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expose: Vec<String>,
    pub target_concurrency: Option<u32>,
    pub cooldown: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutView {
    pub version: u32,
    pub state: RolloutState,
    /// Replicas of other versions.
    pub outdated: u32,
    /// Why it stopped.
    pub message: Option<String>,
}

/// What an update would do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Forecast {
    pub replaces_replicas: bool,
    /// There is no room for one more replica, so it must go below the minimum, or wait.
    pub lacks_room: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GatewayView {
    pub name: NodeName,
    pub url: String,
    /// `null` if it has not reported since this coordinator took the lead.
    pub reported_seconds_ago: Option<u64>,
}
