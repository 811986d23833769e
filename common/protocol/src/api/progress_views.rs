//! The API's views of a job's progress: array counts, history and GPU use.

use neap_spec::ids::NodeName;
use neap_spec::states::{JobState, Milestone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An array, and how many of its elements are at each stage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArrayView {
    /// Like `1-100%8`.
    pub indices: String,
    pub size: u32,
    /// Held or queued.
    pub waiting: u32,
    /// Starting, running or stopping.
    pub running: u32,
    pub paused: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
}

impl ArrayView {
    /// Whether the array matches a filter on this state because of its elements.
    pub(super) fn has(&self, state: JobState) -> bool {
        match state {
            JobState::Held | JobState::Queued => self.waiting > 0,
            JobState::Paused => self.paused > 0,
            JobState::Failed => self.failed > 0,
            JobState::Cancelled => self.cancelled > 0,
            _ => false,
        }
    }

    pub fn finished(&self) -> u32 {
        self.succeeded + self.failed + self.cancelled
    }
}

/// `8 running, 90 waiting, 2 failed`.
impl std::fmt::Display for ArrayView {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let counts = [self.running, self.waiting, self.paused, self.succeeded, self.failed, self.cancelled];
        let counts = counts.into_iter().zip(["running", "waiting", "paused", "succeeded", "failed", "cancelled"]);
        let parts = counts.filter(|&(count, _)| count > 0).map(|(count, word)| format!("{count} {word}"));
        formatter.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    pub at: String,
    pub event: Milestone,
    pub detail: Option<String>,
}

/// An inference job's range and number of running replicas, from this time until the next entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SizeView {
    /// Milliseconds since 1970.
    pub at_ms: u64,
    pub min: u32,
    pub max: u32,
    pub replicas: u32,
}

/// A GPU that a running task holds, and whose utilisation its node reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuUse {
    pub node: NodeName,
    pub index: u32,
    /// The latest sample, in per cent.
    pub utilisation: u32,
    /// The mean in per cent since the task started, or since this coordinator became the leader.
    pub mean_utilisation: u32,
    pub memory_used: Option<u64>,
    pub memory: Option<u64>,
    /// How long the GPU has been unused, once that exceeds the coordinator's `idle_after`.
    pub idle_seconds: Option<u64>,
}
