//! What has happened to a job, for people to read. No decision depends on it. Snapshots store these types.

use std::collections::VecDeque;
use std::sync::Arc;

use neap_protocol::api::{Share, StepEnd};
use neap_spec::ids::NodeName;
use neap_spec::job::ReplicaRange;
use neap_spec::states::Milestone;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

/// A job's milestones, sizes and steps. Times are by the wall clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeline {
    /// The milestones between the job's submission and its end, each with its detail.
    #[serde(rename = "happenings")]
    pub milestones: Vec<(Time, Milestone, Option<String>)>,
    /// An inference job's range and its number of running replicas, at each change of either.
    #[serde(skip_serializing_if = "VecDeque::is_empty")]
    pub sizes: VecDeque<(Time, ReplicaRange, u32)>,
    /// The latest steps, by id.
    #[serde(skip_serializing_if = "VecDeque::is_empty")]
    pub steps: VecDeque<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cancelled_by: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub id: u32,
    pub name: String,
    pub attempt: u32,
    /// The start of its client's key, by which a repeated request is recognised.
    pub client: u64,
    pub nodes: Vec<NodeName>,
    /// The sum of its shares.
    pub total: Share,
    pub started_at: Time,
    pub end: Option<(Time, StepEnd)>,
}

neap_spec::shared_default!(Timeline);
