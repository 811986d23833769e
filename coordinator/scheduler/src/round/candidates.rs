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
use crate::state::{Demand, QueuePosition, ReclaimLevel, State};

/// The queue heads, and the caches that put them in order.
#[derive(Clone, Default)]
pub struct Candidates {
    pub heads: QueueHeads,
    pub ranks: RankCache,
    pub fair_shares: FairShares,
    /// For each tier, the time and `Decider::generation` of the last search. Until one changes, another finds nothing.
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
        let uses_cache = |(demand, positions): (&Demand, _)| demand.tier == tier && is_worth_caching(positions);
        if self.heads.by_demand().any(uses_cache) {
            self.fair_shares.refresh(state);
        }
        let mut fitting = Vec::new();
        for (demand, positions) in self.heads.by_demand().filter(|(demand, _)| demand.tier == tier) {
            let Some(has_room) = room_test(state, demand) else { continue };
            if is_worth_caching(positions) {
                let ranking = self.ranks.of(state, &self.fair_shares, demand, positions);
                fitting.extend(ranking.best_with_room(state, has_room));
            } else {
                fitting.extend(positions.iter().copied().filter(has_room));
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
        for (demand, positions) in self.heads.by_demand().filter(|(demand, _)| demand.tier == tier) {
            if let Some(has_room) = room_test(state, demand) {
                fitting.extend(
                    positions.iter().copied().filter(|position| !tried.contains(&position.job)).filter(has_room),
                );
            }
        }
        self.ranked(state, fitting)
    }

    fn ranked(&mut self, state: &State, mut positions: Vec<QueuePosition>) -> impl Iterator<Item = JobId> + use<> {
        if positions.len() > 1 {
            self.fair_shares.refresh(state);
        }
        positions.sort_unstable();
        // An association's held jobs are released in submission order, so none may outrank an earlier one.
        let mut ceilings: BTreeMap<&Association, Rank> = BTreeMap::new();
        let rank = |position: QueuePosition| {
            let job = &state.jobs()[&position.job];
            let rank = priority::rank(state, job, &self.fair_shares);
            if !state.is_held(job) {
                return rank;
            }
            let ceiling = ceilings.entry(job.association()).or_insert(rank);
            *ceiling = rank.min(Rank { position: rank.position, ..*ceiling });
            *ceiling
        };
        let mut ranked: BinaryHeap<Rank> = positions.into_iter().map(rank).collect();
        std::iter::from_fn(move || ranked.pop().map(|rank| rank.position.0.job))
    }
}

/// A test of whether a head with this demand has room after its filters. `None` if the hardware has room for none.
fn room_test(state: &State, demand: &Demand) -> Option<impl FnMut(&QueuePosition) -> bool> {
    let (may_swap, reach) = (plan::may_swap(state, demand), ReclaimLevel::within_reach_of(demand.tier));
    // While nodes are reserved, most heads meet the same filters, so one search answers for them all.
    let mut common_answer = None;
    let mut has_room = move |position: &QueuePosition| {
        let request = Request::job(state, &state.jobs()[&position.job]);
        let search = || plan::has_room_for(state, &request, reach);
        if plan::has_only_common_filters(state, &request) {
            *common_answer.get_or_insert_with(search)
        } else {
            search()
        }
    };
    (may_swap || plan::has_room(state, demand, reach))
        .then_some(move |position: &QueuePosition| may_swap || has_room(position))
}
