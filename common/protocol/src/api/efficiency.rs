//! What a job has used of what it held.

use neap_spec::states::IdleStage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A job whose GPUs do nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IdleView {
    pub since: String,
    pub stage: IdleStage,
    /// When it can be preempted if it stays idle. `null` if that is so already, or never will be.
    pub demote_at: Option<String>,
}

/// A figure is `null` if it was never measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Efficiency {
    /// The mean over its GPUs, in per cent.
    pub gpu_utilisation: Option<f64>,
    /// The GPU time with work, and with none.
    pub busy_gpu_seconds: f64,
    pub idle_gpu_seconds: f64,
    /// The most that it had on one GPU.
    pub peak_gpu_memory_bytes: Option<u64>,
    /// The most that one task had of its host's memory.
    pub peak_memory_bytes: Option<u64>,
    /// The processor time that it used, and the time of the cores that it held meanwhile.
    pub core_seconds: Option<f64>,
    pub held_core_seconds: Option<f64>,
    /// At most 48 periods of equal length, oldest first. Those in which it did not run are left out.
    pub curve: Vec<CurvePoint>,
    /// Where it used far less than it asked for, and what to ask for instead.
    pub advice: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CurvePoint {
    /// The period's start, in milliseconds since 1970.
    pub at_ms: u64,
    pub seconds: u64,
    pub gpu_utilisation: Option<f64>,
    pub gpu_memory_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// The processor time, in per cent of the cores that it held.
    pub core_utilisation: Option<f64>,
}
