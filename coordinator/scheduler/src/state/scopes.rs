//! The parts of an association's work that have limits of their own: one queue's jobs, or one GPU model.
//!
//! Their totals are added up when they are asked for, so that only a policy which has such limits pays for them.

use std::borrow::Cow;

use neap_policy::Limit;
use neap_spec::gpu_model::is_model;
use neap_spec::job::Association;

use super::{Job, Sign, State, Tally, Task, Total};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope<'a> {
    Whole,
    Queue(&'a str),
    /// The GPUs whose model has these words.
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

impl State {
    /// Those that work in these queues may count towards.
    pub(crate) fn scopes<'a>(
        &'a self,
        association: &Association,
        queues: impl IntoIterator<Item = &'a str>,
    ) -> impl Iterator<Item = Scope<'a>> {
        let models = self.policy.model_limits(association).map(|(model, _)| Scope::Model(model));
        [Scope::Whole].into_iter().chain(queues.into_iter().map(Scope::Queue)).chain(models)
    }

    /// `None` is unlimited.
    pub(crate) fn allowed(&self, association: &Association, scope: Scope, limit: Limit) -> Option<u64> {
        match scope {
            Scope::Whole => self.policy.limit(association, limit),
            Scope::Queue(queue) => self.policy.queue_limit(queue, limit),
            Scope::Model(_) if limit != Limit::Gpus => None,
            Scope::Model(model) => {
                self.policy.model_limits(association).find(|each| each.0 == model).map(|each| each.1)
            }
        }
    }

    pub(crate) fn has_node_limit(&self, job: &Job) -> bool {
        let mut scopes = self.scopes(job.association(), job.spec.queue.as_deref());
        scopes.any(|scope| self.allowed(job.association(), scope, Limit::Nodes).is_some())
    }

    pub(crate) fn tally(&self, association: &Association, scope: Scope, total: Total) -> Cow<'_, Tally> {
        let Some(account) = self.accounts.get(association) else { return Cow::default() };
        if scope == Scope::Whole {
            return Cow::Borrowed(&account[total]);
        }
        let mut tally = Tally::default();
        for job in account.placed.iter().map(|job| &self.jobs[job]) {
            let counts = |tier, stage: Option<_>| stage.is_some_and(|stage| total.counts(tier, stage));
            tally.jobs += u64::from(scope.counts(job) && counts(job.tier(), job.stage()));
            for task in self.tasks_of(job).filter(|task| counts(task.tier, task.stage())) {
                self.count_in(scope, &mut tally, task, Sign::Add);
            }
        }
        Cow::Owned(tally)
    }

    pub(crate) fn count_in(&self, scope: Scope, tally: &mut Tally, task: &Task, sign: Sign) {
        match scope {
            Scope::Model(model) => sign.apply(&mut tally.gpus, self.gpus_of_model(task, model)),
            _ if scope.counts(&self.jobs[&task.job]) => tally.count_task(task, sign),
            _ => {}
        }
    }

    pub(crate) fn gpus_of_model(&self, task: &Task, model: &str) -> u64 {
        let slots = &self.nodes[task.node].slots;
        task.resources.gpus.slots().filter(|&at| is_model(&slots[at].gpu.model, model)).count() as u64
    }

    /// The bank's own accounts, and those of the banks below it.
    pub(crate) fn associations_under<'a>(&'a self, bank: &'a str) -> impl Iterator<Item = &'a Association> {
        self.accounts.keys().filter(move |each| self.policy.lineage(&each.bank).any(|above| above == bank))
    }

    pub(crate) fn model_quota_used(&self, bank: &str, model: &str) -> u64 {
        let used = |each| self.tally(each, Scope::Model(model), Total::HoldingGuaranteed).gpus;
        self.associations_under(bank).map(used).sum()
    }

    /// Whether the quotas on GPU models let a surplus replica become part of the minimum.
    pub(crate) fn may_join_minimum(&self, surplus: &Task, in_place_of: Option<&Task>) -> bool {
        self.policy.model_quotas(&self.jobs[&surplus.job].association().bank).all(|(bank, model, quota)| {
            let freed = in_place_of.map_or(0, |task| self.gpus_of_model(task, model));
            let added = self.gpus_of_model(surplus, model).saturating_sub(freed);
            added == 0 || self.model_quota_used(bank, model) + added <= quota
        })
    }

    /// The models that an association has a limit or a quota on.
    pub(crate) fn limited_models<'a>(&'a self, association: &'a Association) -> impl Iterator<Item = &'a str> {
        let quotas = self.policy.model_quotas(&association.bank).map(|(_, model, _)| model);
        self.policy.model_limits(association).map(|(model, _)| model).chain(quotas)
    }
}
