//! Keeps later jobs from starving an old job of its limits.
//!
//! A non-preemptible job is *starving* once it has waited for `reserve_after`. While it is held, it reserves what it
//! needs of each limit and quota that holds it. Once it fits them, it reserves all of its limits for as long as it has
//! reserved nodes. A later non-preemptible job that would cut into the oldest reservation of a limit is held, unless it
//! should end before the starving job can start.

use std::collections::BTreeMap;

use neap_protocol::api::Excess;
use neap_spec::amount::Amount;
use neap_spec::ids::JobId;
use neap_spec::job::Association;
use neap_spec::units::Time;

use crate::limits::{self, LimitCheck};
use crate::state::{Demand, Job, QueuePosition, RunTime, State, UsageBasis};
use crate::{plan, priority};

/// Identifies a limit of one association, or a quota that many share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct LimitKey {
    association: Option<Association>,
    limit: String,
    bank_queue_and_model: [Option<String>; 3],
}

impl LimitKey {
    fn of(association: &Association, Excess { limit, bank, queue, gpu_model, .. }: Excess) -> Self {
        let association = bank.is_none().then(|| association.clone());
        Self { association, limit, bank_queue_and_model: [bank, queue, gpu_model] }
    }
}

/// What starving jobs have reserved of each limit. It is updated for each association that an event touches.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LimitReservations {
    /// For each limit, how much each starving job needs.
    by_limit: BTreeMap<LimitKey, BTreeMap<QueuePosition, Amount>>,
    by_association: BTreeMap<Association, Vec<(LimitKey, QueuePosition)>>,
}

/// A reservation of a limit that some job would cut into.
pub struct LimitConflict {
    pub holder: QueuePosition,
    pub excess: Excess,
    /// The last time at which that job could start and still end soon enough.
    pub last_start: Option<Time>,
}

impl LimitConflict {
    /// Whether it is too late for the job to run before the holder.
    pub fn binds(&self, now: Time) -> bool {
        self.last_start.is_none_or(|last| last < now)
    }
}

/// A cache of [`estimate_release`], valid until a job is placed or ends.
pub type ReleaseEstimates = BTreeMap<JobId, Option<ReleaseEstimate>>;

/// When a starving job is expected to start, and so to need what it has reserved.
#[derive(Clone, Copy)]
pub struct ReleaseEstimate {
    pub release: Time,
    /// The time by which a job without a time limit must be expected to end.
    horizon: Time,
}

impl LimitReservations {
    /// Recalculates an association's reservations. Returns the banks whose quotas it reserved before or reserves now.
    pub fn update(&mut self, state: &State, association: &Association) -> Vec<String> {
        let old = self.by_association.remove(association).unwrap_or_default();
        for (key, position) in &old {
            let holders = self.by_limit.get_mut(key).expect("the two maps agree");
            holders.remove(position);
            if holders.is_empty() {
                self.by_limit.remove(key);
            }
        }
        for (job, excess) in limits_to_reserve(state, association) {
            let (needed, key) = (excess.needed, LimitKey::of(association, excess));
            if self.by_limit.entry(key.clone()).or_default().insert(job.queue_position(), needed).is_none() {
                self.by_association.entry(association.clone()).or_default().push((key, job.queue_position()));
            }
        }
        let reserved = old.iter().chain(self.by_association.get(association).into_iter().flatten());
        reserved.filter_map(|(key, _)| key.bank_queue_and_model[0].clone()).collect()
    }

    /// How much of a bank's `gpu_quota` binds later jobs, in the limit's units.
    pub fn of_quota(&self, bank: &str) -> u64 {
        let (limit, bank_queue_and_model) = ("gpu_quota".to_owned(), [Some(bank.to_owned()), None, None]);
        let holders = self.by_limit.get(&LimitKey { association: None, limit, bank_queue_and_model });
        holders.and_then(BTreeMap::first_key_value).map_or(0, |(_, needed)| needed.0)
    }

    /// The reservations that placing this job would cut into. Each binds only jobs that are later than its holder.
    pub fn conflicts(&self, state: &State, job: &Job, estimates: &mut ReleaseEstimates) -> Vec<LimitConflict> {
        if self.by_limit.is_empty() || !job.demand().is_non_preemptible() {
            return Vec::new();
        }
        let (association, demand) = (job.association(), job.demand());
        let mut checks = limits::checks(state, association, &demand, UsageBasis::HoldingGuaranteed);
        // A job that can run without the GPU models in question is steered away from them instead of being held.
        let kept = plan::models_kept_for_starving(state, job);
        let is_avoided =
            |check: &LimitCheck| check.model().is_some_and(|model| check.is_over() || kept.contains(&model));
        if checks.iter().any(is_avoided) {
            let models: Vec<&str> =
                checks.iter().filter(|each| is_avoided(each)).filter_map(LimitCheck::model).collect();
            if limits::fits_without_models(state, &demand, &models) {
                checks.retain(|check| check.model().is_none_or(|model| !models.contains(&model)));
            }
        }
        let conflict = |check: LimitCheck| {
            let (&holder, &needed) =
                self.by_limit.get(&LimitKey::of(association, check.as_excess()))?.first_key_value()?;
            if !(LimitCheck { in_use: check.in_use.saturating_add(check.limit.units(needed)), ..check }).is_over() {
                return None;
            }
            let waiting = &state.jobs()[&holder.job];
            let last_start = match *estimates.entry(holder.job).or_insert_with(|| estimate_release(state, waiting)) {
                // The holder waits for inference to end, so training does not delay it.
                None => demand.is_training().then_some(Time(u64::MAX)),
                Some(ReleaseEstimate { release, horizon }) => {
                    let run_time = state.run_time(job);
                    let by = if matches!(run_time, RunTime::Limit(_)) { release } else { horizon };
                    let gap = plan::gap_needed(state, run_time, waiting);
                    gap.and_then(|gap| by.0.checked_sub(gap.as_millis() as u64).map(Time))
                }
            };
            Some(LimitConflict {
                holder,
                excess: LimitCheck { needed: check.limit.units(needed), ..check }.as_excess(),
                last_start,
            })
        };
        checks.into_iter().filter_map(conflict).collect()
    }
}

fn limits_to_reserve<'a>(state: &'a State, association: &'a Association) -> Vec<(&'a Job, Excess)> {
    let all_limits = |demand: &Demand| -> Vec<Excess> {
        let checks = limits::checks(state, association, demand, UsageBasis::HoldingGuaranteed);
        checks.iter().filter(|check| check.needed > 0 && !check.is_over()).map(LimitCheck::as_excess).collect()
    };
    let (mut reserved, mut blockers) = (Vec::new(), None);
    for (demand, class) in
        state.accounts()[association].classes.iter().filter(|(demand, _)| demand.is_non_preemptible())
    {
        let Some(job) = class.held.first().map(|first| &*state.jobs()[&first.job]) else { continue };
        if priority::starving_at(state, job) > state.now() || !limits::could_ever_run(state, association, demand) {
            continue;
        }
        let mut excesses = limits::excesses(state, association, demand);
        // A job that now fits reserves all its limits, so that it goes first in the round that releases it.
        let blocker = blockers.get_or_insert_with(|| limits::blockers(state, association)).of(state, demand);
        if excesses.is_empty() && blocker.is_none_or(|blocker| job.queue_position() < blocker) {
            excesses = all_limits(demand);
        }
        reserved.extend(excesses.into_iter().map(|excess| (job, excess)));
    }
    let holders = state.reservations().iter().filter(|(_, each)| each.term.ahead_of.is_none());
    let holders = holders
        .map(|(job, _)| &*state.jobs()[job])
        .filter(|job| job.demand().is_non_preemptible() && priority::starving_at(state, job) <= state.now());
    for job in holders.filter(|job| job.association() == association && !state.is_held(job)) {
        reserved.extend(all_limits(&job.demand()).into_iter().map(|excess| (job, excess)));
    }
    reserved
}

/// When a waiting job should have its reserved nodes and fit its limits. `None` if no end of training would help.
pub fn estimate_release(state: &State, job: &Job) -> Option<ReleaseEstimate> {
    let (association, demand) = (job.association(), job.demand());
    let mut checks = limits::checks(state, association, &demand, UsageBasis::holding(demand.tier));
    let reservation = state.reservations().get(&job.id);
    let (mut release, mut horizon) = reservation.map(|each| (each.start, each.term.horizon)).unwrap_or_default();
    // Estimates can be wrong again and again. So a job that was let past an overdue one extends the horizon only after
    // running for half as long as that one had been overdue. Eventually no job does.
    let has_lasted = |other: &Job| {
        priority::overdue_at(state, job)
            .is_none_or(|at| other.placed_at.since(at) <= state.tick().since(other.placed_at) * 2)
    };
    let mut ending: Vec<(Time, &Job)> = limits::jobs_counted(state, job, &checks)
        .filter_map(|other| Some((state.expected_end(other)?, other)))
        .collect();
    ending.sort_by_key(|&(end, _)| std::cmp::Reverse(end));
    while !limits::excesses_among(state, &demand, &checks).is_empty() {
        let (end, other) = ending.pop()?;
        release = release.max(end);
        if has_lasted(other) {
            horizon = horizon.max(end);
        }
        for check in &mut checks {
            check.in_use = check.in_use.saturating_sub(limits::usage_by(state, check, association, other));
        }
    }
    Some(ReleaseEstimate { release, horizon })
}
