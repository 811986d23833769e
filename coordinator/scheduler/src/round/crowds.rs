//! Where many heads have one demand, their order is kept for a while, so that a choice does not visit them all.
//!
//! Only time makes that order out of date: a head is ranked again whenever its association is reviewed. Like fair
//! shares, it decides only among jobs that all could be placed, so it is not stored and a settled round stays settled.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_spec::units::Time;

use super::heads::Head;
use crate::plan::Request;
use crate::priority::{FairShares, Rank};
use crate::state::{Demand, Place, RunTime, State};

/// Fewer heads than this are ranked afresh for each choice.
const CROWD: usize = 16;
/// So that ranking them all again takes the same small part of the time, however many they are.
const KEPT_FOR_EACH: Duration = Duration::from_millis(100);
const LONGEST_KEPT: Duration = Duration::from_secs(300);

pub fn is_crowded(places: &BTreeSet<Place>) -> bool {
    places.len() >= CROWD
}

#[derive(Clone, Default)]
pub struct Crowds(BTreeMap<Demand, Crowd>);

#[derive(Clone, Default)]
pub struct Crowd {
    ranked_at: Time,
    good_until: Time,
    /// Those that have come, gone or changed since it was last used.
    stale: BTreeSet<Place>,
    entries: BTreeMap<Place, (Rank, Stay)>,
    by_rank: BTreeMap<Rank, Stay>,
    by_stay: [BTreeSet<(Duration, Place)>; 2],
    /// Held, or kept off some GPUs or nodes. Their rank or their room is not like the others'.
    odd: BTreeSet<Place>,
}

/// How long a head would run at most, and whether a time limit says so.
#[derive(Clone, Copy)]
struct Stay {
    time: Duration,
    is_limit: bool,
}

impl Crowds {
    pub fn note_stale<'a>(&mut self, heads: impl Iterator<Item = &'a Head>) {
        for head in heads {
            self.0.get_mut(&head.demand).map(|crowd| crowd.stale.insert(head.place));
        }
    }

    pub fn drop_outdated(&mut self, now: Time) {
        self.0.retain(|_, crowd| now < crowd.good_until);
    }

    /// `places` are the demand's heads.
    pub fn of(&mut self, state: &State, shares: &FairShares, demand: &Demand, places: &BTreeSet<Place>) -> &Crowd {
        let crowd = self.0.entry(demand.clone()).or_insert_with(|| {
            let good_until = state.now + (KEPT_FOR_EACH * places.len() as u32).min(LONGEST_KEPT);
            Crowd { ranked_at: state.now, good_until, stale: places.clone(), ..Crowd::default() }
        });
        for place in std::mem::take(&mut crowd.stale) {
            crowd.remove(place);
            if places.contains(&place) {
                crowd.add(state, shares, place);
            }
        }
        crowd
    }

    /// For `check`: each crowd's heads, as far as it knows.
    pub fn has_the_heads(&self, demand: &Demand, places: &BTreeSet<Place>) -> bool {
        self.0.get(demand).is_none_or(|crowd| {
            let is_current = |place: &&Place| !crowd.stale.contains(place);
            let kept: BTreeSet<&Place> = crowd.entries.keys().chain(&crowd.odd).filter(is_current).collect();
            kept.into_iter().eq(places.iter().filter(is_current))
        })
    }
}

impl Crowd {
    fn add(&mut self, state: &State, shares: &FairShares, place: Place) {
        let job = &state.jobs[&place.job];
        let Request { demand, run_time, .. } = Request::job(state, job);
        let is_own = |holder| state.jobs[holder].association() == job.association();
        let is_fenced_alone = state.reservations.iter().any(|(holder, each)| each.term.yields && is_own(holder));
        let may_avoid_nodes = state.failures.of(&job.association().user, state.now).next().is_some();
        if may_avoid_nodes || state.is_held(job) || !demand.shape.barred_models.is_empty() || is_fenced_alone {
            self.odd.insert(place);
            return;
        }
        let is_limit = matches!(run_time, RunTime::Limit(_));
        let stay = Stay { time: run_time.for_backfill().unwrap_or(Duration::MAX), is_limit };
        let rank = state.rank_at(self.ranked_at, job, shares);
        self.entries.insert(place, (rank, stay));
        self.by_rank.insert(rank, stay);
        self.by_stay[usize::from(is_limit)].insert((stay.time, place));
    }

    fn remove(&mut self, place: Place) {
        self.odd.remove(&place);
        if let Some((rank, stay)) = self.entries.remove(&place) {
            self.by_rank.remove(&rank);
            self.by_stay[usize::from(stay.is_limit)].remove(&(stay.time, place));
        }
    }

    /// Heads that have room, among which is the highest.
    pub fn hopeful(&self, state: &State, mut has_room: impl FnMut(&Place) -> bool) -> Vec<Place> {
        let holders = state.reservations.keys().map(|job| state.jobs[job].place());
        let apart = self.odd.iter().copied().chain(holders.filter(|place| self.entries.contains_key(place)));
        let mut hopeful: Vec<Place> = apart.filter(&mut has_room).collect();
        // The others differ only in whether they would be gone before a reservation starts, so where one has no room,
        // no longer one has. A planned drain goes by their grace too.
        let goes_by_stay = state.planned_drains.is_empty();
        let mut too_long = self.by_stay.each_ref().map(|stays| {
            let shortest = stays.iter().find(|(_, place)| !state.has_reservation(place.job));
            shortest.is_none_or(|(_, place)| goes_by_stay && !has_room(place)).then_some(Duration::ZERO)
        });
        if too_long.iter().all(Option::is_some) {
            return hopeful;
        }
        for (Rank { place, .. }, stay) in self.by_rank.iter().rev() {
            let too_long = &mut too_long[usize::from(stay.is_limit)];
            if too_long.is_none_or(|too_long| stay.time < too_long) {
                if has_room(&place.0) {
                    hopeful.push(place.0);
                    break;
                }
                *too_long = goes_by_stay.then_some(stay.time);
            }
        }
        hopeful
    }

    /// Heads that are wanted, among which is the highest.
    pub fn foremost(&self, mut is_wanted: impl FnMut(&Place) -> bool) -> Vec<Place> {
        let highest = self.by_rank.keys().rev().map(|rank| rank.place.0).find(&mut is_wanted);
        self.odd.iter().copied().filter(is_wanted).chain(highest).collect()
    }
}
