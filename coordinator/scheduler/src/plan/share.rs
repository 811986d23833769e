//! How much surplus an inference job has, in the terms that the policy evens out.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use neap_policy::SurplusShare;
use neap_spec::ids::{JobId, TaskId};

use crate::state::{Job, State};

/// Orders jobs from the one that gets the next replica to the one that gives up the next.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// Jobs without GPUs come after all those with.
    is_cpu: bool,
    replicas: u64,
    /// What a replica adds, as a fraction.
    step: (u64, u64),
}

impl Share {
    pub fn of(state: &State, job: &Job) -> Self {
        let shape = &job.spec.shape;
        let is_cpu = shape.gpus == 0;
        let step = match state.policy.scheduling.surplus_share {
            SurplusShare::Even => (if is_cpu { shape.cores } else { shape.gpus }.into(), 1),
            SurplusShare::Proportional => (1, job.elasticity().max(1)),
        };
        Self { is_cpu, replicas: job.surplus_size(), step }
    }

    pub fn more(self, replicas: u64) -> Self {
        Self { replicas: self.replicas + replicas, ..self }
    }

    pub fn less(self, replicas: u64) -> Self {
        Self { replicas: self.replicas.saturating_sub(replicas), ..self }
    }

    /// The share over a denominator in common with `other`.
    fn scaled(self, other: Self) -> u128 {
        u128::from(self.replicas) * u128::from(self.step.0) * u128::from(other.step.1)
    }

    fn gap(self, other: Self) -> u128 {
        self.scaled(other).abs_diff(other.scaled(self))
    }

    /// Whether this job may lose `replicas` so that `receiver` gains one.
    ///
    /// It must stay above where the receiver was. Each move then raises the poorest share involved, so moves end.
    pub fn can_give(self, replicas: u64, receiver: Self) -> bool {
        replicas <= self.replicas && self.less(replicas) > receiver
    }

    /// Whether that move leaves the two closer than they were.
    pub fn evens_out(self, replicas: u64, receiver: Self) -> bool {
        self.is_cpu != receiver.is_cpu || self.less(replicas).gap(receiver.more(1)) < self.gap(receiver)
    }
}

impl Ord for Share {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.is_cpu, self.scaled(*other)).cmp(&(other.is_cpu, other.scaled(*self)))
    }
}

impl PartialOrd for Share {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Share {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Share {}

/// Surplus replicas in the order to take them: each from the job that is then richest, its unready, idle and
/// newest first.
pub fn richest_first(state: &State, tasks: impl Iterator<Item = TaskId>) -> Vec<TaskId> {
    let mut tasks: Vec<TaskId> = tasks.collect();
    tasks.sort_by_cached_key(|&task| (state.worth(&state.tasks[&task]), Reverse(task)));
    let mut taken: BTreeMap<JobId, u64> = BTreeMap::new();
    let mut ranked: Vec<_> = (tasks.into_iter())
        .map(|task| {
            let job = &state.jobs[&state.tasks[&task].job];
            let before = taken.entry(job.id).or_default();
            *before += 1;
            Reverse((Share::of(state, job).less(*before - 1), job.place(), task))
        })
        .collect();
    ranked.sort();
    ranked.into_iter().map(|Reverse((.., task))| task).collect()
}

/// Surplus replicas in the order to spare them. Where hosts are what is short, the fullest hosts come first.
pub fn sparing_order(state: &State, tasks: impl Iterator<Item = TaskId>, lacks_hosts: bool) -> Vec<TaskId> {
    let mut order = richest_first(state, tasks);
    order.reverse();
    if lacks_hosts {
        order.sort_by_cached_key(|task| {
            let task = &state.tasks[task];
            Reverse(state.tasks_on(task.node).filter(|other| other.job == task.job).count())
        });
    }
    order
}
