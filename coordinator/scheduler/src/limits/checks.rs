//! Checks a demand against limits and quotas. Admission, holds, planning and `why` all use these checks.

use std::collections::BTreeSet;

use neap_policy::Limit;
use neap_protocol::api::{Excess, Hold};
use neap_spec::amount::Amount;
use neap_spec::gpu_model::is_model;
use neap_spec::job::Association;
use neap_spec::states::Tier;

use super::hardware::never_fits;
use super::scopes::{Scope, allowed, associations_under, gpus_of_model, limit_usage, model_quota_used, scopes};
use super::whole_nodes::task_size;
use crate::state::{Demand, Job, State, UsageBasis};

/// How much placing a job with this demand would add towards a limit.
pub fn amount_needed(state: &State, demand: &Demand, limit: Limit) -> u64 {
    match limit {
        Limit::ActiveJobs | Limit::RunningJobs => 1,
        Limit::Nodes if demand.is_training() => demand.count.into(),
        Limit::Nodes => state.nodes().fewest_hosts(demand).unwrap_or(demand.span.into()),
        _ => limit.per_task(task_size(state, demand)).saturating_mul(demand.count.into()),
    }
}

/// The limits and quotas that the demand exceeds. Work that it could preempt is not counted.
pub fn excesses(state: &State, association: &Association, demand: &Demand) -> Vec<Excess> {
    excesses_among(state, demand, &checks(state, association, demand, UsageBasis::holding(demand.tier)))
}

/// The failed checks that hold a job. A limit on a GPU model holds it only if it could never run on the other models.
pub fn excesses_among(state: &State, demand: &Demand, checks: &[LimitCheck]) -> Vec<Excess> {
    let (models, mut over): (Vec<&LimitCheck>, Vec<&LimitCheck>) =
        checks.iter().filter(|check| check.is_over()).partition(|check| check.model().is_some());
    let leave_no_room = |checks: &[&LimitCheck]| {
        !checks.is_empty() && never_fits(state, &without_models_of(demand, checks.iter().copied())).is_some()
    };
    if leave_no_room(&models) {
        let (permanent, temporary): (Vec<_>, Vec<_>) = models.iter().partition(|each| each.needed > each.allowed);
        over.extend(if leave_no_room(&permanent) { permanent } else { temporary });
    }
    over.into_iter().map(LimitCheck::as_excess).collect()
}

/// The exceeded limits and quotas on GPU models, including those that do not hold the job.
pub fn model_excesses(state: &State, association: &Association, demand: &Demand) -> Vec<Excess> {
    let checks = checks(state, association, demand, UsageBasis::holding(demand.tier));
    checks.iter().filter(|check| check.model().is_some() && check.is_over()).map(LimitCheck::as_excess).collect()
}

/// A check for each limit and quota that the demand may count towards.
pub fn checks<'a>(
    state: &'a State,
    association: &'a Association,
    demand: &'a Demand,
    total: UsageBasis,
) -> Vec<LimitCheck<'a>> {
    let mut checks = Vec::new();
    for scope in
        scopes(state, association, demand.queue.as_deref()).filter(|&scope| could_count_towards(state, demand, scope))
    {
        let mut used = None;
        for limit in Limit::HOLDING {
            let Some(allowed) = allowed(state, association, scope, limit) else { continue };
            let in_use = used.get_or_insert_with(|| limit_usage(state, association, scope, total)).used(limit);
            let needed = amount_needed(state, demand, limit);
            checks.push(LimitCheck { scope, limit, bank: None, allowed, in_use, needed });
        }
    }
    if demand.is_non_preemptible() {
        let quota = |scope, bank, allowed, in_use| LimitCheck {
            scope,
            limit: Limit::Gpus,
            bank: Some(bank),
            allowed: Amount::whole(allowed).0,
            in_use,
            needed: amount_needed(state, demand, Limit::Gpus),
        };
        let whole = state.policy().quotas(&association.bank);
        checks.extend(whole.map(|(bank, most)| quota(Scope::Whole, bank, most, state.quota_used(bank))));
        for (bank, model, most) in state.policy().model_quotas(&association.bank) {
            if could_count_towards(state, demand, Scope::Model(model)) {
                checks.push(quota(Scope::Model(model), bank, most, model_quota_used(state, bank, model)));
            }
        }
    }
    checks
}

/// Whether the demand could count towards the scope. For a GPU model, some node with that model must suit it.
pub fn could_count_towards(state: &State, demand: &Demand, scope: Scope) -> bool {
    let Scope::Model(text) = scope else { return true };
    let (shape, node_types) = (&demand.shape, state.nodes().node_types_for(&demand.shape));
    let mut gpus = node_types.keys().filter(|node_type| node_type.capacity(shape) > 0).flat_map(|each| each.gpus());
    gpus.any(|gpu| is_model(gpu.model, text) && (shape.exclusive || shape.gpus > 0 && shape.accepts_gpu(gpu)))
}

/// Whether the registered nodes could run the demand without these GPU models.
pub fn fits_without_models(state: &State, demand: &Demand, models: &[impl AsRef<str>]) -> bool {
    let mut demand = demand.clone();
    demand.shape.barred_models.extend(models.iter().map(|model| model.as_ref().to_owned()));
    never_fits(state, &demand).is_none()
}

/// Whether a limit, a quota or a budget holds a job with this demand.
pub fn must_be_held(state: &State, association: &Association, demand: &Demand) -> bool {
    !state.budgets_holding(association, demand).is_empty() || !excesses(state, association, demand).is_empty()
}

/// Whether the demand would fit its limits, its budgets and the hardware if all other work were gone.
pub fn could_ever_run(state: &State, association: &Association, demand: &Demand) -> bool {
    state.budgets_holding(association, demand).is_empty()
        && !excesses(state, association, demand).iter().any(is_too_big_alone)
        && never_fits(state, demand).is_none()
}

/// One limit or quota, with how much is in use and how much a demand would add, in the limit's units.
#[derive(Clone, Copy)]
pub struct LimitCheck<'a> {
    pub scope: Scope<'a>,
    pub limit: Limit,
    /// For a quota, the bank that sets it.
    pub bank: Option<&'a str>,
    pub allowed: u64,
    pub in_use: u64,
    pub needed: u64,
}

impl<'a> LimitCheck<'a> {
    pub fn key(&self) -> (Scope<'a>, Limit, Option<&'a str>) {
        (self.scope, self.limit, self.bank)
    }

    pub fn model(&self) -> Option<&'a str> {
        if let Scope::Model(model) = self.scope { Some(model) } else { None }
    }

    /// Whether the work of `other` counts towards this check, which was made for `checked`.
    pub fn covers(&self, state: &State, checked: &Association, other: &Association) -> bool {
        self.bank.map_or_else(|| other == checked, |bank| state.policy().is_under(&other.bank, bank))
    }

    /// Whether the limit would be exceeded. A demand that adds nothing passes, even if usage is over a lowered limit.
    pub fn is_over(&self) -> bool {
        let Self { allowed, in_use, needed, .. } = *self;
        needed > 0 && in_use.saturating_add(needed) > allowed
    }

    pub fn as_excess(&self) -> Excess {
        let [allowed, in_use, needed] = [self.allowed, self.in_use, self.needed].map(|units| self.limit.amount(units));
        let key = if self.bank.is_some() { "gpu_quota" } else { self.limit.key() };
        Excess {
            limit: format!("{key}{}", if self.model().is_some() { "_by_model" } else { "" }),
            bank: self.bank.map(str::to_owned),
            queue: if let Scope::Queue(queue) = self.scope { Some(queue.to_owned()) } else { None },
            gpu_model: self.model().map(str::to_owned),
            allowed,
            in_use,
            needed,
        }
    }
}

/// The demand with the GPU models of these checks excluded.
pub fn without_models_of<'a>(demand: &Demand, checks: impl Iterator<Item = &'a LimitCheck<'a>>) -> Demand {
    let mut demand = demand.clone();
    demand.shape.barred_models.extend(checks.filter_map(LimitCheck::model).map(str::to_owned));
    demand
}

pub fn is_too_big_alone(excess: &Excess) -> bool {
    excess.needed > excess.allowed
}

pub fn hold_for(excess: &Excess) -> Hold {
    match &excess.bank {
        Some(_) => Hold::BankQuota,
        None if excess.limit == Limit::RunningJobs.key() => Hold::MaxRunningJobs,
        None => Hold::MaxResources,
    }
}

/// A phrase like `max_cores is 8`.
pub fn describe_limit(excess: &Excess) -> String {
    format!("{} is {}", name_limit(excess), excess.allowed)
}

pub fn name_limit(excess: &Excess) -> String {
    let parts = [(" for ", &excess.gpu_model), (" of the bank ", &excess.bank), (" in the queue ", &excess.queue)];
    let parts = parts.into_iter().filter_map(|(words, name)| Some(format!("{words}{}", name.as_ref()?)));
    parts.fold(excess.limit.clone(), |text, part| text + &part)
}

/// The placed jobs that may count towards the checks which a waiting job fails.
pub fn jobs_counted<'a>(state: &'a State, job: &'a Job, checks: &[LimitCheck<'a>]) -> impl Iterator<Item = &'a Job> {
    let banks = checks.iter().filter(|check| check.is_over()).filter_map(|check| check.bank);
    let owners: Vec<&Association> = match banks.min_by_key(|bank| state.policy().lineage(bank).count()) {
        Some(highest) => associations_under(state, highest).collect(),
        None => vec![job.association()],
    };
    let placed =
        owners.into_iter().flat_map(|owner| &state.accounts()[owner].placed).map(|other| &*state.jobs()[other]);
    placed.filter(|other| other.demand().is_non_preemptible() || !job.demand().is_non_preemptible())
}

/// How much of a check's usage is this job's. `association` is the one that was checked.
pub fn usage_by(state: &State, check: &LimitCheck, association: &Association, job: &Job) -> u64 {
    // Surplus holds no waiting job, so its end frees nothing.
    let tasks = || state.tasks_of(job).filter(|task| task.tier != Tier::Surplus);
    match (check.scope, check.limit) {
        _ if !check.covers(state, association, job.association()) => 0,
        (Scope::Model(model), _) => tasks().map(|task| gpus_of_model(state, task, model)).sum(),
        (scope, _) if !scope.counts(job) => 0,
        (_, Limit::ActiveJobs | Limit::RunningJobs) => 1,
        (_, Limit::Nodes) => tasks().map(|task| task.node).collect::<BTreeSet<_>>().len() as u64,
        (_, limit) => tasks().map(|task| limit.per_task(task.size())).sum(),
    }
}
