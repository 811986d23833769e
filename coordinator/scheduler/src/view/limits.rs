//! Usage beside each limit, quota and budget.

use std::collections::BTreeSet;

use neap_policy::{BudgetId, Limit, Policy};
use neap_protocol::api::{AssociationView, BankView, BudgetView, LimitsView, Usage};
use neap_spec::amount::Amount;
use neap_spec::gpu_model::is_model;
use neap_spec::job::Association;
use neap_spec::labels::satisfies;
use neap_spec::text::counted;

use crate::limits::{self, Scope};
use crate::refusal::Refusal;
use crate::state::{Account, BudgetUse, HOUR_MS, State, UsageBasis};

/// The limits of every association that is in the policy or has an unfinished job, and of the default one of `user`.
pub fn limits_view(state: &State, user: &str) -> LimitsView {
    let active = active_accounts(state).map(|(association, _)| association.clone());
    let own = state.policy().association(user, None).ok();
    let associations: BTreeSet<Association> = state.policy().associations().chain(active).chain(own).collect();
    LimitsView {
        associations: associations.iter().map(|association| association_view(state, association)).collect(),
        banks: bank_views(state),
        budgets: budget_views(state),
    }
}

pub fn budget_views(state: &State) -> Vec<BudgetView> {
    let view = |(id, used): (BudgetId, BudgetUse)| BudgetView {
        gpu_hours: used.allowed_ms as f64 / HOUR_MS,
        used_gpu_hours: used.used_ms as f64 / HOUR_MS,
        spent: state.spent_budgets().contains(&id),
        renews_at: id.is_monthly.then(|| state.next_month().rfc3339()),
        bank: id.bank,
        user: id.user,
    };
    state.budget_use().into_iter().map(view).collect()
}

pub fn bank_views(state: &State) -> Vec<BankView> {
    let banks = state.policy().banks.iter().map(|(name, bank)| BankView {
        name: name.clone(),
        parent: state.policy().lineage(name).nth(1).map(str::to_owned),
        gpu_quota: Usage { used: Amount(state.quota_used(name)), limit: bank.gpu_quota.map(u64::from) },
        gpu_quota_by_model: (bank.gpu_quota_by_model.iter())
            .map(|(model, most)| {
                (
                    model.clone(),
                    Usage { used: Amount(limits::model_quota_used(state, name, model)), limit: most.maximum() },
                )
            })
            .collect(),
    });
    banks.collect()
}

pub fn association_view(state: &State, association: &Association) -> AssociationView {
    // A victim and the job that waits for its room never run together, so they are not added up.
    let usage = |scope, limit| {
        let used = |total| limits::limit_usage(state, association, scope, total).used(limit);
        let used = match limit {
            Limit::ActiveJobs => state.accounts().get(association).map_or(0, |account| account.active_jobs),
            _ => used(UsageBasis::Promised).max(used(UsageBasis::Occupied)),
        };
        let most = limits::allowed(state, association, scope, limit).map(|units| limit.amount(units).rounded_up());
        Usage { used: limit.amount(used), limit: most }
    };
    let queues = state.policy().queues.iter().filter(|(name, queue)| {
        !queue.limits.is_empty() && state.policy().queue_for(&association.bank, Some(name)).is_ok()
    });
    AssociationView {
        user: association.user.to_string(),
        bank: association.bank.to_string(),
        limits: Limit::ALL.into_iter().map(|limit| (limit, usage(Scope::Whole, limit))).collect(),
        queues: queues
            .map(|(name, queue)| {
                (name.clone(), queue.limits.keys().map(|&limit| (limit, usage(Scope::Queue(name), limit))).collect())
            })
            .collect(),
        max_gpus_by_model: (state.policy().model_limits(association))
            .map(|(model, _)| (model.to_owned(), usage(Scope::Model(model), Limit::Gpus)))
            .collect(),
    }
}

/// The warnings for an administrator who is about to put `policy` in force.
pub fn policy_warnings(state: &State, policy: &Policy) -> Vec<String> {
    let is_dropped = |each: &Association| policy.association(&each.user, Some(&each.bank)).is_err();
    let dropped = active_accounts(state).filter(|(association, _)| is_dropped(association));
    let is_emptied = *policy == Policy::default() && state.policy() != policy;
    let emptied = is_emptied.then(|| "this policy is empty, so it lifts every limit and quota".to_owned());
    dropped
        .map(|(Association { user, bank }, account)| {
            let jobs = counted(account.active_jobs, "unfinished job");
            format!("{user} may no longer use the bank {bank}, but has {jobs} there, which [defaults] now limits")
        })
        .chain(emptied)
        .chain(queue_warnings(state, policy))
        .chain(model_warnings(state, policy))
        .collect()
}

fn queue_warnings(state: &State, policy: &Policy) -> Vec<String> {
    let mut warnings = Vec::new();
    if !policy.queues.is_empty() && policy.queues.values().all(|queue| !queue.default) {
        warnings.push("no queue has `default = true`, so a job without --queue is bound by none".to_owned());
    }
    for (name, queue) in policy.queues.iter().filter(|_| !state.nodes().node_types().is_empty()) {
        if !state.nodes().node_types().keys().any(|node_type| satisfies(&node_type.labels, &queue.labels)) {
            warnings.push(format!("no node is labelled {}, as the queue {name} needs", queue.labels.join(" and ")));
        }
    }
    let queues = state.index().unfinished.iter().filter_map(|job| state.jobs()[job].spec.queue.as_deref());
    let removed: BTreeSet<&str> = queues.filter(|&queue| !policy.queues.contains_key(queue)).collect();
    let warn = |name| format!("the queue {name} has unfinished jobs, which go on without its priority and limits");
    warnings.into_iter().chain(removed.into_iter().map(warn)).collect()
}

/// Warns of limits on GPU models that no node has, since a misspelt model limits nothing.
fn model_warnings(state: &State, policy: &Policy) -> Vec<String> {
    let own = policy.users.values().flatten().map(|membership| &membership.max_gpus_by_model);
    let tables = own.chain(policy.banks.values().map(|bank| &bank.gpu_quota_by_model));
    let texts: BTreeSet<&String> = tables.chain([&policy.default_gpus_by_model]).flat_map(|each| each.keys()).collect();
    let models = || state.nodes().node_types().keys().flat_map(|node_type| node_type.gpus()).map(|gpu| gpu.model);
    let unknown =
        texts.into_iter().filter(|text| models().next().is_some() && !models().any(|each| is_model(each, text)));
    unknown.map(|text| format!("no GPU's model has the words {text:?}, so its limits bind nothing")).collect()
}

fn active_accounts(state: &State) -> impl Iterator<Item = (&Association, &Account)> {
    state.accounts().iter().filter(|(_, account)| account.active_jobs > 0)
}

/// An earlier policy. `back` is 1 for the policy that was replaced last.
pub fn replaced_policy(state: &State, back: usize) -> Result<&Policy, Refusal> {
    let kept = state.replaced_policies();
    kept.iter().rev().nth(back.wrapping_sub(1)).map(|policy| &**policy).ok_or_else(|| {
        Refusal::Unknown(match kept.len() as u64 {
            0 => "no policy has been replaced yet; leave out --previous for the one in force".to_owned(),
            count => {
                format!("neap has {}; give --previous a number from 1 to {count}", counted(count, "earlier version"))
            }
        })
    })
}
