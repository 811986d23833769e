//! Steps, which are processes that a job starts on its own nodes, and signals to a job.

use neap_spec::ids::NodeName;
use neap_spec::image::ImageOptions;
use neap_spec::program::SignalTarget;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::tunnel::Fingerprint;

/// The most processes of one step on one node.
pub const MAX_PROCESSES_PER_NODE: u32 = 1024;

/// A request for room in a running job. The caller then connects to each node to start the processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StepRequest {
    pub name: String,
    /// What the step takes of each of its nodes, in the order of their ranks.
    pub shares: Vec<Share>,
    /// The nodes to choose from [default: all of the job's].
    pub nodes: Vec<NodeName>,
    /// The nodes that must be among those chosen.
    pub required: Vec<NodeName>,
    /// Neither wait for other steps' cores and GPUs, nor keep later steps from them.
    pub overlap: bool,
    /// Answer at once if there is no room. Otherwise the reply waits a few seconds for some.
    pub immediate: bool,
    /// An image to run the processes in [default: the job's, if it has one].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageOptions>,
    /// The caller's key, which alone may connect. A request with the key of a running step returns that step.
    pub client: Fingerprint,
}

/// What a step takes of one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Share {
    pub processes: u32,
    /// The cores and the GPUs for all of the processes together.
    pub cores: u32,
    pub gpus: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepReply {
    /// Absent while other steps have the room, or the job's nodes are not ready. Ask again.
    pub step: Option<StepGrant>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepGrant {
    pub id: u32,
    /// One for each share, in the same order.
    pub nodes: Vec<StepNode>,
    /// The job's time from SIGTERM to SIGKILL.
    pub grace_ms: u64,
}

/// One node of a step, and where its step daemon listens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepNode {
    pub node: NodeName,
    /// The node's rank in the job.
    pub rank: u32,
    pub address: String,
    pub port: u16,
    pub key: Fingerprint,
    /// The step's GPUs, as `CUDA_VISIBLE_DEVICES` names them. MIG instances count from 0.
    pub gpus: Vec<u32>,
}

/// How a step's worst process ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StepEnd {
    /// The highest exit code, where a signal counts as 128 plus its number. Absent if it is not known.
    pub exit_code: Option<i32>,
    /// The number of the signal, if one ended that process.
    pub signal: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepView {
    /// A job's steps count from 0, through all of its attempts.
    pub id: u32,
    pub name: String,
    pub attempt: u32,
    pub nodes: Vec<NodeName>,
    /// The totals over its nodes.
    pub processes: u32,
    pub cores: u32,
    pub gpus: u32,
    pub started_at: String,
    pub finished_at: Option<String>,
    /// As in `StepEnd`. A step that ended with its job, or whose client was killed, has none.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("examples" = [{ "signal": "USR1", "to": "handlers" }]))]
pub struct SignalRequest {
    /// A name, such as `USR1` or `SIGUSR1`, or a number.
    pub signal: String,
    pub to: SignalTarget,
    /// With `to` as `steps`, only this step.
    #[serde(default)]
    pub step: Option<u32>,
}
