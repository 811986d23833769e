//! An association's usage of its limits, as it would be without a trial's victims.

use std::borrow::Cow;

use neap_policy::Limit;
use neap_protocol::api::Excess;
use neap_spec::ids::JobId;
use neap_spec::job::Association;

use super::request::Request;
use crate::limits::{self, LimitCheck, Scope};
use crate::state::{LimitUsage, NodeId, Sign, State, UsageBasis, Victim};

pub struct Ledger<'a> {
    state: &'a State,
    association: &'a Association,
    /// An entry for each scope that has a limit.
    scopes: Vec<ScopeUsage<'a>>,
}

struct ScopeUsage<'a> {
    scope: Scope<'a>,
    limits: Vec<(Limit, u64)>,
    whole: Cow<'a, LimitUsage>,
    /// The victims' part of `whole`.
    released: LimitUsage,
    /// The entries of `whole.tasks_by_job_and_node` that only victims account for.
    hosts_released: u64,
}

impl<'a> ScopeUsage<'a> {
    fn has_host(&self, job: JobId, node: NodeId) -> bool {
        self.whole.tasks_by_job_and_node.get(&(job, node)) != self.released.tasks_by_job_and_node.get(&(job, node))
    }

    /// A check for each limit, with `needed` left at zero.
    fn checks(&self) -> impl Iterator<Item = LimitCheck<'a>> {
        self.limits.iter().map(|&(limit, allowed)| {
            let released = if limit == Limit::Nodes { self.hosts_released } else { self.released.used(limit) };
            LimitCheck {
                scope: self.scope,
                limit,
                bank: None,
                allowed,
                in_use: self.whole.used(limit) - released,
                needed: 0,
            }
        })
    }
}

impl<'a> Ledger<'a> {
    pub fn of_request(state: &'a State, request: &'a Request, total: UsageBasis) -> Self {
        let (association, demand) = (request.job.association(), &request.demand);
        let scopes = limits::scopes(state, association, demand.queue.as_deref())
            .filter(|&scope| limits::could_count_towards(state, demand, scope));
        Self::new(state, association, scopes, total)
    }

    pub fn of_association(state: &'a State, association: &'a Association) -> Self {
        let scopes = limits::scopes(state, association, state.policy().queues.keys().map(String::as_str));
        Self::new(state, association, scopes, UsageBasis::Promised)
    }

    fn new(
        state: &'a State,
        owner: &'a Association,
        scopes: impl Iterator<Item = Scope<'a>>,
        total: UsageBasis,
    ) -> Self {
        let usage = |scope| {
            let set = |limit| Some((limit, limits::allowed(state, owner, scope, limit)?));
            let limits: Vec<_> = Limit::HOLDING.into_iter().filter_map(set).collect();
            let whole = (!limits.is_empty()).then(|| limits::limit_usage(state, owner, scope, total))?;
            Some(ScopeUsage { scope, limits, whole, released: LimitUsage::default(), hosts_released: 0 })
        };
        Self { state, association: owner, scopes: scopes.filter_map(usage).collect() }
    }

    /// Counts a victim, or with [`Sign::Remove`] stops counting it. Another association's victim changes nothing.
    pub fn count(&mut self, victim: Victim, sign: Sign) {
        let state = self.state;
        for usage in &mut self.scopes {
            let job = match victim {
                Victim::Surplus(task) => &state.jobs()[&state.tasks()[&task].job],
                Victim::Training(job) => &state.jobs()[&job],
            };
            if job.association() != self.association {
                return;
            }
            let frees_a_job = matches!(victim, Victim::Training(_)) && usage.scope.counts(job);
            sign.apply(&mut usage.released.jobs, frees_a_job.into());
            for task in state.tasks_of_victim(victim) {
                let task = &state.tasks()[&task];
                let had_host = usage.has_host(job.id, task.node);
                limits::count_in(state, usage.scope, &mut usage.released, task, sign);
                let is_changed = had_host != usage.has_host(job.id, task.node);
                sign.apply(&mut usage.hosts_released, is_changed.into());
            }
        }
    }

    pub fn checks(&self) -> impl Iterator<Item = LimitCheck<'a>> {
        self.scopes.iter().flat_map(ScopeUsage::checks)
    }

    /// Whether the job is counted on this node already.
    pub fn has_host(&self, job: JobId, node: NodeId) -> bool {
        self.scopes.iter().any(|usage| usage.has_host(job, node))
    }

    fn node_checks(&self) -> impl Iterator<Item = LimitCheck<'a>> {
        self.checks().filter(|check| check.limit == Limit::Nodes)
    }

    pub fn hosts_left(&self) -> u64 {
        self.node_checks().map(|check| check.allowed.saturating_sub(check.in_use)).min().unwrap_or(u64::MAX)
    }

    pub fn host_excess(&self, job: JobId, node: NodeId) -> Option<Excess> {
        self.hosts_excess((!self.has_host(job, node)).into())
    }

    /// The `max_nodes` that this many more nodes would exceed.
    pub fn hosts_excess(&self, needed: u64) -> Option<Excess> {
        self.node_checks()
            .map(|check| LimitCheck { needed, ..check })
            .find(LimitCheck::is_over)
            .map(|over| over.as_excess())
    }

    /// The limits that the request exceeds. For a placed job, `max_nodes` is left to [`Self::host_excess`].
    pub fn excesses(&self, request: &Request) -> Vec<Excess> {
        let needed = |limit| match limit {
            Limit::RunningJobs | Limit::Nodes if request.job.is_placed() => 0,
            _ => limits::amount_needed(self.state, &request.demand, limit),
        };
        let checks = self.checks().map(|check| LimitCheck { needed: needed(check.limit), ..check });
        checks.filter(LimitCheck::is_over).map(|over| over.as_excess()).collect()
    }
}
