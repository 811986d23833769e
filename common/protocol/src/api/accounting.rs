//! Limits, budgets, shares and usage.

use std::collections::BTreeMap;

use neap_policy::Limit;
use neap_spec::amount::Amount;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LimitsView {
    pub associations: Vec<AssociationView>,
    pub banks: Vec<BankView>,
    #[serde(default)]
    pub budgets: Vec<BudgetView>,
}

/// A budget of guaranteed GPU-hours.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetView {
    pub bank: String,
    /// `null` for the bank's own, which the banks below it share.
    pub user: Option<String>,
    pub gpu_hours: f64,
    pub used_gpu_hours: f64,
    /// New guaranteed work is held.
    pub spent: bool,
    /// When a monthly budget starts afresh. `null` for a total one.
    pub renews_at: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AssociationView {
    pub user: String,
    pub bank: String,
    pub limits: BTreeMap<Limit, Usage>,
    /// The limits that are set for each queue that the association may use.
    pub queues: BTreeMap<String, BTreeMap<Limit, Usage>>,
    pub max_gpus_by_model: BTreeMap<String, Usage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BankView {
    pub name: String,
    pub parent: Option<String>,
    pub gpu_quota: Usage,
    pub gpu_quota_by_model: BTreeMap<String, Usage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub used: Amount,
    /// `null` is unlimited.
    pub limit: Option<u64>,
}

/// A bank or association in the fair-share tree. The tree is listed depth first, parents before children.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ShareView {
    pub bank: String,
    /// `null` for a bank.
    pub user: Option<String>,
    /// The depth in the tree. Children of `root` have 1.
    pub depth: u32,
    pub shares: u32,
    /// The weighted sum of GPU-hours and core-hours, after decay.
    pub usage_hours: f64,
    /// The fraction of the shares among its siblings. `part_of_usage` is the same for usage.
    pub part_of_shares: f64,
    pub part_of_usage: f64,
    /// `null` for a bank.
    pub fair_share: Option<f64>,
}

/// One association's usage on one day in UTC. Old records cover a month, and have the date of its first day.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRecord {
    pub date: String,
    pub whole_month: bool,
    pub user: String,
    pub bank: String,
    #[serde(flatten)]
    pub figures: UsageFigures,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageFigures {
    /// GPU-hours of guaranteed training and of inference minimums.
    pub guaranteed_gpu_hours: f64,
    pub preemptible_gpu_hours: f64,
    pub surplus_gpu_hours: f64,
    pub core_hours: f64,
    /// The number of jobs that first started in the period. The waits below are those jobs'.
    pub jobs_started: u64,
    pub total_wait_seconds: f64,
    pub longest_wait_seconds: f64,
    /// How often training was preempted. `lost_gpu_hours` is what the preempted attempts had used.
    pub preemptions: u64,
    pub lost_gpu_hours: f64,
    pub replicas_preempted: u64,
    /// The GPU-hours in which a held GPU had work, and had none. For the rest, its utilisation could not be read.
    #[serde(default)]
    pub busy_gpu_hours: f64,
    #[serde(default)]
    pub idle_gpu_hours: f64,
    /// The part of `busy_gpu_hours` on GPUs that were lent to models.
    #[serde(default)]
    pub busy_surplus_gpu_hours: f64,
}

impl UsageFigures {
    pub fn held_gpu_hours(&self) -> f64 {
        self.guaranteed_gpu_hours + self.preemptible_gpu_hours + self.surplus_gpu_hours
    }

    pub fn add(&mut self, other: &Self) {
        self.guaranteed_gpu_hours += other.guaranteed_gpu_hours;
        self.preemptible_gpu_hours += other.preemptible_gpu_hours;
        self.surplus_gpu_hours += other.surplus_gpu_hours;
        self.core_hours += other.core_hours;
        self.jobs_started += other.jobs_started;
        self.total_wait_seconds += other.total_wait_seconds;
        self.longest_wait_seconds = self.longest_wait_seconds.max(other.longest_wait_seconds);
        self.preemptions += other.preemptions;
        self.lost_gpu_hours += other.lost_gpu_hours;
        self.replicas_preempted += other.replicas_preempted;
        self.busy_gpu_hours += other.busy_gpu_hours;
        self.idle_gpu_hours += other.idle_gpu_hours;
        self.busy_surplus_gpu_hours += other.busy_surplus_gpu_hours;
    }
}
