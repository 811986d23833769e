//! Holding and releasing.
//!
//! A held job that fits again competes in the passes at once, but is recorded as released only after them. So each
//! placement counts against the jobs behind it, and release stops at the first that no longer fits.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use neap_spec::ids::JobId;
use neap_spec::job::Association;
use neap_spec::units::Time;

use super::heads::Head;
use super::seniors::{Forecasts, Seniors};
use crate::Scheduler;
use crate::event::Event;
use crate::state::{Place, State, TICK};

/// Derived, as the heads are.
#[derive(Clone, Default)]
pub struct Reviews {
    pub seniors: Seniors,
    /// How often each job has lost a reservation in this round.
    pub unreserved: BTreeMap<JobId, u32>,
    /// What the last review of each association would release.
    releases: BTreeMap<Association, Vec<Event>>,
    /// When time alone may change an association's holds. Some entries are stale, and only cost a review.
    due: BTreeSet<(Time, Association)>,
}

/// What should become of one association's waiting jobs.
#[derive(Default)]
pub struct Verdict {
    pub heads: Vec<Head>,
    holds: Vec<Event>,
    releases: Vec<Event>,
    due: Vec<Time>,
}

impl Scheduler {
    /// Brings every association whose usage, limits or lines have changed back within its limits.
    pub(super) fn review_holds(&mut self) {
        while let Some((_, association)) = self.reviews.due.first().filter(|(time, _)| *time <= self.state.now) {
            self.state.touched.accounts.insert(association.clone());
            self.reviews.due.pop_first();
        }
        while !self.state.touched.accounts.is_empty() || !self.state.touched.banks.is_empty() {
            // Every stake is known before any job is held behind one.
            let (mut reviewed, mut banks_staked) = (BTreeSet::new(), BTreeSet::new());
            while let Some(association) = self.next_touched_account() {
                self.shrink_to_limits(&association);
                self.hold_jobs_over_limits(&association);
                let banks = self.reviews.seniors.update(&self.state, &association);
                self.state.touched.banks.extend(banks.into_iter().filter(|bank| banks_staked.insert(bank.clone())));
                reviewed.insert(association);
            }
            let mut forecasts = Forecasts::new();
            for association in reviewed {
                let verdict = self.state.verdict(&association, &self.reviews.seniors, &mut forecasts);
                verdict.holds.into_iter().for_each(|event| self.emit(event));
                self.crowds.note_stale(self.heads.of(&association).iter().chain(&verdict.heads));
                if self.heads.set(&association, verdict.heads) {
                    self.dead_ends = Default::default();
                }
                self.reviews.due.extend(verdict.due.into_iter().min().map(|time| (time, association.clone())));
                self.reviews.releases.insert(association, verdict.releases);
            }
            self.state.touched.reservations = true;
        }
    }

    fn hold_jobs_over_limits(&mut self, association: &Association) {
        let state = &self.state;
        let over_limits: Vec<Event> = (state.accounts[association].lines.iter())
            .filter(|(demand, line)| !line.queued.is_empty() && !state.excesses(association, demand).is_empty())
            .filter_map(|(_, line)| Some(Event::Held { like: line.queued.first()?.job }))
            .collect();
        over_limits.into_iter().for_each(|event| self.emit(event));
    }

    fn next_touched_account(&mut self) -> Option<Association> {
        let State { touched, policy, index, .. } = &mut self.state;
        let banks = mem::take(&mut touched.banks);
        if !banks.is_empty() {
            let is_under = |each: &&Association| policy.lineage(&each.bank).any(|bank| banks.contains(bank));
            touched.accounts.extend(index.waiting.iter().filter(is_under).cloned());
        }
        touched.accounts.pop_first()
    }

    /// The passes have settled, so the last reviews stand.
    pub(super) fn release_held_jobs(&mut self) {
        mem::take(&mut self.reviews.releases).into_values().flatten().for_each(|event| self.emit(event));
    }

    pub(super) fn wake_for_reviews(&mut self) {
        if let Some(&(time, _)) = self.reviews.due.first() {
            self.wake_by(time);
        }
    }
}

impl State {
    pub(crate) fn verdict(&self, association: &Association, seniors: &Seniors, forecasts: &mut Forecasts) -> Verdict {
        let (mut verdict, blockers) = (Verdict::default(), self.blockers(association));
        for (demand, line) in &self.accounts[association].lines {
            if let Some(oldest) = line.held.first().map(|first| &self.jobs[&first.job]).filter(|_| demand.is_firm()) {
                verdict.due.extend(Some(self.senior_at(oldest)).filter(|&time| time > self.now));
            }
            let holders = line.queued.firsts().filter(|(_, first)| self.has_reservation(first.job));
            let senior_at = holders.map(|(_, first)| self.senior_at(&self.jobs[&first.job]));
            verdict.due.extend(senior_at.filter(|&time| time > self.now));
            if !line.held.is_empty() && !self.excesses(association, demand).is_empty() {
                continue;
            }
            // The place after which jobs like this one are held behind a senior.
            let mut barrier = |like: Place| {
                let stakes = seniors.stakes_against(self, &self.jobs[&like.job], forecasts);
                for stake in &stakes {
                    let lapse = stake.last_start.map(|last| Time(last.0.saturating_add(1)));
                    let changes = [Some(self.tick() + TICK), lapse, self.overdue_at(&self.jobs[&stake.senior.job])];
                    verdict.due.extend(changes.into_iter().flatten().filter(|&time| time > self.now));
                }
                let senior = stakes.iter().filter(|stake| stake.binds(self.now)).map(|stake| stake.senior).min()?;
                Some(Place { position: senior.position + 1, job: Default::default() })
            };
            let mut heads = BTreeMap::new();
            for (places, (terms, first)) in line.queued.by_terms().zip(line.queued.firsts()) {
                let barrier = barrier(first);
                let behind = barrier.and_then(|barrier| places.range(barrier..).next());
                verdict.holds.extend(behind.map(|place| Event::HeldBehind { from: place.job }));
                heads.extend((behind != Some(&first)).then_some((terms, first)));
            }
            for (terms, first) in line.held.firsts() {
                let before = barrier(first).into_iter().chain(blockers.of(self, demand)).min();
                if before.is_none_or(|before| first < before) {
                    verdict.releases.push(Event::Released { like: first.job, before, by_terms: true });
                    heads.entry(terms).and_modify(|head| *head = first.min(*head)).or_insert(first);
                }
            }
            let head = |place: Place| Head {
                demand: demand.clone(),
                place,
                waiting_since: self.jobs[&place.job].waiting_since(),
                aging_since: self.aging_since(&self.jobs[&place.job]),
            };
            verdict.heads.extend(heads.into_values().map(head));
        }
        verdict
    }
}
