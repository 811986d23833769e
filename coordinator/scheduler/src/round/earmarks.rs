//! Decides whether a launch can have its cores, memory and share of the limits now.
//!
//! A plan names its whole GPUs, so no other launch can start on them. The rest are only amounts. Whatever a preemptor's
//! victims have freed so far is earmarked for it, or another launch would take it.

use std::collections::{BTreeMap, BTreeSet};

use neap_policy::Limit;
use neap_spec::ids::JobId;
use neap_spec::job::Association;

use crate::limits::{self, Scope};
use crate::state::{LaunchId, LimitUsage, NodeId, Sign, State, Task, UsageBasis};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Pool {
    Cores(NodeId),
    Memory(NodeId),
    /// The parts of the GPU in this slot.
    Shares(NodeId, usize),
    Limit(Association, OwnedScope, Limit),
}

/// A [`Scope`] that does not borrow from the state.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum OwnedScope {
    Whole,
    Queue(String),
    Model(String),
}

impl OwnedScope {
    fn of(scope: Scope) -> Self {
        match scope {
            Scope::Whole => Self::Whole,
            Scope::Queue(queue) => Self::Queue(queue.to_owned()),
            Scope::Model(model) => Self::Model(model.to_owned()),
        }
    }

    fn scope(&self) -> Scope<'_> {
        match self {
            Self::Whole => Scope::Whole,
            Self::Queue(queue) => Scope::Queue(queue),
            Self::Model(model) => Scope::Model(model),
        }
    }
}

type Amounts = BTreeMap<Pool, u64>;

#[derive(Default)]
pub struct Earmarks {
    by_launch: BTreeMap<LaunchId, Amounts>,
    total: Amounts,
}

impl Earmarks {
    /// Earmarks for each launch with victims the amounts that it needs, less what its victims still hold.
    pub fn of_preemptors(state: &State) -> Self {
        let mut earmarks = Self::default();
        for (&id, launch) in state.launches().iter().filter(|(_, launch)| !launch.after.is_empty()) {
            let victims: Vec<&Task> = state.victims_left(launch).collect();
            let jobs = victims.iter().map(|task| task.job).filter(|job| state.jobs()[job].is_training());
            let to_come = amounts(state, &victims, jobs.collect(), |_| true);
            let mut earmark = needs(state, id);
            for (pool, amount) in &mut earmark {
                *amount = amount.saturating_sub(amount_of(&to_come, pool));
                Sign::Add.apply_at(&mut earmarks.total, pool, *amount);
            }
            earmarks.by_launch.insert(id, earmark);
        }
        earmarks
    }

    /// Whether the launch fits beside the others' earmarks. If so, its own are dropped, since it is about to start.
    pub fn admit(&mut self, state: &State, id: LaunchId) -> bool {
        let own = self.by_launch.get(&id).cloned().unwrap_or_default();
        let earmarked = |pool| amount_of(&self.total, pool) - amount_of(&own, pool);
        let fits =
            needs(state, id).iter().all(|(pool, need)| need.saturating_add(earmarked(pool)) <= unoccupied(state, pool));
        if fits {
            own.iter().for_each(|(pool, &amount)| Sign::Remove.apply_at(&mut self.total, pool, amount));
        }
        fits
    }
}

fn amount_of(amounts: &Amounts, pool: &Pool) -> u64 {
    amounts.get(pool).copied().unwrap_or(0)
}

/// The amounts that a launch needs. Zeros are left out, so that a pool which it does not use cannot keep it waiting.
fn needs(state: &State, id: LaunchId) -> Amounts {
    let launch = &state.launches()[&id];
    let job = &state.jobs()[&launch.job];
    let occupied = &state.accounts()[job.association()][UsageBasis::Occupied];
    let tasks: Vec<&Task> = state.tasks_in(launch).collect();
    let new_job = (job.placed_by == id).then_some(job.id);
    amounts(state, &tasks, new_job.into_iter().collect(), |host| !occupied.tasks_by_job_and_node.contains_key(host))
}

fn amounts(
    state: &State,
    tasks: &[&Task],
    jobs: BTreeSet<JobId>,
    counts_host: impl Fn(&(JobId, NodeId)) -> bool,
) -> Amounts {
    let (mut amounts, has_shares) = (Amounts::new(), |node| !state.nodes()[node].sharers.by_task.is_empty());
    let mut add = |pool, amount| Sign::Add.apply_at(&mut amounts, &pool, amount);
    let mut by_job: BTreeMap<JobId, Vec<&Task>> = jobs.iter().map(|&job| (job, Vec::new())).collect();
    for &task in tasks {
        add(Pool::Cores(task.node), task.resources.cores);
        add(Pool::Memory(task.node), task.resources.memory);
        for slot in task.resources.slots().slots().filter(|_| has_shares(task.node)) {
            add(Pool::Shares(task.node, slot), task.resources.units(slot));
        }
        by_job.entry(task.job).or_default().push(task);
    }
    for (job, tasks) in by_job.iter().map(|(job, tasks)| (&state.jobs()[job], tasks)) {
        let association = job.association();
        for scope in limits::scopes(state, association, job.spec.queue.as_deref()) {
            for limit in
                Limit::HOLDING.into_iter().filter(|&limit| limits::allowed(state, association, scope, limit).is_some())
            {
                let mut usage = LimitUsage { jobs: jobs.contains(&job.id).into(), ..LimitUsage::default() };
                tasks.iter().for_each(|task| limits::count_in(state, scope, &mut usage, task, Sign::Add));
                usage.tasks_by_job_and_node.retain(|host, _| counts_host(host));
                add(Pool::Limit(association.clone(), OwnedScope::of(scope), limit), usage.used(limit));
            }
        }
    }
    amounts
}

fn unoccupied(state: &State, pool: &Pool) -> u64 {
    match pool {
        Pool::Cores(node) => state.nodes()[*node].unoccupied().cores,
        Pool::Memory(node) => state.nodes()[*node].unoccupied().memory,
        Pool::Shares(node, slot) => state.nodes()[*node].unoccupied().units(*slot),
        Pool::Limit(association, scope, limit) => {
            let used = |total| limits::limit_usage(state, association, scope.scope(), total).used(*limit);
            match limits::allowed(state, association, scope.scope(), *limit) {
                // Work that has been placed may start, even if the limit has been lowered since.
                Some(allowed) if state.accounts()[association].stopping_tasks > 0 => {
                    allowed.max(used(UsageBasis::Promised)).saturating_sub(used(UsageBasis::Occupied))
                }
                _ => u64::MAX,
            }
        }
    }
}
