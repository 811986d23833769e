//! Usage beside each limit and quota.

use std::collections::BTreeSet;

use neap_policy::{Limit, Policy};
use neap_protocol::api::{AssociationView, BankView, LimitsView, Usage};
use neap_spec::gpu_model::is_model;
use neap_spec::job::Association;
use neap_spec::labels::satisfies;
use neap_spec::text::counted;

use crate::state::{Account, Scope, State, Total};

impl State {
    /// Covers every listed association, every one with an unfinished job, and the default one of `user`.
    pub fn limits_view(&self, user: &str) -> LimitsView {
        let active = self.active_accounts().map(|(association, _)| association.clone());
        let own = self.policy.association(user, None).ok();
        let associations: BTreeSet<Association> = self.policy.associations().chain(active).chain(own).collect();
        LimitsView {
            associations: associations.iter().map(|association| self.association_view(association)).collect(),
            banks: self.bank_views(),
        }
    }

    pub fn bank_views(&self) -> Vec<BankView> {
        let banks = self.policy.banks.iter().map(|(name, bank)| BankView {
            name: name.clone(),
            parent: self.policy.lineage(name).nth(1).map(str::to_owned),
            gpu_quota: Usage { used: self.quota_used(name), limit: bank.gpu_quota.map(u64::from) },
            gpu_quota_by_model: (bank.gpu_quota_by_model.iter())
                .map(|(model, most)| {
                    (model.clone(), Usage { used: self.model_quota_used(name, model), limit: most.maximum() })
                })
                .collect(),
        });
        banks.collect()
    }

    pub fn association_view(&self, association: &Association) -> AssociationView {
        // A victim and the job that waits for its room never run together, so they are not added up.
        let usage = |scope, limit| {
            let used = |total| self.tally(association, scope, total).used(limit);
            let used = match limit {
                Limit::ActiveJobs => self.accounts.get(association).map_or(0, |account| account.active_jobs),
                _ => used(Total::Promised).max(used(Total::Occupied)),
            };
            Usage { used, limit: self.allowed(association, scope, limit) }
        };
        let queues = self.policy.queues.iter().filter(|(name, queue)| {
            !queue.limits.is_empty() && self.policy.queue_for(&association.bank, Some(name)).is_ok()
        });
        AssociationView {
            user: association.user.to_string(),
            bank: association.bank.to_string(),
            limits: Limit::ALL.into_iter().map(|limit| (limit, usage(Scope::Whole, limit))).collect(),
            queues: queues
                .map(|(name, queue)| {
                    (
                        name.clone(),
                        queue.limits.keys().map(|&limit| (limit, usage(Scope::Queue(name), limit))).collect(),
                    )
                })
                .collect(),
            max_gpus_by_model: (self.policy.model_limits(association))
                .map(|(model, _)| (model.to_owned(), usage(Scope::Model(model), Limit::Gpus)))
                .collect(),
        }
    }

    /// What an administrator should know before putting `policy` in force.
    pub fn policy_warnings(&self, policy: &Policy) -> Vec<String> {
        let is_dropped = |each: &Association| policy.association(&each.user, Some(&each.bank)).is_err();
        let dropped = self.active_accounts().filter(|(association, _)| is_dropped(association));
        let is_emptied = *policy == Policy::default() && self.policy != *policy;
        let emptied = is_emptied.then(|| "this policy is empty, so it lifts every limit and quota".to_owned());
        dropped
            .map(|(Association { user, bank }, account)| {
                let jobs = counted(account.active_jobs, "unfinished job");
                format!("{user} may no longer use the bank {bank}, but has {jobs} there, which [defaults] now limits")
            })
            .chain(emptied)
            .chain(self.queue_warnings(policy))
            .chain(self.model_warnings(policy))
            .collect()
    }

    fn queue_warnings(&self, policy: &Policy) -> Vec<String> {
        let mut warnings = Vec::new();
        if !policy.queues.is_empty() && policy.queues.values().all(|queue| !queue.default) {
            warnings.push("no queue has `default = true`, so a job without --queue is bound by none".to_owned());
        }
        for (name, queue) in policy.queues.iter().filter(|_| !self.nodes.builds().is_empty()) {
            if !self.nodes.builds().keys().any(|build| satisfies(&build.labels, &queue.labels)) {
                warnings.push(format!("no node is labelled {}, as the queue {name} needs", queue.labels.join(" and ")));
            }
        }
        let queues = self.index.unfinished.iter().filter_map(|job| self.jobs[job].spec.queue.as_deref());
        let removed: BTreeSet<&str> = queues.filter(|&queue| !policy.queues.contains_key(queue)).collect();
        let warn = |name| format!("the queue {name} has unfinished jobs, which go on without its priority and limits");
        warnings.into_iter().chain(removed.into_iter().map(warn)).collect()
    }

    /// A misspelt model would limit nothing.
    fn model_warnings(&self, policy: &Policy) -> Vec<String> {
        let own = policy.users.values().flatten().map(|membership| &membership.max_gpus_by_model);
        let tables = own.chain(policy.banks.values().map(|bank| &bank.gpu_quota_by_model));
        let texts: BTreeSet<&String> =
            tables.chain([&policy.default_gpus_by_model]).flat_map(|each| each.keys()).collect();
        let models = || self.nodes.builds().keys().flat_map(|build| build.models());
        let unknown =
            texts.into_iter().filter(|text| models().next().is_some() && !models().any(|each| is_model(each, text)));
        unknown.map(|text| format!("no GPU's model has the words {text:?}, so its limits bind nothing")).collect()
    }

    fn active_accounts(&self) -> impl Iterator<Item = (&Association, &Account)> {
        self.accounts.iter().filter(|(_, account)| account.active_jobs > 0)
    }
}
