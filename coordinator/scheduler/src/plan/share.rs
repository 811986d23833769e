//! An inference job's share of the surplus, measured as the policy's `surplus_share` says.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use neap_policy::SurplusShare;
use neap_spec::ids::{JobId, TaskId};

use crate::state::{Job, State, Task};

/// A job's share. The job with the smallest gets the next replica, and the job with the largest loses one first.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// Jobs without GPUs compare greater than all jobs with GPUs.
    is_cpu: bool,
    replicas: u64,
    /// The share that one replica adds, as a numerator and a denominator.
    step: (u64, u64),
}

impl Share {
    pub fn of(state: &State, job: &Job) -> Self {
        let shape = &job.spec.shape;
        let is_cpu = shape.gpus == 0;
        let step = match state.policy().scheduling.surplus_share {
            SurplusShare::Even => {
                let each = if is_cpu { shape.cores.into() } else { shape.gpu_charge().0 };
                (each.saturating_mul(job.span().into()), 1)
            }
            SurplusShare::Proportional => (1, job.max_surplus().max(1)),
        };
        Self { is_cpu, replicas: job.surplus_size(), step }
    }

    pub fn more(self, replicas: u64) -> Self {
        Self { replicas: self.replicas + replicas, ..self }
    }

    pub fn less(self, replicas: u64) -> Self {
        Self { replicas: self.replicas.saturating_sub(replicas), ..self }
    }

    /// The numerator of this share, over a common denominator with `other`.
    fn scaled(self, other: Self) -> u128 {
        u128::from(self.replicas) * u128::from(self.step.0) * u128::from(other.step.1)
    }

    fn gap(self, other: Self) -> u128 {
        self.scaled(other).abs_diff(other.scaled(self))
    }

    /// Whether this job may lose `replicas` so that `receiver` gains one.
    ///
    /// Its share must stay above the receiver's old one. Each move then raises the smaller share, so rebalancing ends.
    pub fn can_give(self, replicas: u64, receiver: Self) -> bool {
        replicas <= self.replicas && self.less(replicas) > receiver
    }

    /// Whether the two shares would be closer after that move.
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

/// Sorts surplus replicas in the order to preempt them. Each comes from the job whose share is then the largest; within
/// a job, unready, idle and new replicas go first.
pub fn preemption_order(state: &State, tasks: impl Iterator<Item = TaskId>) -> Vec<TaskId> {
    order_by_cost(state, tasks, &|task| state.preemption_cost(task))
}

/// Like [`preemption_order`], with another measure of what it costs to stop a replica.
pub fn order_by_cost(state: &State, tasks: impl Iterator<Item = TaskId>, cost: &dyn Fn(&Task) -> u64) -> Vec<TaskId> {
    let mut tasks: Vec<TaskId> = tasks.collect();
    tasks.sort_by_cached_key(|&task| (cost(&state.tasks()[&task]), Reverse(task)));
    let mut taken: BTreeMap<JobId, u64> = BTreeMap::new();
    let mut ranked: Vec<_> = (tasks.into_iter())
        .map(|task| {
            let job = &state.jobs()[&state.tasks()[&task].job];
            let before = taken.entry(job.id).or_default();
            *before += 1;
            Reverse((Share::of(state, job).less(*before - 1), job.queue_position(), task))
        })
        .collect();
    ranked.sort();
    ranked.into_iter().map(|Reverse((.., task))| task).collect()
}

/// Sorts surplus replicas in the order to reprieve them. If `max_nodes` is the problem, the fullest nodes come first.
pub fn reprieve_order(state: &State, tasks: impl Iterator<Item = TaskId>, lacks_hosts: bool) -> Vec<TaskId> {
    let mut order = preemption_order(state, tasks);
    order.reverse();
    if lacks_hosts {
        order.sort_by_cached_key(|task| {
            let task = &state.tasks()[task];
            Reverse(state.tasks_on(task.node).filter(|other| other.job == task.job).count())
        });
    }
    order
}
