//! The API's views of inference jobs and gateways.

use neap_spec::ids::NodeName;
use neap_spec::states::RolloutState;
use neap_spec::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

words!(
    /// Whether a live replica gets requests. `running` means that it has no `--ready` path and has not yet listened on
    /// its port.
    ReplicaState { Running = "running", Loading = "loading", Ready = "ready", Unready = "unready", Draining = "draining" }
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReplicaView {
    /// `null` before the replica runs, and once it has been sent SIGTERM.
    pub state: Option<ReplicaState>,
    pub version: u32,
    /// Requests in flight, as the gateways last reported.
    pub requests: u32,
    pub last_error: Option<String>,
    /// The task's rank, if its replica spans nodes. Rank 0 gets the requests, and the others show its state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServingView {
    pub ready_replicas: u32,
    /// The job's maximum, or with `target_concurrency`, the number that its load needs.
    pub wanted_replicas: u32,
    /// The current version, from 1. A new version becomes current once one of its replicas has passed its trial.
    pub version: u32,
    /// The last update that replaced replicas.
    pub rollout: Option<RolloutView>,
    pub ready: Option<String>,
    pub startup_limit: String,
    pub unready_limit: String,
    pub drain: String,
    pub max_wait: String,
    pub public: bool,
    /// The paths that callers other than the owner may reach, in addition to the inference routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expose: Vec<String>,
    pub target_concurrency: Option<u32>,
    pub cooldown: String,
    /// Whether the minimum's replicas are kept on different nodes where they can be.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spread: bool,
    /// The users, and the banks after `@`, who may call the model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub share: Vec<String>,
    /// Each is `N` or `USER=N`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caller_limit: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_hand_over: bool,
    /// Whether the current version's server can continue another replica's reply, once a gateway has probed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub can_continue: Option<bool>,
}

/// One caller's requests to one model, on one day.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CallRecord {
    /// The day in UTC, or with `whole_month`, the first of the month.
    pub date: String,
    pub whole_month: bool,
    pub model: String,
    pub owner: String,
    /// A user, `(anonymous)` or `(token file)`.
    pub caller: String,
    #[serde(flatten)]
    pub counts: crate::routes::CallCounts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutView {
    pub version: u32,
    pub state: RolloutState,
    /// The number of replicas that run another version.
    pub outdated: u32,
    /// Why the rollout stopped.
    pub message: Option<String>,
}

/// What an update would do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Forecast {
    pub replaces_replicas: bool,
    /// There is no room for an extra replica, so the rollout must wait or go below the minimum.
    pub lacks_room: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GatewayView {
    pub name: NodeName,
    pub url: String,
    /// `null` if the gateway has not reported since this coordinator became the leader.
    pub reported_seconds_ago: Option<u64>,
}
