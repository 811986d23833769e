//! Plans preemptible training in the room of other preemptible training.
//!
//! A job that is demoted, or is on nodes reserved for the waiting job, gives way at once. Any other does so only if its
//! user then still borrows at least as much as the receiver. Each such move raises the smaller amount, so they end.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use neap_policy::Limit;
use neap_spec::amount::Amount;
use neap_spec::states::Tier;

use super::Plan;
use super::filters::{has_room_for, protected_until, tasks_allowed};
use super::request::Request;
use super::search::{candidate_nodes, on_free_room};
use super::trial::{Baseline, PreemptionTrial};
use super::victims::take_surplus;
use crate::limits;
use crate::state::{Account, Job, NodeId, ReclaimLevel, State, UsageBasis, Victim};

/// The GPUs of each user's placed preemptible training, in all banks, in the units of [`Amount`].
pub struct Borrowers<'a> {
    state: &'a State,
    by_user: BTreeMap<&'a str, u64>,
    /// The accounts that borrow, each with its user's GPUs, most first.
    accounts: Vec<(u64, &'a Account)>,
    most_left: OnceCell<u64>,
}

/// A job that could give way.
#[derive(Clone, Copy)]
struct Giver<'a> {
    job: &'a Job,
    /// The GPUs that it borrows. `None` if it gives way however little its user borrows.
    gpus: Option<u64>,
}

fn user_of(job: &Job) -> &str {
    &job.association().user
}

fn gpus_borrowed(state: &State, job: &Job) -> u64 {
    state
        .tasks_of(job)
        .filter(|task| task.tier == Tier::Preemptible && task.is_promised())
        .map(|task| task.size().gpus.0)
        .sum()
}

impl<'a> Borrowers<'a> {
    pub fn of(state: &'a State) -> Self {
        let (mut by_user, borrowing) =
            (BTreeMap::new(), Vec::from_iter(state.accounts().iter().filter(|(_, each)| each.borrowed_gpus > 0)));
        for (association, account) in &borrowing {
            *by_user.entry(&*association.user).or_default() += account.borrowed_gpus;
        }
        let mut accounts = Vec::from_iter(borrowing.into_iter().map(|(owner, each)| (by_user[&*owner.user], each)));
        accounts.sort_by_key(|&(gpus, _)| Reverse(gpus));
        Self { state, by_user, accounts, most_left: OnceCell::new() }
    }

    /// The most that any user would still borrow after giving up one job.
    pub fn most_left(&self) -> u64 {
        *self.most_left.get_or_init(|| {
            let mut most = 0;
            for &(gpus, account) in &self.accounts {
                if gpus <= most {
                    break;
                }
                let jobs = account.placed.iter().map(|job| gpus_borrowed(self.state, &self.state.jobs()[job]));
                most = jobs.filter(|&own| own > 0).map(|own| gpus - own).fold(most, u64::max);
            }
            most
        })
    }

    pub fn gpus_of_user(&self, user: &str) -> u64 {
        self.by_user.get(user).copied().unwrap_or(0)
    }

    /// What the job's user borrows.
    fn gpus_of(&self, job: &Job) -> u64 {
        self.gpus_of_user(user_of(job))
    }

    pub fn plan_for(&self, job: &'a Job, may_rebalance: bool) -> Option<Plan> {
        let (state, mut request) = (self.state, Request::job(self.state, job));
        let floor = self.gpus_of(job) + limits::amount_needed(state, &request.demand, Limit::Gpus);
        // Whoever borrows more could otherwise keep the nodes by reserving them for their next job.
        let gives_way = |holder: &&Job| holder.tier() == Tier::Preemptible && self.gpus_of(holder) >= floor;
        let holders = state.reservations().keys().map(|holder| &*state.jobs()[holder]).filter(gives_way);
        (request.ignored_reservations, request.takes_borrowed) = (holders.map(|holder| holder.id).collect(), true);
        let givers = self.givers(job, may_rebalance.then_some(floor));
        if givers.is_empty() || !has_room_for(state, &request, request.reach()) {
            return None;
        }
        let roomier = candidate_nodes(state, &request, ReclaimLevel::WithoutSurplus);
        let taken = self.choose_givers(&request, &roomier, &givers, floor)?;
        let mut trial = on_free_room(state, &request);
        taken.iter().for_each(|giver| trial.take(Victim::Training(giver.job.id)));
        take_surplus(state, &request, &mut trial, roomier, |_| true)?;
        let plan = trial.into_plan();
        // Whole nodes may have more GPUs than the job needs.
        let given = Amount::whole(plan.allocations.iter().map(|(_, gpus)| u64::from(gpus.count())).sum());
        let floor = if job.spec.shape.exclusive { self.gpus_of(job) + given.0 } else { floor };
        // A job without GPUs evens nothing out, so two of them would take turns for ever.
        let is_even = |giver: &Giver| floor > self.gpus_of(job) && self.left_to(giver.job, &taken) >= floor;
        taken.iter().all(|giver| giver.gpus.is_none() || is_even(giver)).then_some(plan)
    }

    /// `floor` is what the receiver would borrow, if it may rebalance.
    fn givers(&self, receiver: &Job, floor: Option<u64>) -> Vec<Giver<'a>> {
        let state = self.state;
        let is_more_at_home = |one: &Job, other: &Job, job: &Job| {
            !state.advance_reservations().is_empty()
                && state
                    .tasks_of(job)
                    .any(|task| state.is_reserved_for(task.node, one) && !state.is_reserved_for(task.node, other))
        };
        let giver = |job: &'a Job| {
            if protected_until(state, job, state.now()).is_some() || is_more_at_home(job, receiver, job) {
                return None;
            }
            if job.is_demoted() || is_more_at_home(receiver, job, job) {
                return Some(Giver { job, gpus: None });
            }
            let gpus = floor.filter(|&floor| self.gpus_of(job) >= floor).map(|_| gpus_borrowed(state, job))?;
            (Some(self.gpus_of(job) - gpus) >= floor).then_some(Giver { job, gpus: Some(gpus) })
        };
        // Once borrowing is even, no user has more than the floor, and no job is visited.
        let accounts = self.accounts.iter().take_while(|&&(gpus, _)| floor.is_some_and(|floor| gpus > floor));
        let at_home = state.reserved_nodes(receiver, true).flat_map(|node| state.tasks_on(node)).map(|task| &task.job);
        let jobs =
            BTreeSet::from_iter(accounts.flat_map(|(_, each)| &each.placed).chain(&state.index().idle).chain(at_home));
        let jobs = jobs.into_iter().map(|job| &*state.jobs()[job]);
        jobs.filter(|job| job.is_placed() && job.is_preemptible()).filter_map(giver).collect()
    }

    /// What the job's user would borrow without `taken`.
    fn left_to(&self, job: &Job, taken: &[Giver]) -> u64 {
        let own = taken.iter().filter(|giver| user_of(giver.job) == user_of(job));
        self.gpus_of(job) - own.map(|giver| gpus_borrowed(self.state, giver.job)).sum::<u64>()
    }

    /// Clears one node at a time, so that no user's allowance is spent on room that is too scattered to use.
    fn choose_givers(
        &self,
        request: &Request,
        roomier: &[NodeId],
        givers: &[Giver<'a>],
        floor: u64,
    ) -> Option<Vec<Giver<'a>>> {
        let (state, baseline) = (self.state, Baseline::Level(ReclaimLevel::WithoutSurplus));
        let mut trial = PreemptionTrial::new(state, request, baseline, UsageBasis::PromisedWithoutSurplus);
        trial.consider(roomier.iter().copied());
        let order = |giver: &Giver, taken: &[Giver]| {
            (giver.gpus.is_some(), Reverse(self.left_to(giver.job, taken)), Reverse(giver.job.placed_by))
        };
        let mut by_node: BTreeMap<NodeId, Vec<Giver>> = BTreeMap::new();
        for (giver, task) in givers.iter().flat_map(|giver| state.tasks_of(giver.job).map(move |task| (giver, task))) {
            by_node.entry(task.node).or_default().push(*giver);
        }
        by_node.retain(|&node, _| {
            state.nodes()[node].fits(&request.demand.shape, request.reach()) && tasks_allowed(state, request, node) > 0
        });
        let mut nodes = Vec::from_iter(by_node);
        nodes.sort_by_cached_key(|(_, here)| here.iter().map(|giver| order(giver, &[])).min());
        let mut taken: Vec<Giver> = Vec::new();
        for (node, here) in nodes {
            let before = taken.len();
            while !trial.fits() && !trial.capacities.contains_key(&node) {
                let may_give = |giver: &&Giver| {
                    taken.iter().all(|other| other.job.id != giver.job.id)
                        && giver.gpus.is_none_or(|gpus| self.left_to(giver.job, &taken) - gpus >= floor)
                };
                let Some(&next) = here.iter().filter(may_give).min_by_key(|giver| order(giver, &taken)) else {
                    taken.drain(before..).for_each(|giver| trial.put_back(Victim::Training(giver.job.id)));
                    break;
                };
                trial.take(Victim::Training(next.job.id));
                taken.push(next);
            }
        }
        trial.fits().then_some(())?;
        trial.reprieve(taken.iter().rev().map(|giver| Victim::Training(giver.job.id)));
        let victims: BTreeSet<Victim> = trial.victims().collect();
        taken.retain(|giver| victims.contains(&Victim::Training(giver.job.id)));
        Some(taken)
    }
}
