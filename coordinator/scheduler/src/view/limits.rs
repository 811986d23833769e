//! Usage beside each limit and quota.

use std::collections::BTreeSet;

use neap_common::api::{AssociationView, BankView, LimitsView, Usage};
use neap_common::job::Association;
use neap_common::policy::{Limit, Policy};
use neap_common::text::counted;

use crate::state::{Account, State, Total};

impl State {
    /// Covers every listed association, every one with an unfinished job, and the default one of `user`.
    pub fn limits_view(&self, user: &str) -> LimitsView {
        let active = self.active_accounts().map(|(association, _)| association.clone());
        let own = self.policy.association(user, None).ok();
        let associations: BTreeSet<Association> = self.policy.associations().chain(active).chain(own).collect();
        let banks = self.policy.banks.iter().map(|(name, bank)| BankView {
            name: name.clone(),
            parent: self.policy.lineage(name).nth(1).map(str::to_owned),
            gpu_quota: Usage { used: self.quota_used(name), limit: bank.gpu_quota.map(u64::from) },
        });
        LimitsView {
            associations: associations.iter().map(|association| self.association_view(association)).collect(),
            banks: banks.collect(),
        }
    }

    pub fn association_view(&self, association: &Association) -> AssociationView {
        // A victim and the job that waits for its room never run together, so they are not added up.
        let used = |account: &Account, limit| match limit {
            Limit::ActiveJobs => account.active_jobs,
            _ => account[Total::Promised].used(limit).max(account[Total::Occupied].used(limit)),
        };
        let usage = |limit| Usage {
            used: self.accounts.get(association).map_or(0, |account| used(account, limit)),
            limit: self.policy.limit(association, limit),
        };
        AssociationView {
            user: association.user.to_string(),
            bank: association.bank.to_string(),
            limits: Limit::ALL.into_iter().map(|limit| (limit, usage(limit))).collect(),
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
            .collect()
    }

    fn active_accounts(&self) -> impl Iterator<Item = (&Association, &Account)> {
        self.accounts.iter().filter(|(_, account)| account.active_jobs > 0)
    }
}
