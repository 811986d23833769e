//! The API's view of a queue.

use neap_spec::ids::NodeName;
use neap_spec::job::JobKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QueueView {
    pub name: String,
    /// Jobs that name no queue go into this one.
    pub default: bool,
    pub priority: u32,
    /// The only kind of job that it accepts.
    pub kind: Option<JobKind>,
    /// The banks that may use it, with those below them. If empty, every bank may.
    pub banks: Vec<String>,
    pub labels: Vec<String>,
    pub default_time: Option<String>,
    pub max_time: Option<String>,
    /// The nodes that have its labels.
    pub nodes: Vec<NodeName>,
    /// Jobs that are starting, running or stopping. Each element of an array counts.
    pub running: u64,
    /// Jobs that are held, queued or paused.
    pub waiting: u64,
}
