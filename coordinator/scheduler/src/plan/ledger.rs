//! An association's usage as it would be without some victims.

use std::borrow::Cow;

use neap_policy::Limit;
use neap_protocol::api::Excess;
use neap_spec::ids::JobId;
use neap_spec::job::Association;

use super::Request;
use crate::event::Victim;
use crate::holds::Charge;
use crate::state::{NodeId, Scope, Sign, State, Tally, Total};

pub struct Ledger<'a> {
    state: &'a State,
    association: &'a Association,
    /// One for each scope that has a limit.
    books: Vec<Book<'a>>,
}

struct Book<'a> {
    scope: Scope<'a>,
    limits: Vec<(Limit, u64)>,
    whole: Cow<'a, Tally>,
    /// The victims' part of `whole`.
    released: Tally,
    /// The entries of `whole.hosts` that only victims account for.
    hosts_released: u64,
}

impl<'a> Book<'a> {
    fn has_host(&self, job: JobId, node: NodeId) -> bool {
        self.whole.hosts.get(&(job, node)) != self.released.hosts.get(&(job, node))
    }

    /// With nothing needed yet.
    fn charges(&self) -> impl Iterator<Item = Charge<'a>> {
        self.limits.iter().map(|&(limit, allowed)| {
            let released = if limit == Limit::Nodes { self.hosts_released } else { self.released.used(limit) };
            Charge {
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
    pub fn of_request(state: &'a State, request: &'a Request, total: Total) -> Self {
        let (association, demand) = (request.job.association(), &request.demand);
        let scopes = state.scopes(association, demand.queue.as_deref()).filter(|&scope| state.may_use(demand, scope));
        Self::new(state, association, scopes, total)
    }

    pub fn of_association(state: &'a State, association: &'a Association) -> Self {
        let scopes = state.scopes(association, state.policy.queues.keys().map(String::as_str));
        Self::new(state, association, scopes, Total::Promised)
    }

    fn new(state: &'a State, owner: &'a Association, scopes: impl Iterator<Item = Scope<'a>>, total: Total) -> Self {
        let book = |scope| {
            let set = |limit| Some((limit, state.allowed(owner, scope, limit)?));
            let limits: Vec<_> = Limit::HOLDING.into_iter().filter_map(set).collect();
            let whole = (!limits.is_empty()).then(|| state.tally(owner, scope, total))?;
            Some(Book { scope, limits, whole, released: Tally::default(), hosts_released: 0 })
        };
        Self { state, association: owner, books: scopes.filter_map(book).collect() }
    }

    /// Adds a victim, or takes one back. Another association's changes nothing.
    pub fn count(&mut self, victim: Victim, sign: Sign) {
        let state = self.state;
        for book in &mut self.books {
            let job = match victim {
                Victim::Surplus(task) => &state.jobs[&state.tasks[&task].job],
                Victim::Training(job) => &state.jobs[&job],
            };
            if job.association() != self.association {
                return;
            }
            let frees_a_job = matches!(victim, Victim::Training(_)) && book.scope.counts(job);
            sign.apply(&mut book.released.jobs, frees_a_job.into());
            for task in state.tasks_of_victim(victim) {
                let task = &state.tasks[&task];
                let had_host = book.has_host(job.id, task.node);
                state.count_in(book.scope, &mut book.released, task, sign);
                let is_changed = had_host != book.has_host(job.id, task.node);
                sign.apply(&mut book.hosts_released, is_changed.into());
            }
        }
    }

    pub fn charges(&self) -> impl Iterator<Item = Charge<'a>> {
        self.books.iter().flat_map(Book::charges)
    }

    /// Whether the job is counted on this node already.
    pub fn has_host(&self, job: JobId, node: NodeId) -> bool {
        self.books.iter().any(|book| book.has_host(job, node))
    }

    fn node_charges(&self) -> impl Iterator<Item = Charge<'a>> {
        self.charges().filter(|charge| charge.limit == Limit::Nodes)
    }

    pub fn hosts_left(&self) -> u64 {
        self.node_charges().map(|charge| charge.allowed.saturating_sub(charge.in_use)).min().unwrap_or(u64::MAX)
    }

    pub fn host_excess(&self, job: JobId, node: NodeId) -> Option<Excess> {
        let needed = (!self.has_host(job, node)).into();
        self.node_charges().map(|charge| Charge { needed, ..charge }).find(Charge::is_over).map(|over| over.as_excess())
    }

    /// For a job that is placed already, `max_nodes` is left out: it depends on where the replica goes.
    pub fn excesses(&self, request: &Request) -> Vec<Excess> {
        let needed = |limit| match limit {
            Limit::RunningJobs | Limit::Nodes if request.job.is_placed() => 0,
            _ => self.state.needed(&request.demand, limit),
        };
        let charges = self.charges().map(|charge| Charge { needed: needed(charge.limit), ..charge });
        charges.filter(Charge::is_over).map(|over| over.as_excess()).collect()
    }
}
