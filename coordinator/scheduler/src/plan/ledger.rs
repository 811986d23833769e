//! An association's usage as it would be without some victims.

use neap_common::api::Excess;
use neap_common::ids::JobId;
use neap_common::job::Association;
use neap_common::policy::Limit;

use super::Request;
use crate::event::Victim;
use crate::holds::excess;
use crate::state::{NodeId, Sign, State, Tally, Total};

pub struct Ledger<'a> {
    state: &'a State,
    association: &'a Association,
    whole: &'a Tally,
    /// The victims' part of `whole`.
    released: Tally,
    /// The entries of `whole.hosts` that only victims account for.
    hosts_released: u64,
}

impl<'a> Ledger<'a> {
    pub fn new(state: &'a State, association: &'a Association, total: Total) -> Self {
        let whole = &state.accounts[association][total];
        Self { state, association, whole, released: Tally::default(), hosts_released: 0 }
    }

    /// Adds a victim, or takes one back. Another association's changes nothing.
    pub fn count(&mut self, victim: Victim, sign: Sign) {
        let job = match victim {
            Victim::Surplus(task) => self.state.tasks[&task].job,
            Victim::Training(job) => job,
        };
        if self.state.jobs[&job].association() != self.association {
            return;
        }
        sign.apply(&mut self.released.jobs, matches!(victim, Victim::Training(_)).into());
        for task in self.state.tasks_of_victim(victim) {
            let task = &self.state.tasks[&task];
            let had_host = self.has_host(job, task.node);
            self.released.count_task(task, sign);
            let is_changed = had_host != self.has_host(job, task.node);
            sign.apply(&mut self.hosts_released, is_changed.into());
        }
    }

    pub fn used(&self, limit: Limit) -> u64 {
        self.whole.used(limit) - if limit == Limit::Nodes { self.hosts_released } else { self.released.used(limit) }
    }

    /// Whether the job is counted on this node already.
    pub fn has_host(&self, job: JobId, node: NodeId) -> bool {
        self.whole.hosts.get(&(job, node)) != self.released.hosts.get(&(job, node))
    }

    pub fn hosts_left(&self) -> u64 {
        let allowed = self.state.policy.limit(self.association, Limit::Nodes);
        allowed.map_or(u64::MAX, |allowed| allowed.saturating_sub(self.used(Limit::Nodes)))
    }

    pub fn host_excess(&self, job: JobId, node: NodeId) -> Option<Excess> {
        self.excess(Limit::Nodes, (!self.has_host(job, node)).into())
    }

    /// For a job that is placed already, `max_nodes` is left out: it depends on where the replica goes.
    pub fn excesses(&self, request: &Request) -> Vec<Excess> {
        let needed = |limit| match limit {
            Limit::RunningJobs | Limit::Nodes if request.job.is_placed() => 0,
            _ => self.state.needed(&request.demand, limit),
        };
        let set =
            Limit::HOLDING.into_iter().filter(|&limit| self.state.policy.limit(self.association, limit).is_some());
        set.filter_map(|limit| self.excess(limit, needed(limit))).collect()
    }

    fn excess(&self, limit: Limit, needed: u64) -> Option<Excess> {
        excess(limit.key(), None, self.state.policy.limit(self.association, limit)?, self.used(limit), needed)
    }
}
