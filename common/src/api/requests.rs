//! What clients send.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::{Bound, Limit};
use crate::text::OsText;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobKind {
    #[default]
    Training,
    Inference,
}

/// A new job. What is left out takes the default of the command-line flag with the same name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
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
    pub nodes: Option<u32>,
    pub time: Option<String>,
    pub preemptible: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requeue: bool,
    pub range: RangeRequest,
    pub command: Vec<OsText>,
    pub directory: Option<OsText>,
    pub environment: Option<Vec<(OsText, OsText)>>,
    pub umask: Option<u32>,
}

/// An inference job's range, with each end in GPUs or in replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RangeRequest {
    pub min_gpu: Option<u32>,
    pub max_gpu: Option<u32>,
    pub min_replicas: Option<u32>,
    pub max_replicas: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LimitsChange {
    pub user: String,
    pub bank: Option<String>,
    /// `null` returns a limit to the policy's defaults.
    pub limits: BTreeMap<Limit, Option<Bound>>,
}
