//! Who goes next. No priority is stored: a pass works it out for the heads that have room.

mod fair_tree;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

pub use fair_tree::{FairTree, Member};
use neap_protocol::api::PriorityTerms;
use neap_spec::job::Association;
use neap_spec::units::Time;

use crate::Scheduler;
use crate::state::{Job, Place, State};

/// Fair shares are kept this long for each association, so that the cost of a choice does not grow with their number.
const KEPT_FOR_EACH: Duration = Duration::from_secs(1);
const LONGEST_KEPT: Duration = Duration::from_secs(300);
/// Starting and stopping take about this long, so no job counts as shorter.
const SHORTEST_RUN: Duration = Duration::from_secs(10);

/// Not stored. They decide only the order of jobs that all could be placed, so a settled round stays settled.
#[derive(Clone, Default)]
pub struct FairShares {
    by_association: BTreeMap<Association, f64>,
    good_until: Time,
    accounts: usize,
}

impl FairShares {
    pub fn of(&self, association: &Association) -> f64 {
        self.by_association.get(association).copied().unwrap_or(1.0)
    }
}

/// The greatest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub is_overdue: bool,
    /// Such a job fits only where GPUs are idle, which work that takes their cores must not keep so. False if overdue.
    pub has_gpus: bool,
    /// In thousandths. Zero for an overdue job, so that the oldest of those is first.
    pub points: i64,
    pub place: Reverse<Place>,
}

impl Scheduler {
    pub(crate) fn fair_shares(&self) -> Cow<'_, FairShares> {
        let (state, kept) = (&self.state, &self.fair_shares);
        if state.now < kept.good_until && state.accounts.len() == kept.accounts {
            return Cow::Borrowed(kept);
        }
        let usage = state.weighted_usage();
        let by_association = FairTree::new(&state.policy, usage.iter().map(|(each, &usage)| (each, usage))).ranks();
        let good_until = state.now + (KEPT_FOR_EACH * usage.len() as u32).min(LONGEST_KEPT);
        Cow::Owned(FairShares { by_association, good_until, accounts: state.accounts.len() })
    }

    pub(crate) fn renew_fair_shares(&mut self) {
        if let Cow::Owned(renewed) = self.fair_shares() {
            self.fair_shares = renewed;
        }
    }
}

impl State {
    /// Of every association that the policy lists, or that has had a job.
    pub(crate) fn weighted_usage(&self) -> BTreeMap<Association, f64> {
        let (settings, now) = (&self.policy.priority, self.moment().wall);
        let used = self.accounts.iter().map(|(association, account)| {
            let (gpus, cores) = account.decayed_usage(now, settings.half_life);
            (association.clone(), gpus * settings.gpu_weight + cores * settings.core_weight)
        });
        let unused = self.policy.associations().filter(|each| !self.accounts.contains_key(each));
        used.chain(unused.map(|each| (each, 0.0))).collect()
    }

    pub(crate) fn priority_terms(&self, time: Time, job: &Job, shares: &FairShares) -> PriorityTerms {
        let (weights, waited) = (&self.policy.priority, time.since(self.aging_since(job)).as_secs_f64());
        let expected = self.run_time(job).expected().max(SHORTEST_RUN).as_secs_f64();
        PriorityTerms {
            fair_share: f64::from(weights.fair_share) * shares.of(job.association()),
            queue: self.queue_points(job) as f64,
            age: f64::from(weights.age) * waited / 3600.0,
            short_jobs: f64::from(weights.short_jobs) * (1.0 + waited / expected).log2(),
            nice: 0.0 - f64::from(weights.nice) * f64::from(job.spec.nice),
        }
    }

    pub(crate) fn queue_points(&self, job: &Job) -> u64 {
        let queue = job.spec.queue.as_deref().and_then(|queue| self.policy.queues.get(queue));
        u64::from(self.policy.priority.queue) * u64::from(queue.map_or(0, |queue| queue.priority))
    }

    pub(crate) fn rank(&self, job: &Job, shares: &FairShares) -> Rank {
        self.rank_at(self.now, job, shares)
    }

    pub(crate) fn rank_at(&self, time: Time, job: &Job, shares: &FairShares) -> Rank {
        let is_overdue = self.overdue_at(job).is_some_and(|overdue| overdue <= time);
        let points = if is_overdue { 0 } else { (self.priority_terms(time, job, shares).total() * 1000.0) as i64 };
        Rank { is_overdue, has_gpus: !is_overdue && job.spec.shape.gpus > 0, points, place: Reverse(job.place()) }
    }

    pub(crate) fn overdue_at(&self, job: &Job) -> Option<Time> {
        let after = self.policy.priority.overdue_after;
        (!after.is_zero()).then(|| self.aging_since(job) + after)
    }

    pub(crate) fn is_overdue(&self, job: &Job) -> bool {
        self.overdue_at(job).is_some_and(|time| time <= self.now)
    }

    /// From then on, later jobs must not starve it of its limits.
    pub(crate) fn senior_at(&self, job: &Job) -> Time {
        self.aging_since(job) + self.policy.scheduling.reserve_after
    }

    /// From then on, it may gather nodes. A job of several GPUs needs to even in a backlog, or none of them would start.
    pub(crate) fn may_reserve_at(&self, job: &Job) -> Time {
        let since = if job.gpus() > 1 { job.waiting_since() } else { self.aging_since(job) };
        since + self.policy.scheduling.reserve_after
    }
}
