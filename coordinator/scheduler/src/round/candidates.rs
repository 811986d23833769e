//! Which waiting jobs a pass tries, and in what order.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use neap_spec::ids::JobId;
use neap_spec::job::Association;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::queue_heads::{QueueHead, QueueHeads};
use super::rank_cache::{RankCache, is_worth_caching};
use crate::plan::{self, Request};
use crate::priority::{self, FairShares, Rank};
use crate::state::{Demand, Level, Place, State};

/// The queue heads, and the caches that put them in order.
#[derive(Clone, Default)]
pub struct Candidates {
    pub heads: QueueHeads,
    pub ranks: RankCache,
    pub fair_shares: FairShares,
    /// For each tier, the time and [`Decider::generation`] of the last search. Until one changes, another finds nothing.
    pub(super) searched_at: [Option<(Time, u64)>; 4],
}

impl Candidates {
    pub(super) fn set_heads(&mut self, association: &Association, heads: Vec<QueueHead>) {
        self.ranks.mark_stale(self.heads.of(association).iter().chain(&heads));
        if self.heads.set(association, heads) {
            self.searched_at = Default::default();
        }
    }

    /// The first job of [`Self::by_priority`]. It uses the rank cache where a demand has many heads.
    pub(super) fn first(&mut self, state: &State, tier: Tier) -> Option<JobId> {
        let uses_cache = |(demand, places): (&Demand, _)| demand.tier == tier && is_worth_caching(places);
        if self.heads.by_demand().any(uses_cache) {
            self.fair_shares.refresh(state);
        }
        let mut fitting = Vec::new();
        for (demand, places) in self.heads.by_demand().filter(|(demand, _)| demand.tier == tier) {
            let Some(has_room) = room_test(state, demand) else { continue };
            if is_worth_caching(places) {
                let ranking = self.ranks.of(state, &self.fair_shares, demand, places);
                fitting.extend(ranking.best_with_room(state, has_room));
            } else {
                fitting.extend(places.iter().copied().filter(has_room));
            }
        }
        self.ranked(state, fitting).next()
    }

    /// The tier's jobs that have room and have not been tried, highest priority first.
    pub(super) fn by_priority(
        &mut self,
        state: &State,
        tier: Tier,
        tried: &BTreeSet<JobId>,
    ) -> impl Iterator<Item = JobId> + use<> {
        let mut fitting = Vec::new();
        for (demand, places) in self.heads.by_demand().filter(|(demand, _)| demand.tier == tier) {
            if let Some(has_room) = room_test(state, demand) {
                fitting.extend(places.iter().copied().filter(|place| !tried.contains(&place.job)).filter(has_room));
            }
        }
        self.ranked(state, fitting)
    }

    fn ranked(&mut self, state: &State, mut places: Vec<Place>) -> impl Iterator<Item = JobId> + use<> {
        if places.len() > 1 {
            self.fair_shares.refresh(state);
        }
        places.sort_unstable();
        // An association's held jobs are released in submission order, so none may outrank an earlier one.
        let mut ceilings: BTreeMap<&Association, Rank> = BTreeMap::new();
        let rank = |place: Place| {
            let job = &state.jobs()[&place.job];
            let rank = priority::rank(state, job, &self.fair_shares);
            if !state.is_held(job) {
                return rank;
            }
            let ceiling = ceilings.entry(job.association()).or_insert(rank);
            *ceiling = rank.min(Rank { place: rank.place, ..*ceiling });
            *ceiling
        };
        let mut ranked: BinaryHeap<Rank> = places.into_iter().map(rank).collect();
        std::iter::from_fn(move || ranked.pop().map(|rank| rank.place.0.job))
    }
}

/// A test of whether a head with this demand has room after its filters. `None` if the hardware has room for none.
fn room_test(state: &State, demand: &Demand) -> Option<impl FnMut(&Place) -> bool> {
    let (may_swap, reach) = (plan::may_swap(state, demand), Level::within_reach_of(demand.tier));
    // While nodes are reserved, most heads meet the same filters, so one search answers for them all.
    let mut common_answer = None;
    let mut has_room = move |place: &Place| {
        let request = Request::job(state, &state.jobs()[&place.job]);
        let search = || plan::has_room_for(state, &request, reach);
        if plan::has_only_common_filters(state, &request) {
            *common_answer.get_or_insert_with(search)
        } else {
            search()
        }
    };
    (may_swap || plan::has_room(state, demand, reach)).then_some(move |place: &Place| may_swap || has_room(place))
}
