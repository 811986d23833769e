//! What must be true of every plan.

use std::collections::BTreeMap;

use neap_policy::Limit;
use neap_protocol::api::{JobView, NodeView};
use neap_scheduler::{Allocation, Victim};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::states::{JobState, Tier};
use neap_spec::units::{Time, parse_duration};

use super::cluster_view::{ClusterView, JobTask, Scope, association, is_non_preemptible, is_promised};

pub type Reservations = BTreeMap<JobId, Reservation>;

pub struct Reservation {
    pub tasks_by_node: Vec<(NodeName, u64)>,
    pub start: Time,
    /// Whether the reservation binds only its own association's jobs.
    pub yields: bool,
}

pub struct Plan<'a> {
    pub before: ClusterView,
    pub after: ClusterView,
    pub job: JobId,
    pub tier: Tier,
    pub allocations: &'a [Allocation],
    pub victims: &'a [Victim],
}

impl Plan<'_> {
    pub fn is_first(&self) -> bool {
        matches!(self.before.jobs[&self.job].state, JobState::Held | JobState::Queued)
    }

    fn is_new_task(&self, (_, task): &JobTask) -> bool {
        self.allocations.iter().any(|allocation| allocation.task == task.id)
    }

    pub fn tasks_of(&self, victim: Victim) -> Vec<JobTask<'_>> {
        let all = self.before.promised();
        let first =
            all.iter().find(|(_, task)| victim == Victim::Surplus(task.id)).map(|(job, task)| (*job, task.index));
        let is_its = |(job, task): &JobTask| victim == Victim::Training(*job) || first == Some((*job, task.index));
        all.into_iter().filter(is_its).collect()
    }

    /// The first limit that the plan adds to, and that would then be exceeded with `kept` beside it.
    fn exceeded_limit(&self, kept: &[JobTask]) -> Option<Limit> {
        let owner = association(&self.after.jobs[&self.job]);
        let with: Vec<JobTask> = self.after.promised().into_iter().chain(kept.iter().copied()).collect();
        let without: Vec<JobTask> = with.iter().copied().filter(|task| !self.is_new_task(task)).collect();
        let is_exceeded = |&(scope, limit, allowed): &(Scope, Limit, u64)| {
            let used = self.after.placed_usage(&with, &owner, scope, limit);
            let adds = match limit {
                Limit::RunningJobs => self.is_first(),
                _ => used > self.after.usage(&without, &owner, scope, limit),
            };
            adds && used > allowed
        };
        self.after.limits(&self.after.jobs[&self.job]).into_iter().find(is_exceeded).map(|(_, limit, _)| limit)
    }

    pub fn stays_within_limits(&self) {
        assert_eq!(self.exceeded_limit(&[]), None, "a limit is exceeded by placing job {}", self.job);
        // A lost minimum replica comes back even under a quota that has been lowered since.
        if !self.is_first() {
            return;
        }
        for (bank, scope, quota) in self.after.quotas(&self.after.jobs[&self.job]) {
            let (was, used) = (self.before.quota_usage(bank, scope), self.after.quota_usage(bank, scope));
            assert!(used <= quota.max(was), "a limit is exceeded: {bank} uses {used} of {quota}");
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeView> {
        self.before.nodes.iter().filter(|node| self.allocations.iter().any(|allocation| allocation.node == node.name))
    }

    /// When the job must have ended, or `None` if it has no time limit.
    fn latest_end(&self, now: Time) -> Option<Time> {
        Some(now + parse_duration(self.before.jobs[&self.job].request.time.as_ref()?).unwrap())
    }

    pub fn keeps_to_open_nodes(&self, now: Time) {
        let request = &self.before.jobs[&self.job].request;
        assert!(
            request.on_nodes.iter().all(|name| self.nodes().any(|node| node.name == *name)),
            "a named node is missing"
        );
        for node in self.nodes() {
            assert!(!request.exclude_nodes.contains(&node.name), "an excluded node is used");
            assert!(request.constraint.iter().all(|label| node.labels.contains(label)), "a label is missing");
            if let Some(drain) = node.drain_at.as_ref().filter(|_| self.is_first() && self.tier != Tier::Surplus) {
                let is_gone = self.latest_end(now).is_some_and(|end| end <= Time::from_rfc3339(drain).unwrap());
                assert!(is_gone, "job {} would run past the drain of {}", self.job, node.name);
            }
        }
    }

    /// Checks that the plan delays no reservation, and returns whether it uses a reserved node. Training without a time
    /// limit is not checked.
    pub fn delays_no_reservation(&self, reservations: &Reservations, now: Time) -> bool {
        let (is_training, end) = (self.tier != Tier::Minimum, self.latest_end(now));
        if !self.is_first() || self.tier == Tier::Surplus || is_training && end.is_none() {
            return false;
        }
        let is_preemptible = self.tier == Tier::Preemptible;
        let stays = |task: &JobTask| is_non_preemptible(task) || is_preemptible && task.1.tier == Tier::Preemptible;
        let binds = |(holder, reservation): &(&JobId, &Reservation)| {
            let (holder, job) = (&self.before.jobs[holder], &self.before.jobs[&self.job]);
            holder.id != job.id
                && holder.request.preemptible == is_preemptible
                && (!reservation.yields || association(holder) == association(job))
        };
        let room = |cluster: &ClusterView, node: &NodeView, holder: &JobView| {
            cluster.room(node, &cluster.promised().into_iter().filter(stays).collect::<Vec<_>>(), holder, &[])
        };
        let mut is_beside = false;
        for (holder, Reservation { tasks_by_node, start, .. }) in reservations.iter().filter(binds) {
            for node in self.nodes() {
                let Some((_, tasks)) = tasks_by_node.iter().find(|(name, _)| *name == node.name) else { continue };
                let (holder, is_gone_in_time) = (&self.before.jobs[holder], end.is_some_and(|end| end <= *start));
                let kept = room(&self.before, node, holder).min(*tasks);
                let is_left = room(&self.after, node, holder) >= kept;
                assert!(
                    is_gone_in_time || is_left,
                    "a reservation is broken: job {}'s, by job {}",
                    holder.id,
                    self.job
                );
                is_beside = true;
            }
        }
        is_beside
    }

    pub fn spares_young_work(&self, now: Time) {
        for victim in self.victims {
            let Victim::Training(job) = victim else { continue };
            let job = &self.before.jobs[job];
            let Some(start) = job.started_at.as_ref().filter(|_| job.state == JobState::Running) else { continue };
            let age = now.since(Time::from_rfc3339(start).unwrap());
            assert!(age >= self.before.policy.scheduling.min_run_time, "job {} is preempted too young", job.id);
        }
    }

    pub fn takes_only_what_it_may(&self) {
        for (job, task) in self.victims.iter().flat_map(|&victim| self.tasks_of(victim)) {
            let count = |cluster: &ClusterView| cluster.replicas(*job).len() as u32;
            let minimum = self.before.jobs[job].request.min_replicas.unwrap_or(0);
            let has_model_quota = self.before.has_model_quota(*job);
            let keeps_minimum = count(&self.after) >= minimum.min(count(&self.before));
            assert!(keeps_minimum || has_model_quota, "a minimum is preempted: job {job}'s");
            let may_take = match task.tier {
                Tier::Guaranteed | Tier::Minimum => false,
                Tier::Preemptible => matches!(self.tier, Tier::Guaranteed | Tier::Minimum),
                Tier::Surplus => *job != self.job || has_model_quota,
            };
            assert!(may_take, "{} work is preempted by {} work", task.tier, self.tier);
        }
    }

    /// The limited GPU models that the plan keeps off, as it must if a waiting job is starving for them.
    fn models_left_to_earlier_jobs(&self) -> Vec<&str> {
        let job = &self.before.jobs[&self.job];
        let waits = |other: &JobView| {
            other.id != job.id && !other.request.preemptible && matches!(other.state, JobState::Held | JobState::Queued)
        };
        let may_leave = self.is_first() && self.tier != Tier::Preemptible && self.before.jobs.values().any(waits);
        let new: Vec<JobTask> = self.after.tasks.iter().filter(|task| self.is_new_task(task)).collect();
        let is_unused = |model: &&str| self.after.usage(&new, &association(job), Scope::Model(model), Limit::Gpus) == 0;
        let limited = self.before.barred_models(job, u32::MAX.into());
        limited.into_iter().filter(|_| may_leave).filter(is_unused).collect()
    }

    pub fn has_no_needless_victim(&self) {
        // Surplus may not use all free room, only what has been spare for long enough.
        if self.tier == Tier::Surplus && !self.after.policy.scheduling.grow_delay.is_zero() {
            return;
        }
        let job = &self.before.jobs[&self.job];
        // Room in the limits is made for the largest whole nodes that the job might get.
        if job.request.exclusive && !self.before.limits(job).is_empty() {
            return;
        }
        let mut barred = self.before.barred_models(job, self.allocations.len() as u64 * u64::from(job.request.gpus));
        barred.extend(self.models_left_to_earlier_jobs());
        for &victim in self.victims {
            let kept = self.tasks_of(victim);
            let staying = self.after.tasks.iter().filter(|task| !self.is_new_task(task)).filter(|task| {
                let is_stopping_already = self.before.tasks.contains(task) && self.tier == Tier::Surplus;
                is_promised(task) || is_stopping_already
            });
            let others: Vec<JobTask> = staying.chain(kept.iter().copied()).collect();
            let fits_beside_it = self.after.nodes.iter().all(|node| {
                let tasks = self.allocations.iter().filter(|allocation| allocation.node == node.name).count() as u64;
                tasks == 0 || self.after.room(node, &others, job, &barred) >= tasks
            });
            assert!(!fits_beside_it || self.exceeded_limit(&kept).is_some(), "a victim is needless: {victim:?}");
        }
    }
}
