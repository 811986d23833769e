//! Scopes: the parts of an association's work that can have limits of their own, such as one queue or one GPU model.
//!
//! Usage in a scope is added up on demand, so that only a policy with such limits pays for it.

use std::borrow::Cow;

use neap_policy::Limit;
use neap_spec::amount::Amount;
use neap_spec::gpu_model::is_model;
use neap_spec::job::Association;

use crate::state::{Job, LimitUsage, Sign, State, Task, UsageBasis};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope<'a> {
    Whole,
    Queue(&'a str),
    /// The GPUs whose model name contains these words.
    Model(&'a str),
}

impl Scope<'_> {
    pub fn counts(self, job: &Job) -> bool {
        match self {
            Self::Whole => true,
            Self::Queue(queue) => job.spec.queue.as_deref() == Some(queue),
            Self::Model(_) => false,
        }
    }
}

/// The scopes that the association's work in these queues may count towards.
pub fn scopes<'a>(
    state: &'a State,
    association: &Association,
    queues: impl IntoIterator<Item = &'a str>,
) -> impl Iterator<Item = Scope<'a>> {
    let models = state.policy().model_limits(association).map(|(model, _)| Scope::Model(model));
    [Scope::Whole].into_iter().chain(queues.into_iter().map(Scope::Queue)).chain(models)
}

/// The value of a limit in a scope. It is in the limit's units, and `None` is unlimited.
pub fn allowed(state: &State, association: &Association, scope: Scope, limit: Limit) -> Option<u64> {
    let most = match scope {
        Scope::Whole => state.policy().limit(association, limit),
        Scope::Queue(queue) => state.policy().queue_limit(queue, limit),
        Scope::Model(_) if limit != Limit::Gpus => None,
        Scope::Model(model) => state.policy().model_limits(association).find(|each| each.0 == model).map(|each| each.1),
    };
    most.map(|most| limit.units(Amount::whole(most)))
}

pub fn has_node_limit(state: &State, job: &Job) -> bool {
    let mut scopes = scopes(state, job.association(), job.spec.queue.as_deref());
    scopes.any(|scope| allowed(state, job.association(), scope, Limit::Nodes).is_some())
}

pub fn limit_usage<'a>(
    state: &'a State,
    association: &Association,
    scope: Scope,
    total: UsageBasis,
) -> Cow<'a, LimitUsage> {
    let Some(account) = state.accounts().get(association) else { return Cow::default() };
    if scope == Scope::Whole {
        return Cow::Borrowed(&account[total]);
    }
    let mut usage = LimitUsage::default();
    for job in account.placed.iter().map(|job| &state.jobs()[job]) {
        let counts = |tier, stage: Option<_>| stage.is_some_and(|stage| total.counts(tier, stage));
        usage.jobs += u64::from(scope.counts(job) && counts(job.tier(), job.stage()));
        for task in state.tasks_of(job).filter(|task| counts(task.tier, task.stage())) {
            count_in(state, scope, &mut usage, task, Sign::Add);
        }
    }
    Cow::Owned(usage)
}

pub fn count_in(state: &State, scope: Scope, usage: &mut LimitUsage, task: &Task, sign: Sign) {
    match scope {
        Scope::Model(model) => sign.apply(&mut usage.sums[Limit::Gpus as usize], gpus_of_model(state, task, model)),
        _ if scope.counts(&state.jobs()[&task.job]) => usage.count_task(task, sign),
        _ => {}
    }
}

pub fn gpus_of_model(state: &State, task: &Task, model: &str) -> u64 {
    let slots = &state.nodes()[task.node].slots;
    task.charge_for(task.resources.slots().slots().filter(|&at| is_model(&slots[at].gpu.model, model)).count() as u64).0
}

/// Like [`gpus_of_model`], over all of a replica's nodes.
pub fn replica_gpus_of_model(state: &State, replica: &Task, model: &str) -> u64 {
    state.parts(replica).map(|part| gpus_of_model(state, part, model)).sum()
}

/// The associations of the bank, and of the banks below it.
pub fn associations_under<'a>(state: &'a State, bank: &'a str) -> impl Iterator<Item = &'a Association> {
    state.accounts().keys().filter(move |each| state.policy().is_under(&each.bank, bank))
}

pub fn model_quota_used(state: &State, bank: &str, model: &str) -> u64 {
    let used = |each| limit_usage(state, each, Scope::Model(model), UsageBasis::HoldingGuaranteed).used(Limit::Gpus);
    associations_under(state, bank).map(used).sum()
}

/// Whether the quotas on GPU models let a surplus replica become part of the minimum.
pub fn may_join_minimum(state: &State, surplus: &Task, in_place_of: Option<&Task>) -> bool {
    state.policy().model_quotas(&state.jobs()[&surplus.job].association().bank).all(|(bank, model, quota)| {
        let freed = in_place_of.map_or(0, |task| replica_gpus_of_model(state, task, model));
        let added = replica_gpus_of_model(state, surplus, model).saturating_sub(freed);
        added == 0 || model_quota_used(state, bank, model) + added <= Amount::whole(quota).0
    })
}

/// The GPU models on which an association has a limit or a quota.
pub fn limited_models<'a>(state: &'a State, association: &'a Association) -> impl Iterator<Item = &'a str> {
    let quotas = state.policy().model_quotas(&association.bank).map(|(_, model, _)| model);
    state.policy().model_limits(association).map(|(model, _)| model).chain(quotas)
}
