//! Holds the jobs that would exceed a limit or quota or whose budget is spent, and releases them when they fit.
//!
//! A held job that fits again competes in the passes at once, but is recorded as released only after them. So each
//! placement counts against the jobs behind it, and release stops at the first job that no longer fits.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use neap_spec::job::Association;
use neap_spec::units::Time;

use super::candidates::Candidates;
use super::queue_heads::QueueHead;
use super::quota_watch::{QuotaWatch, headroom};
use super::shrink::shrink_to_limits;
use super::starvation::{LimitReservations, ReleaseEstimates};
use crate::decider::Decider;
use crate::state::{Event, QueuePosition, State, TICK};
use crate::{limits, priority};

/// The results of the last review of each association's holds.
#[derive(Clone, Default)]
pub struct Holds {
    pub reserved_limits: LimitReservations,
    quotas: QuotaWatch,
    /// The releases to emit once the passes have settled.
    releases: BTreeMap<Association, Vec<Event>>,
    /// When time alone may change an association's holds. A stale entry only costs a review.
    due: BTreeSet<(Time, Association)>,
}

/// What should become of one association's waiting jobs.
#[derive(Default)]
pub struct Review {
    pub heads: Vec<QueueHead>,
    holds: Vec<Event>,
    releases: Vec<Event>,
    due: Vec<Time>,
}

impl Holds {
    /// Brings each association whose usage, limits or waiting jobs have changed back within its limits.
    pub(super) fn review(&mut self, decider: &mut Decider, candidates: &mut Candidates) {
        while let Some((_, association)) = self.due.first().filter(|(time, _)| *time <= decider.state().now()) {
            decider.touched_mut().accounts.insert(association.clone());
            self.due.pop_first();
        }
        while !decider.state().touched().accounts.is_empty() || !decider.state().touched().banks.is_empty() {
            // Every reservation of a limit is found before any job is held behind one.
            let (mut reviewed, mut banks_seen) = (BTreeSet::new(), BTreeSet::new());
            while let Some(association) = self.next_touched_account(decider) {
                shrink_to_limits(decider, &association);
                hold_jobs_over_limits(decider, &association);
                let banks = self.reserved_limits.update(decider.state(), &association);
                let room = |bank: &String| (bank.clone(), headroom(decider.state(), &self.reserved_limits, bank));
                let banks: Vec<String> = banks.into_iter().filter(|bank| banks_seen.insert(room(bank))).collect();
                decider.touched_mut().banks.extend(banks);
                reviewed.insert(association);
            }
            let mut estimates = ReleaseEstimates::new();
            for association in reviewed {
                let review = review_association(decider.state(), &association, &self.reserved_limits, &mut estimates);
                review.holds.into_iter().for_each(|event| decider.emit(event));
                self.quotas.update(decider.state(), &self.reserved_limits, &association);
                candidates.set_heads(&association, review.heads);
                self.due.extend(review.due.into_iter().min().map(|time| (time, association.clone())));
                self.releases.insert(association, review.releases);
            }
            decider.touched_mut().reservations = true;
        }
    }

    fn next_touched_account(&self, decider: &mut Decider) -> Option<Association> {
        for bank in mem::take(&mut decider.touched_mut().banks) {
            let room = headroom(decider.state(), &self.reserved_limits, &bank);
            decider.touched_mut().accounts.extend(self.quotas.concerned(&bank, room).cloned());
        }
        decider.touched_mut().accounts.pop_first()
    }

    /// Emits the releases that the last reviews found. Call it when the passes have settled.
    pub(super) fn release(&mut self, decider: &mut Decider) {
        mem::take(&mut self.releases).into_values().flatten().for_each(|event| decider.emit(event));
    }

    pub(super) fn next_review(&self) -> Option<Time> {
        self.due.first().map(|&(time, _)| time)
    }
}

fn hold_jobs_over_limits(decider: &mut Decider, association: &Association) {
    let state = decider.state();
    let over_limits: Vec<Event> = (state.accounts()[association].classes.iter())
        .filter(|(demand, class)| !class.queued.is_empty() && limits::must_be_held(state, association, demand))
        .filter_map(|(_, class)| Some(Event::Held { like: class.queued.first()?.job }))
        .collect();
    over_limits.into_iter().for_each(|event| decider.emit(event));
}

/// Decides which of an association's waiting jobs to hold, which to release, and which are its queue heads.
pub fn review_association(
    state: &State,
    association: &Association,
    reserved_limits: &LimitReservations,
    estimates: &mut ReleaseEstimates,
) -> Review {
    let (mut review, blockers) = (Review::default(), limits::blockers(state, association));
    for (demand, class) in &state.accounts()[association].classes {
        if let Some(oldest) =
            class.held.first().map(|first| &state.jobs()[&first.job]).filter(|_| demand.is_non_preemptible())
        {
            review.due.extend(Some(priority::starving_at(state, oldest)).filter(|&time| time > state.now()));
        }
        let holders = class.queued.heads().filter(|(_, first)| state.has_reservation(first.job));
        let starving_at = holders.map(|(_, first)| priority::starving_at(state, &state.jobs()[&first.job]));
        review.due.extend(starving_at.filter(|&time| time > state.now()));
        if !class.held.is_empty() && limits::must_be_held(state, association, demand) {
            continue;
        }
        // The position from which jobs like this one are held behind a starving job.
        let mut barrier = |like: QueuePosition| {
            let conflicts = reserved_limits.conflicts(state, &state.jobs()[&like.job], estimates);
            for conflict in &conflicts {
                let lapse = conflict.last_start.map(|last| Time(last.0.saturating_add(1)));
                let overdue = priority::overdue_at(state, &state.jobs()[&conflict.holder.job]);
                let changes = [Some(state.tick() + TICK), lapse, overdue];
                review.due.extend(changes.into_iter().flatten().filter(|&time| time > state.now()));
            }
            let binding = conflicts.iter().filter(|conflict| conflict.binds(state.now()));
            let starving = binding.map(|conflict| conflict.holder).min()?;
            Some(QueuePosition { position: starving.position + 1, job: Default::default() })
        };
        let mut heads = BTreeMap::new();
        for (positions, (subclass, first)) in class.queued.subclasses().zip(class.queued.heads()) {
            let barrier = barrier(first);
            let behind = barrier.and_then(|barrier| positions.range(barrier..).next());
            review.holds.extend(behind.map(|position| Event::HeldBehind { from: position.job }));
            heads.extend((behind != Some(&first)).then_some((subclass, first)));
        }
        for (subclass, first) in class.held.heads() {
            let before = barrier(first).into_iter().chain(blockers.of(state, demand)).min();
            if before.is_none_or(|before| first < before) {
                review.releases.push(Event::Released { like: first.job, before, only_subclass: true });
                heads.entry(subclass).and_modify(|head| *head = first.min(*head)).or_insert(first);
            }
        }
        let demand = Arc::new(demand.clone());
        let head = |position: QueuePosition| {
            let job = &state.jobs()[&position.job];
            let (waiting_since, unplaced_since) = (job.waiting_since(), job.unplaced_since());
            QueueHead {
                demand: demand.clone(),
                position,
                waiting_since,
                unplaced_since,
                aging_since: state.aging_since(job),
            }
        };
        review.heads.extend(heads.into_values().map(head));
    }
    review
}
