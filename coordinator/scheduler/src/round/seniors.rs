//! Keeps newcomers from starving a job of its limits.
//!
//! A *senior* is guaranteed work that has waited for `reserve_after`. While it is held, it has a stake in each limit
//! and quota that holds it. Once it fits them it has a stake in all, for as long as it has a reservation. Later
//! guaranteed work that would use what the oldest stake needs is held, unless it should end before that is needed.

use std::collections::BTreeMap;

use neap_policy::Limit;
use neap_protocol::api::Excess;
use neap_spec::ids::JobId;
use neap_spec::job::Association;
use neap_spec::units::Time;

use crate::holds::{Charge, barring};
use crate::state::{Demand, Job, Place, RunTime, Scope, State, Total};

/// A limit of one association, or a quota that many share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pool {
    association: Option<Association>,
    limit: String,
    bank_queue_and_model: [Option<String>; 3],
}

impl Pool {
    fn of(association: &Association, Excess { limit, bank, queue, gpu_model, .. }: Excess) -> Self {
        let association = bank.is_none().then(|| association.clone());
        Self { association, limit, bank_queue_and_model: [bank, queue, gpu_model] }
    }
}

/// Derived from the state, and brought up to date for the associations that events touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seniors {
    /// How much each senior needs.
    by_pool: BTreeMap<Pool, BTreeMap<Place, u64>>,
    by_association: BTreeMap<Association, Vec<(Pool, Place)>>,
}

/// A senior that the jobs like some other must respect.
pub struct Stake {
    pub senior: Place,
    pub excess: Excess,
    /// The last time at which such a job could start and be gone soon enough.
    pub last_start: Option<Time>,
}

impl Stake {
    pub fn binds(&self, now: Time) -> bool {
        self.last_start.is_none_or(|last| last < now)
    }
}

/// For as long as nothing is placed or ends.
pub type Forecasts = BTreeMap<JobId, Option<Forecast>>;

/// When a senior is expected to need its stake.
#[derive(Clone, Copy)]
pub struct Forecast {
    pub release: Time,
    /// What a job without a time limit must end by.
    horizon: Time,
}

impl Seniors {
    /// Returns the banks in whose quotas the association had or has a stake.
    pub fn update(&mut self, state: &State, association: &Association) -> Vec<String> {
        let old = self.by_association.remove(association).unwrap_or_default();
        for (pool, place) in &old {
            let seniors = self.by_pool.get_mut(pool).expect("the two maps agree");
            seniors.remove(place);
            if seniors.is_empty() {
                self.by_pool.remove(pool);
            }
        }
        for (job, excess) in state.stakes_of(association) {
            let (needed, pool) = (excess.needed, Pool::of(association, excess));
            if self.by_pool.entry(pool.clone()).or_default().insert(job.place(), needed).is_none() {
                self.by_association.entry(association.clone()).or_default().push((pool, job.place()));
            }
        }
        let stakes = old.iter().chain(self.by_association.get(association).into_iter().flatten());
        stakes.filter_map(|(pool, _)| pool.bank_queue_and_model[0].clone()).collect()
    }

    /// The stakes that placing this job would cut into. They bind only jobs that came after their seniors.
    pub fn stakes_against(&self, state: &State, job: &Job, forecasts: &mut Forecasts) -> Vec<Stake> {
        if self.by_pool.is_empty() || !job.demand().is_firm() {
            return Vec::new();
        }
        let (association, demand) = (job.association(), job.demand());
        let mut charges = state.charges(association, &demand, Total::HoldingGuaranteed);
        // A job that can do without the GPU models in question is kept off them, and not held.
        let left = state.models_left_to_seniors(job);
        let is_avoided =
            |charge: &Charge| charge.model().is_some_and(|model| charge.is_over() || left.contains(&model));
        if charges.iter().any(is_avoided) {
            let models: Vec<&str> = charges.iter().filter(|each| is_avoided(each)).filter_map(Charge::model).collect();
            if state.can_do_without(&demand, &models) {
                charges.retain(|charge| charge.model().is_none_or(|model| !models.contains(&model)));
            }
        }
        let stake = |charge: Charge| {
            let (&senior, &needed) = self.by_pool.get(&Pool::of(association, charge.as_excess()))?.first_key_value()?;
            if !(Charge { in_use: charge.in_use.saturating_add(needed), ..charge }).is_over() {
                return None;
            }
            let waiting = &state.jobs[&senior.job];
            let last_start = match *forecasts.entry(senior.job).or_insert_with(|| state.forecast(waiting)) {
                // Only an end of inference would help it, so training is in nobody's way.
                None => demand.is_training().then_some(Time(u64::MAX)),
                Some(Forecast { release, horizon }) => {
                    let run_time = state.run_time(job);
                    let by = if matches!(run_time, RunTime::Limit(_)) { release } else { horizon };
                    let stay = state.stay_of(run_time, waiting);
                    stay.and_then(|stay| by.0.checked_sub(stay.as_millis() as u64).map(Time))
                }
            };
            Some(Stake { senior, excess: Charge { needed, ..charge }.as_excess(), last_start })
        };
        charges.into_iter().filter_map(stake).collect()
    }
}

impl State {
    fn stakes_of<'a>(&'a self, association: &'a Association) -> Vec<(&'a Job, Excess)> {
        let in_all = |demand: &Demand| -> Vec<Excess> {
            let charges = self.charges(association, demand, Total::HoldingGuaranteed);
            charges.iter().filter(|charge| charge.needed > 0 && !charge.is_over()).map(Charge::as_excess).collect()
        };
        let (mut stakes, mut blockers) = (Vec::new(), None);
        for (demand, line) in self.accounts[association].lines.iter().filter(|(demand, _)| demand.is_firm()) {
            let Some(job) = line.held.first().map(|first| &*self.jobs[&first.job]) else { continue };
            if self.senior_at(job) > self.now || !self.could_run(association, demand) {
                continue;
            }
            let mut excesses = self.excesses(association, demand);
            // In the round that releases it, it has the first turn.
            let blocker = blockers.get_or_insert_with(|| self.blockers(association)).of(self, demand);
            if excesses.is_empty() && blocker.is_none_or(|blocker| job.place() < blocker) {
                excesses = in_all(demand);
            }
            stakes.extend(excesses.into_iter().map(|excess| (job, excess)));
        }
        let holders = self.reservations.iter().filter(|(_, each)| each.term.ahead_of.is_none());
        let holders = holders
            .map(|(job, _)| &*self.jobs[job])
            .filter(|job| job.demand().is_firm() && self.senior_at(job) <= self.now);
        for job in holders.filter(|job| job.association() == association && !self.is_held(job)) {
            stakes.extend(in_all(&job.demand()).into_iter().map(|excess| (job, excess)));
        }
        stakes
    }

    /// The limited GPU models that a job keeps off, since a senior needs their limits and the job has others to run on.
    pub(crate) fn models_left_to_seniors<'a>(&'a self, job: &'a Job) -> Vec<&'a str> {
        let association = job.association();
        if self.limited_models(association).next().is_none() || !job.demand().is_firm() {
            return Vec::new();
        }
        let (demand, mut left) = (job.demand(), Vec::new());
        let charges = self.charges(association, &demand, Total::HoldingGuaranteed);
        for (charge, model) in charges.iter().filter_map(|charge| Some((charge, charge.model()?))) {
            let needs_it = |theirs: &Demand, first: Place| {
                let (senior, room) = (&self.jobs[&first.job], charge.allowed.saturating_sub(charge.in_use));
                let is_short = theirs.gpus() > room;
                let is_gathering = self.has_reservation(senior.id) && theirs.gpus() + charge.needed > room;
                let limited: Vec<&str> = self.limited_models(senior.association()).collect();
                (is_short || is_gathering)
                    && self.senior_at(senior) <= self.now
                    && theirs.gpus() <= charge.allowed
                    && self.may_use(theirs, charge.scope)
                    && !self.can_do_without(theirs, &limited)
            };
            let shares_it = |owner: &&Association| match charge.bank {
                Some(bank) => self.policy.lineage(&owner.bank).any(|each| each == bank),
                None => *owner == association,
            };
            let lines = self.index.waiting.iter().filter(shares_it).flat_map(|owner| &self.accounts[owner].lines);
            let mut firsts = lines.filter(|(theirs, _)| theirs.is_firm()).flat_map(|(theirs, line)| {
                line.held.firsts().chain(line.queued.firsts()).map(move |(_, first)| (theirs, first))
            });
            if firsts.any(|(theirs, first)| first < job.place() && needs_it(theirs, first)) {
                left.push(self.limited_models(association).find(|each| *each == model).expect("it has a charge"));
            }
        }
        let demand = barring(&demand, charges.iter().filter(|charge| charge.is_over()));
        if self.can_do_without(&demand, &left) { left } else { Vec::new() }
    }

    /// When a waiting job should have its reservation's room, or fit its limits. `None` if no end of training helps.
    pub(crate) fn forecast(&self, job: &Job) -> Option<Forecast> {
        let (association, demand) = (job.association(), job.demand());
        let mut charges = self.charges(association, &demand, Total::holding(demand.tier));
        let reservation = self.reservations.get(&job.id);
        let (mut release, mut horizon) = reservation.map(|each| (each.start, each.term.horizon)).unwrap_or_default();
        // Guesses can mislead time after time. So work that was let past an overdue job makes room for more only once
        // it has run for half as long as that job had been overdue, and at last none does.
        let has_lasted = |other: &Job| {
            self.overdue_at(job).is_none_or(|at| other.placed_at.since(at) <= self.tick().since(other.placed_at) * 2)
        };
        let mut ending: Vec<(Time, &Job)> =
            self.jobs_counted(job, &charges).filter_map(|other| Some((self.expected_end(other)?, other))).collect();
        ending.sort_by_key(|&(end, _)| std::cmp::Reverse(end));
        while !self.excesses_among(&demand, &charges).is_empty() {
            let (end, other) = ending.pop()?;
            release = release.max(end);
            if has_lasted(other) {
                horizon = horizon.max(end);
            }
            for charge in &mut charges {
                charge.in_use = charge.in_use.saturating_sub(self.part_in(charge, association, other));
            }
        }
        Some(Forecast { release, horizon })
    }

    /// The placed jobs that may count towards those of a waiting job's charges that are over.
    pub(crate) fn jobs_counted<'a>(&'a self, job: &'a Job, charges: &[Charge<'a>]) -> impl Iterator<Item = &'a Job> {
        let banks = charges.iter().filter(|charge| charge.is_over()).filter_map(|charge| charge.bank);
        let owners: Vec<&Association> = match banks.min_by_key(|bank| self.policy.lineage(bank).count()) {
            Some(highest) => self.associations_under(highest).collect(),
            None => vec![job.association()],
        };
        let placed = owners.into_iter().flat_map(|owner| &self.accounts[owner].placed).map(|other| &*self.jobs[other]);
        placed.filter(|other| other.demand().is_firm() || !job.demand().is_firm())
    }

    pub(crate) fn part_in(&self, charge: &Charge, association: &Association, job: &Job) -> u64 {
        let is_charged = match charge.bank {
            Some(bank) => self.policy.lineage(&job.association().bank).any(|each| each == bank),
            None => job.association() == association,
        };
        match (charge.scope, charge.limit) {
            _ if !is_charged => 0,
            (Scope::Model(model), _) => self.tasks_of(job).map(|task| self.gpus_of_model(task, model)).sum(),
            (scope, _) if !scope.counts(job) => 0,
            (_, Limit::ActiveJobs | Limit::RunningJobs) => 1,
            (_, Limit::Nodes) => job.tasks.len() as u64,
            (_, Limit::Cores) => self.tasks_of(job).map(|task| task.resources.cores).sum(),
            (_, Limit::Gpus) => self.tasks_of(job).map(|task| u64::from(task.resources.gpus.count())).sum(),
        }
    }
}
