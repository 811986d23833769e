//! A cache of ranks for demands with many queue heads, so that choosing the next job does not visit them all.
//!
//! A head is ranked again whenever its association is reviewed, so only the passing of time makes the order stale. The
//! cache is not stored. It only orders jobs that could all be placed, so a new order cannot make a second round at the
//! same time decide anything.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_spec::units::Time;

use super::queue_heads::QueueHead;
use crate::plan::Request;
use crate::priority::{self, FairShares, Rank};
use crate::state::{Demand, QueuePosition, RunTime, State};

/// A demand with fewer heads than this is ranked afresh for each choice.
const MIN_HEADS: usize = 16;
/// A ranking lasts this long for each head, so that ranking takes the same small share of the time at any size.
const LIFETIME_PER_HEAD: Duration = Duration::from_millis(100);
const MAX_LIFETIME: Duration = Duration::from_secs(300);

pub fn is_worth_caching(positions: &BTreeSet<QueuePosition>) -> bool {
    positions.len() >= MIN_HEADS
}

#[derive(Clone, Default)]
pub struct RankCache(BTreeMap<Demand, Ranking>);

/// The heads of one demand, in the order of their ranks at `ranked_at`.
#[derive(Clone, Default)]
pub struct Ranking {
    ranked_at: Time,
    expires_at: Time,
    /// The heads that were added, removed or changed since the ranking was last used.
    stale: BTreeSet<QueuePosition>,
    entries: BTreeMap<QueuePosition, (Rank, RunLength)>,
    by_rank: BTreeMap<Rank, RunLength>,
    by_length: [BTreeSet<(Duration, QueuePosition)>; 2],
    /// The heads that are held, or must avoid some GPUs or nodes. Their rank or their room must be found one by one.
    uncached: BTreeSet<QueuePosition>,
}

/// The longest that a head should run, and whether that is a time limit or an estimate.
#[derive(Clone, Copy)]
struct RunLength {
    time: Duration,
    is_limit: bool,
}

impl RankCache {
    pub fn mark_stale<'a>(&mut self, heads: impl Iterator<Item = &'a QueueHead>) {
        for head in heads {
            self.0.get_mut(&head.demand).map(|ranking| ranking.stale.insert(head.position));
        }
    }

    pub fn drop_expired(&mut self, now: Time) {
        self.0.retain(|_, ranking| now < ranking.expires_at);
    }

    /// The ranking of a demand, brought up to date with its heads.
    pub fn of(
        &mut self,
        state: &State,
        shares: &FairShares,
        demand: &Demand,
        positions: &BTreeSet<QueuePosition>,
    ) -> &Ranking {
        let ranking = self.0.entry(demand.clone()).or_insert_with(|| {
            let expires_at = state.now() + (LIFETIME_PER_HEAD * positions.len() as u32).min(MAX_LIFETIME);
            Ranking { ranked_at: state.now(), expires_at, stale: positions.clone(), ..Ranking::default() }
        });
        for position in std::mem::take(&mut ranking.stale) {
            ranking.remove(position);
            if positions.contains(&position) {
                ranking.add(state, shares, position);
            }
        }
        ranking
    }

    /// Whether the demand's ranking has exactly these heads, apart from stale entries. Only `check` asks.
    pub fn matches_heads(&self, demand: &Demand, positions: &BTreeSet<QueuePosition>) -> bool {
        self.0.get(demand).is_none_or(|ranking| {
            let is_current = |position: &&QueuePosition| !ranking.stale.contains(position);
            let kept: BTreeSet<&QueuePosition> =
                ranking.entries.keys().chain(&ranking.uncached).filter(is_current).collect();
            kept.into_iter().eq(positions.iter().filter(is_current))
        })
    }
}

impl Ranking {
    fn add(&mut self, state: &State, shares: &FairShares, position: QueuePosition) {
        let job = &state.jobs()[&position.job];
        let Request { demand, run_time, .. } = Request::job(state, job);
        let is_own = |holder| state.jobs()[holder].association() == job.association();
        let has_own_filter = state.reservations().iter().any(|(holder, each)| each.term.yields && is_own(holder));
        let may_avoid_nodes = state.failures().of(&job.association().user, state.now()).next().is_some();
        if may_avoid_nodes || state.is_held(job) || !demand.shape.barred_models.is_empty() || has_own_filter {
            self.uncached.insert(position);
            return;
        }
        let is_limit = matches!(run_time, RunTime::Limit(_));
        let length = RunLength { time: run_time.for_backfill().unwrap_or(Duration::MAX), is_limit };
        let rank = priority::rank_at(state, self.ranked_at, job, shares);
        self.entries.insert(position, (rank, length));
        self.by_rank.insert(rank, length);
        self.by_length[usize::from(is_limit)].insert((length.time, position));
    }

    fn remove(&mut self, position: QueuePosition) {
        self.uncached.remove(&position);
        if let Some((rank, length)) = self.entries.remove(&position) {
            self.by_rank.remove(&rank);
            self.by_length[usize::from(length.is_limit)].remove(&(length.time, position));
        }
    }

    /// A few heads that have room, including the one of highest rank.
    pub fn best_with_room(
        &self,
        state: &State,
        mut has_room: impl FnMut(&QueuePosition) -> bool,
    ) -> Vec<QueuePosition> {
        let holders = state.reservations().keys().map(|job| state.jobs()[job].queue_position());
        let apart = self.uncached.iter().copied().chain(holders.filter(|position| self.entries.contains_key(position)));
        let mut found: Vec<QueuePosition> = apart.filter(&mut has_room).collect();
        // The other heads differ only in whether they would end before a reservation starts. So if a head has no room,
        // neither has one that runs longer. That does not hold while a node is to be closed, since grace counts too.
        let only_length_matters = !state.has_closures();
        let mut too_long = self.by_length.each_ref().map(|lengths| {
            let shortest = lengths.iter().find(|(_, position)| !state.has_reservation(position.job));
            shortest.is_none_or(|(_, position)| only_length_matters && !has_room(position)).then_some(Duration::ZERO)
        });
        if too_long.iter().all(Option::is_some) {
            return found;
        }
        for (Rank { position, .. }, length) in self.by_rank.iter().rev() {
            let too_long = &mut too_long[usize::from(length.is_limit)];
            if too_long.is_none_or(|too_long| length.time < too_long) {
                if has_room(&position.0) {
                    found.push(position.0);
                    break;
                }
                *too_long = only_length_matters.then_some(length.time);
            }
        }
        found
    }

    /// A few heads that pass the test, including the one of highest rank.
    pub fn best_matching(&self, mut is_wanted: impl FnMut(&QueuePosition) -> bool) -> Vec<QueuePosition> {
        let highest = self.by_rank.keys().rev().map(|rank| rank.position.0).find(&mut is_wanted);
        self.uncached.iter().copied().filter(is_wanted).chain(highest).collect()
    }
}
