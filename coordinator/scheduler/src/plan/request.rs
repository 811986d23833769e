//! What a job asks of the nodes now.

use std::collections::BTreeMap;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;

use super::failing_nodes::avoided_nodes;
use super::protected_models::models_kept_for_starving;
use crate::limits;
use crate::state::{Demand, Job, NodeId, ReclaimLevel, RunTime, State, UsageBasis};

#[derive(Clone)]
pub struct Request<'a> {
    pub job: &'a Job,
    /// The job's demand, excluding the GPU models whose limits it would exceed.
    pub demand: Demand,
    pub run_time: RunTime,
    /// The nodes on which its user's jobs keep failing.
    pub avoided: Vec<NodeId>,
    pub caps: Option<NodeCaps>,
    /// Whether preemptible training may have the room of other preemptible training.
    pub takes_borrowed: bool,
    /// The jobs whose reservations do not bind it.
    pub ignored_reservations: Vec<JobId>,
}

/// The most tasks that one search may put on each node. Unlike a filter, it is a preference of that search.
#[derive(Clone)]
pub struct NodeCaps {
    pub by_node: BTreeMap<NodeId, u64>,
    pub elsewhere: u64,
}

impl<'a> Request<'a> {
    pub fn job(state: &State, job: &'a Job) -> Self {
        let mut demand = job.demand();
        demand.shape.barred_models.extend(models_kept_for_starving(state, job).into_iter().map(str::to_owned));
        Self::new(state, job, demand, state.run_time(job))
    }

    pub fn replica(state: &State, job: &'a Job, tier: Tier) -> Self {
        Self::new(state, job, Demand::one_replica(job, tier), RunTime::Endless)
    }

    /// A surplus replica that may take its share of a GPU model's limit from its association's other surplus.
    pub fn replica_before_other_surplus(state: &State, job: &'a Job) -> Self {
        let demand = Demand::one_replica(job, Tier::Surplus);
        Self::beside(state, job, demand, RunTime::Endless, UsageBasis::PromisedWithoutSurplus)
    }

    /// The same request, kept off these nodes too.
    pub fn without_nodes(&self, nodes: impl Iterator<Item = NodeId>) -> Self {
        let mut caps = self.caps.clone().unwrap_or(NodeCaps { by_node: BTreeMap::new(), elsewhere: u64::MAX });
        caps.by_node.extend(nodes.map(|node| (node, 0)));
        Self { caps: Some(caps), ..self.clone() }
    }

    pub fn cap(&self, node: NodeId) -> u64 {
        self.caps.as_ref().map_or(u64::MAX, |caps| caps.by_node.get(&node).copied().unwrap_or(caps.elsewhere))
    }

    fn new(state: &State, job: &'a Job, demand: Demand, run_time: RunTime) -> Self {
        let total = UsageBasis::holding(demand.tier);
        Self::beside(state, job, demand, run_time, total)
    }

    fn beside(state: &State, job: &'a Job, demand: Demand, run_time: RunTime, total: UsageBasis) -> Self {
        let (avoided, caps, takes_borrowed, ignored_reservations) = Default::default();
        let request =
            Self { job, demand, run_time, avoided, caps, takes_borrowed, ignored_reservations }.within(state, total);
        Self { avoided: avoided_nodes(state, job, &request.demand), ..request }
    }

    /// Excludes each GPU model whose limit has no room for the whole job, so that no plan can exceed that limit.
    /// Likewise it excludes the whole nodes that are too large for a limit.
    pub fn within(mut self, state: &State, total: UsageBasis) -> Self {
        if !self.demand.shape.exclusive && limits::limited_models(state, self.job.association()).next().is_none() {
            return self;
        }
        self.demand.shape.largest_node = None;
        let checks = limits::checks(state, self.job.association(), &self.demand, total);
        let mut demand = limits::without_models_of(&self.demand, checks.iter().filter(|check| check.is_over()));
        if demand.shape.exclusive {
            demand.shape.largest_node = limits::largest_node(state, &demand, &checks).map(Box::new);
        }
        Self { demand, ..self }
    }

    /// The most room that the request can get by preemption.
    pub fn reach(&self) -> ReclaimLevel {
        if self.takes_borrowed {
            ReclaimLevel::WithoutPreemptible
        } else {
            ReclaimLevel::within_reach_of(self.demand.tier)
        }
    }
}
