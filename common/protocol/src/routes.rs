//! The messages between the coordinator and the gateways. Their format number is [`crate::wire::FORMAT`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::is_default;
use neap_spec::serving::CallerLimits;
use neap_spec::units::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::token::TokenHash;
use crate::tunnel::{Fingerprint, Pass, Tunnel};

/// The longest that a gateway goes without reporting.
pub const GATEWAY_HEARTBEAT: Duration = Duration::from_secs(1);
/// The most names of one model that are routed, and the longest.
pub const MAX_LISTED_NAMES: usize = 500;
pub const MAX_LISTED_NAME_BYTES: usize = 256;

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
    /// The pages of users' tokens that the gateway may lack. Those that do not fit come in a later message.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub token_pages: BTreeMap<u8, TokenPage>,
    /// The digests of all pages, combined with XOR. It tells a gateway when it has them all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tokens_digest: u64,
    /// The number of the last [`UsageBatch`] that is stored, for each instance of the gateway, by run id.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub stored_usage: BTreeMap<String, u64>,
}

/// The tokens of some users, whether or not they own a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenPage {
    /// It is 0 for an empty page.
    pub digest: u64,
    pub users: Vec<TokenHolder>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenHolder {
    pub user: String,
    /// The banks that the user is in, and all that are above those.
    pub banks: BTreeSet<String>,
    /// When each token expires.
    pub tokens: BTreeMap<TokenHash, Time>,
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
    /// Whether the owner has turned hand-over off, so that requests pass unchanged and are sent once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_verbatim: bool,
    /// The version of the model that new replicas get. Without one, no replica is to come, so replies stay and drain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_version: Option<u32>,
    /// The versions that have a replica, or may get one. A reply that another version began is lost.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub versions: BTreeSet<u32>,
    /// How many replicas have started and are not ready yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub loading: u32,
    /// The replica of a new version. The rollout goes on once every gateway reports that it [`Load::passed`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial: Option<TaskId>,
    /// A version that has replaced another, and has not yet answered a client.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probation: Option<u32>,
    /// How long a replica may make no progress.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stall_limit: Option<Duration>,
    /// The names that the model's servers list, and whether another user had each of them first.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub listed: BTreeMap<String, bool>,
    /// The users, and the banks after `@`, with whom the model is shared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub share: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub caller_limits: CallerLimits,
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
    /// The version of the model. A reply is continued only by the version that began it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: u32,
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
    /// The digest of each [`TokenPage`] that the gateway has, unless the page is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_pages: Option<BTreeMap<u8, u64>>,
    /// Sent in every report until [`Routes::stored_usage`] has its number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<UsageBatch>,
}

/// The requests that have ended since the batch before. An instance numbers its batches from 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageBatch {
    pub number: u64,
    pub calls: Vec<Calls>,
}

/// One caller's use of one model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calls {
    pub model: String,
    pub owner: String,
    pub caller: String,
    pub counts: CallCounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CallCounts {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

impl std::ops::AddAssign for CallCounts {
    /// Saturates, since the counts of tokens are whatever a server says.
    fn add_assign(&mut self, more: Self) {
        self.requests = self.requests.saturating_add(more.requests);
        self.prompt_tokens = self.prompt_tokens.saturating_add(more.prompt_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(more.completion_tokens);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// Replicas that fail good requests, and how. One gateway's word restarts them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failing: Vec<(TaskId, String)>,
    /// Replicas that have sent nothing for [`Route::stall_limit`]. They may be busy with another gateway's requests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stalled: Vec<TaskId>,
    /// [`Route::trial`], once it has answered requests well.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passed: Option<TaskId>,
    /// [`Route::probation`], and whether it works, once clients' requests have shown that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probation: Option<(u32, bool)>,
    /// [`Route::next_version`], and whether its server can continue a reply, once a probe has shown that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub can_continue: Option<(u32, bool)>,
    /// The names that the replicas list, if they are not those of [`Route::listed`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listed: Option<BTreeSet<String>>,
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
