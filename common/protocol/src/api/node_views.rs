//! The API's views of nodes and GPUs.

use neap_spec::hardware::GpuActivity;
use neap_spec::ids::{JobId, NodeName};
use neap_spec::states::Tier;
use neap_spec::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

words!(NodeState { Ready = "ready", Drained = "drained", Silent = "silent", Unfit = "unfit" });

words!(GpuState {
    Free = "free",
    Busy = "busy",
    Drained = "drained",
    Foreign = "foreign",
    Lost = "lost",
    Stuck = "stuck",
    Faulty = "faulty",
    Dirty = "dirty",
    Mig = "mig",
    Unknown = "unknown",
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeView {
    pub name: NodeName,
    pub state: NodeState,
    pub drained: bool,
    /// Why the node is drained or is to be, in the words of neap or of an administrator.
    pub drain_reason: Option<String>,
    /// The time of a planned drain.
    pub drain_at: Option<String>,
    /// The waiting job that the node is reserved for.
    pub reserved_for: Option<JobId>,
    /// The advance reservation that has the node now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
    /// The one that will have it next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_reservation: Option<String>,
    pub labels: Vec<String>,
    pub simulated: bool,
    pub address: String,
    pub cores: u32,
    pub cores_used: u64,
    pub memory_bytes: u64,
    pub memory_used_bytes: u64,
    pub gpus: Vec<GpuView>,
    /// The kinds of isolation that the node cannot enforce, among `users`, `GPUs`, `cores`, `memory`, `ports` and
    /// `tmp`.
    pub unenforced: Vec<String>,
    pub note: Option<String>,
    /// The agent has only just started, and does not know its GPUs yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaiting_driver: bool,
    /// `null` if the node has not reported since this coordinator became the leader.
    pub reported_seconds_ago: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuView {
    pub index: u32,
    pub uuid: String,
    pub model: String,
    pub memory: Option<u64>,
    pub state: GpuState,
    /// Why the GPU is `faulty`, `lost`, `dirty` or `mig`, or why it was drained.
    pub reason: Option<String>,
    pub drained: bool,
    pub job: Option<JobId>,
    pub tier: Option<Tier>,
    /// Set if this is a MIG instance, to its profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig: Option<String>,
    /// The tasks that each have a share of it. `job` and `tier` are then one of theirs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<GpuShareView>,
    /// How long the GPU has been allocated but unused, once that exceeds the coordinator's `idle_after`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_seconds: Option<u64>,
    #[serde(flatten)]
    pub activity: GpuActivity,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuShareView {
    pub job: JobId,
    pub tier: Tier,
    pub memory_bytes: u64,
}
