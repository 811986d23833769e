//! What has happened to a job, for people to read. Nothing is decided on it.
//!
//! Snapshots store these types: add fields with defaults, and rename nothing.

use std::collections::VecDeque;

use neap_protocol::api::Milestone;
use neap_spec::job::ReplicaRange;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

/// Times are by the wall clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Story {
    /// Between its submission and its end.
    pub happenings: Vec<(Time, Milestone, Option<String>)>,
    /// With the replicas that were running.
    #[serde(skip_serializing_if = "VecDeque::is_empty")]
    pub sizes: VecDeque<(Time, ReplicaRange, u32)>,
}

neap_spec::shared_default!(Story);
