//! A summary of the whole cluster, small enough to poll every second.

use std::collections::BTreeMap;

use neap_spec::ids::{JobId, NodeName};
use neap_spec::states::{JobState, Tier};
use neap_spec::{is_default, words};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GpuState, GpuView, NodeState, NodeView};

words!(
    /// What a GPU is used for. An `unavailable` GPU is drained, or its node is silent or unfit.
    Occupant {
        Guaranteed = "guaranteed",
        Preemptible = "preemptible",
        Minimum = "minimum",
        Surplus = "surplus",
        Foreign = "foreign",
        Unhealthy = "unhealthy",
        Unavailable = "unavailable",
        Free = "free",
    }
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    pub nodes: Vec<NodeTile>,
    /// The number of unfinished jobs in each state, counting each element of an array.
    pub jobs: BTreeMap<JobState, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeTile {
    pub name: NodeName,
    pub state: NodeState,
    pub simulated: bool,
    pub gpus: Vec<GpuTile>,
    /// It is drained, whatever its `state`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drained: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub drain_reason: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub note: Option<String>,
    /// The age of a silent node's last report, if this leader has had one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub silent_seconds: Option<u64>,
    /// The advance reservation that has the node now.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reservation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuTile {
    pub is: Occupant,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub idle: bool,
    /// Left out if it is `free` or `busy`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub state: Option<GpuState>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// It is drained by itself, and not only with its node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drained: bool,
}

impl From<NodeView> for NodeTile {
    fn from(node: NodeView) -> Self {
        let NodeView { name, state, simulated, gpus, drained, drain_reason, note, reported_seconds_ago, .. } = node;
        let gpus = gpus.into_iter().map(GpuTile::from).collect();
        let silent_seconds = reported_seconds_ago.filter(|_| state == NodeState::Silent);
        Self {
            name,
            state,
            simulated,
            gpus,
            drained,
            drain_reason,
            note,
            silent_seconds,
            reservation: node.reservation,
        }
    }
}

impl From<GpuView> for GpuTile {
    fn from(gpu: GpuView) -> Self {
        Self {
            is: occupant(&gpu),
            job: gpu.job,
            idle: gpu.idle_seconds.is_some(),
            state: Some(gpu.state).filter(|state| !matches!(state, GpuState::Free | GpuState::Busy)),
            reason: gpu.reason,
            drained: gpu.drained,
        }
    }
}

fn occupant(gpu: &GpuView) -> Occupant {
    match (gpu.state, gpu.tier) {
        (GpuState::Foreign, _) => Occupant::Foreign,
        (GpuState::Lost | GpuState::Stuck | GpuState::Faulty | GpuState::Dirty, _) => Occupant::Unhealthy,
        (_, Some(Tier::Guaranteed)) => Occupant::Guaranteed,
        (_, Some(Tier::Preemptible)) => Occupant::Preemptible,
        (_, Some(Tier::Minimum)) => Occupant::Minimum,
        (_, Some(Tier::Surplus)) => Occupant::Surplus,
        (GpuState::Free, None) => Occupant::Free,
        (GpuState::Busy | GpuState::Drained | GpuState::Mig | GpuState::Unknown, None) => Occupant::Unavailable,
    }
}
