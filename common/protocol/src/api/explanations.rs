//! Why a job is where it is, and what a request would do.

use neap_spec::amount::Amount;
use neap_spec::ids::{JobId, NodeName};
use neap_spec::states::JobState;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::JobView;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub id: JobId,
    pub state: JobState,
    pub reasons: Vec<Reason>,
    /// The job's place in the queue, if it is held or queued.
    pub standing: Option<Standing>,
    /// An estimate from time limits and past run times, if one can be made.
    pub expected_start: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    /// A hold, or another code such as `hardware`, `reservation`, `reserved`, `planned-drain`, `min-run-time`,
    /// `kept-cores`, `deferred`, `waiting-for-room`, `backoff`, `grow-delay`, `frozen`, `silent-node`, `demand`,
    /// `readiness`, `replacement` or `status`.
    pub code: String,
    pub message: String,
    /// What would clear this reason.
    pub remedy: Option<String>,
    #[serde(flatten)]
    pub excess: Option<Excess>,
}

/// A limit or quota that a job would exceed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Excess {
    /// The limit's key in the policy.
    pub limit: String,
    /// For a quota, the bank that sets it.
    pub bank: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_model: Option<String>,
    pub allowed: Amount,
    pub in_use: Amount,
    pub needed: Amount,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Standing {
    /// The place in the order that jobs are tried, from 1. A held job is ranked among its association's held jobs.
    pub place: u64,
    pub of: u64,
    /// The job has waited for `overdue_after`, so it goes first whatever its priority.
    pub overdue: bool,
    pub priority: f64,
    pub terms: PriorityTerms,
    pub waited_seconds: u64,
    /// `null` for inference, and for a job with no time limit whose user has no history.
    pub expected_run_seconds: Option<u64>,
}

/// The parts of a job's priority, named as their weights are in the policy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PriorityTerms {
    pub fair_share: f64,
    pub queue: f64,
    pub age: f64,
    pub short_jobs: f64,
    pub nice: f64,
}

impl PriorityTerms {
    pub fn total(&self) -> f64 {
        self.fair_share + self.queue + self.age + self.short_jobs + self.nice
    }
}

/// What a submission would do now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DryRun {
    /// The job, with the id that it would get.
    pub job: JobView,
    pub nodes: Vec<NodeName>,
    pub why: Explanation,
    pub effects: Vec<Effect>,
}

/// How an existing job would change in the next scheduling round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    pub id: JobId,
    pub name: String,
    pub user: String,
    pub from: JobState,
    pub to: JobState,
    /// The number of replicas that the job has room for, before and after. `null` for training.
    pub replicas: Option<(u64, u64)>,
    /// Why the job would wait or stop.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyOutcome {
    /// The policy differs from the one that was in force.
    pub changed: bool,
    pub applied: bool,
    pub warnings: Vec<String>,
    /// How existing jobs would change. Given only for a dry run.
    pub effects: Vec<Effect>,
}
