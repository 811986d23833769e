//! What clients send.

use std::collections::BTreeMap;

use neap_policy::{Bound, Limit};
use neap_spec::environment::{Choices, Setting, Surroundings};
use neap_spec::ids::JobId;
use neap_spec::is_default;
use neap_spec::job::JobKind;
use neap_spec::program::Window;
use neap_spec::text::OsText;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A new job. What is left out takes the default of the command-line flag with the same name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("examples" = [
    { "command": ["hostname"], "gpus": 1, "time": "1h", "array": "1-4%2" },
    { "kind": "inference", "name": "llama", "command": ["serve"], "range": { "min_gpu": 1, "max_gpu": 2 } }
]))]
pub struct Submission {
    pub kind: JobKind,
    pub name: Option<String>,
    pub user: Option<String>,
    pub bank: Option<String>,
    pub gpus: Option<u32>,
    pub cores: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub gpu_model: Option<String>,
    pub grace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub constraint: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub nice: u32,
    pub nodes: Option<u32>,
    pub time: Option<String>,
    pub preemptible: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requeue: bool,
    pub range: RangeRequest,
    #[serde(skip_serializing_if = "is_default")]
    pub serving: ServingRequest,
    pub command: Vec<OsText>,
    pub directory: Option<OsText>,
    pub environment: Option<Vec<(OsText, OsText)>>,
    pub umask: Option<u32>,
    /// Like `1-100%8`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<JobName>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_any: Vec<JobName>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_failure: Vec<JobName>,
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u32,
    /// Like `USR1@60s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    /// A script's text. The first word of `command` is then only its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub script: Option<OsText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<OsText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<OsText>,
    /// The command gets a terminal of this size, as the session `main`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminal: Option<Window>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hang_up_after: Option<String>,
    /// Which parts of `environment` and `directory` were asked for. The rest counts as inherited.
    #[serde(skip_serializing_if = "is_default")]
    pub chosen: Choices,
    /// The submitter will follow the output as the reader `run`, and each task is to wait for that.
    #[serde(skip_serializing_if = "is_default")]
    pub attached: bool,
}

/// An id, an element of an array like `7_3`, or an unfinished inference job's name.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a job's id or name")]
pub enum JobName {
    Id(JobId),
    Text(String),
}

impl std::fmt::Display for JobName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Id(id) => id.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rerun {
    /// Of an array, only the elements that failed or were cancelled.
    pub failed: bool,
    /// In place of what it had, as are the rest.
    pub time: Option<String>,
    pub gpus: Option<u32>,
    pub cores: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub gpu_model: Option<String>,
    pub grace: Option<String>,
    /// As `--env`: each is a name, and a value or `null`.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<Setting>,
    /// Needed once the job's inherited variables have been forgotten.
    #[serde(skip_serializing_if = "is_default")]
    pub caller: Option<Surroundings>,
}

/// An inference job's range, with each end in GPUs or in replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RangeRequest {
    pub min_gpu: Option<u32>,
    pub max_gpu: Option<u32>,
    pub min_replicas: Option<u32>,
    pub max_replicas: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServingRequest {
    /// Empty for none.
    pub ready: Option<String>,
    pub startup_limit: Option<String>,
    pub unready_limit: Option<String>,
    pub drain: Option<String>,
    pub max_wait: Option<String>,
    pub public: Option<bool>,
    /// The paths that callers other than the owner may reach, beside inference routes. It replaces the earlier list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose: Option<Vec<String>>,
    /// 0 for none.
    pub target_concurrency: Option<u32>,
    pub cooldown: Option<String>,
}

/// A change to a job. What is left out stays as it is, and an empty one restarts every replica.
/// Training takes only `time` and `nice`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Update {
    pub gpus: Option<u32>,
    pub cores: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub gpu_model: Option<String>,
    pub grace: Option<String>,
    pub range: RangeRequest,
    pub serving: ServingRequest,
    pub command: Option<Vec<OsText>>,
    pub directory: Option<OsText>,
    pub environment: Option<Vec<(OsText, OsText)>>,
    pub umask: Option<u32>,
    /// As `--env`: each is a name, and a value or `null`.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<Setting>,
    #[serde(skip_serializing_if = "is_default")]
    pub clean_env: Option<bool>,
    /// What a new command inherits, where the job has not chosen otherwise.
    #[serde(skip_serializing_if = "is_default")]
    pub caller: Option<Surroundings>,
    /// Where there is no room for one more replica, go below the minimum, and do not wait for room.
    pub below_minimum: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nice: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitsChange {
    pub user: String,
    pub bank: Option<String>,
    /// `null` returns a limit to the policy's defaults.
    pub limits: BTreeMap<Limit, Option<Bound>>,
}
