//! Holding and releasing, and the first job of each line that may be placed.
//!
//! A held job that fits again competes in the passes at once, but is recorded as released only after them. So each
//! placement counts against the jobs behind it, and release stops at the first that no longer fits.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use neap_common::api::Tier;
use neap_common::ids::JobId;
use neap_common::job::Association;

use crate::Scheduler;
use crate::event::Event;
use crate::holds::Blockers;
use crate::state::{Demand, Place, State};

/// Derived from the state, and brought up to date for the associations that events touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heads {
    by_demand: BTreeMap<Demand, BTreeSet<Place>>,
    by_association: BTreeMap<Association, Vec<(Demand, Place)>>,
    reviewed: BTreeSet<Association>,
}

impl Heads {
    /// The jobs worth trying. Training with one demand fits or fails alike, so its oldest speaks for the rest;
    /// whether a minimum fits also depends on its association's `max_nodes`.
    pub fn oldest_first(&self, tier: Tier) -> Vec<JobId> {
        let most = if tier == Tier::Minimum { usize::MAX } else { 1 };
        let lines = self.by_demand.iter().filter(|(demand, _)| demand.tier == tier);
        let places: BTreeSet<&Place> = lines.flat_map(|(_, places)| places.iter().take(most)).collect();
        places.into_iter().map(|place| place.job).collect()
    }

    /// What the queued jobs ask for.
    pub fn demands(&self) -> impl Iterator<Item = &Demand> {
        self.by_demand.keys()
    }

    pub fn update(&mut self, state: &State, association: &Association) {
        for (demand, place) in self.by_association.remove(association).unwrap_or_default() {
            let places = self.by_demand.get_mut(&demand).expect("the two maps agree");
            places.remove(&place);
            if places.is_empty() {
                self.by_demand.remove(&demand);
            }
        }
        let blockers = state.blockers(association);
        for (demand, line) in &state.accounts[association].lines {
            let releasable =
                line.held.first().filter(|&&first| is_releasable(state, association, demand, first, blockers));
            if let Some(&head) = releasable.into_iter().chain(line.queued.first()).min() {
                self.by_demand.entry(demand.clone()).or_default().insert(head);
                self.by_association.entry(association.clone()).or_default().push((demand.clone(), head));
            }
        }
    }

    pub fn has_same_jobs(&self, other: &Self) -> bool {
        self.by_demand == other.by_demand && self.by_association == other.by_association
    }
}

fn is_releasable(state: &State, owner: &Association, demand: &Demand, place: Place, blockers: Blockers) -> bool {
    blockers.of(demand.tier).is_none_or(|blocker| place < blocker) && state.excesses(owner, demand).is_empty()
}

impl Scheduler {
    /// Brings every association whose usage, limits or lines have changed back within its limits.
    pub(super) fn review_holds(&mut self) {
        while let Some(association) = self.next_touched_account() {
            self.shrink_to_limits(&association);
            let state = &self.state;
            let over_limits: Vec<JobId> = (state.accounts[&association].lines.iter())
                .filter_map(|(demand, line)| Some((demand, line.queued.first()?.job)))
                .filter(|(demand, _)| !state.excesses(&association, demand).is_empty())
                .map(|(_, job)| job)
                .collect();
            for like in over_limits {
                self.emit(Event::Held { like });
            }
            self.heads.update(&self.state, &association);
            self.heads.reviewed.insert(association);
        }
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

    pub(super) fn release_held_jobs(&mut self) {
        for association in mem::take(&mut self.heads.reviewed) {
            let state = &self.state;
            let blockers = state.blockers(&association);
            let releasable: Vec<Event> = (state.accounts[&association].lines.iter())
                .filter_map(|(demand, line)| Some((demand, *line.held.first()?)))
                .filter(|&(demand, first)| is_releasable(state, &association, demand, first, blockers))
                .map(|(demand, first)| Event::Released { like: first.job, before: blockers.of(demand.tier) })
                .collect();
            releasable.into_iter().for_each(|event| self.emit(event));
        }
    }
}
