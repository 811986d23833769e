//! The weights of a job's priority, and of the usage that fair share counts.

use std::time::Duration;

use neap_spec::units::duration_text;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Priority {
    /// Points for the best fair share.
    pub fair_share: u32,
    /// Points for each unit of a queue's `priority`.
    pub queue: u32,
    /// Points for each hour of waiting.
    pub age: u32,
    /// Points each time that (wait + expected run time) / expected run time doubles.
    pub short_jobs: u32,
    /// Points taken away for each unit of `--nice`.
    pub nice: u32,
    /// A job that has waited this long goes first, whatever its points. Zero turns this off.
    #[serde(with = "duration_text")]
    pub overdue_after: Duration,
    /// The time in which past usage decays by half. Zero turns decay off.
    #[serde(with = "duration_text")]
    pub half_life: Duration,
    /// What a GPU-second and a core-second add to usage.
    pub gpu_weight: f64,
    pub core_weight: f64,
}

impl Default for Priority {
    fn default() -> Self {
        Self {
            fair_share: 2000,
            queue: 1000,
            age: 10,
            short_jobs: 1000,
            nice: 1,
            overdue_after: Duration::from_secs(2 * 86_400),
            half_life: Duration::from_secs(7 * 86_400),
            gpu_weight: 1.0,
            core_weight: 0.02,
        }
    }
}
