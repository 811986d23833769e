//! Which heads a pass tries, and in what order.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use neap_spec::ids::JobId;
use neap_spec::job::Association;
use neap_spec::states::Tier;

use super::crowds::is_crowded;
use crate::Scheduler;
use crate::plan::{self, Request};
use crate::priority::Rank;
use crate::state::{Demand, Level, Place, State};

impl Scheduler {
    /// The first of [`Self::by_priority`], without a visit to each head of a crowd.
    pub(super) fn foremost(&mut self, tier: Tier) -> Option<JobId> {
        let crowded = |(demand, places): (&Demand, _)| demand.tier == tier && is_crowded(places);
        if self.heads.by_demand().any(crowded) {
            self.renew_fair_shares();
        }
        let (state, mut hopeful) = (&self.state, Vec::new());
        for (demand, places) in self.heads.by_demand().filter(|(demand, _)| demand.tier == tier) {
            let Some(has_room) = state.room_test(demand) else { continue };
            match is_crowded(places) {
                true => {
                    hopeful.extend(self.crowds.of(state, &self.fair_shares, demand, places).hopeful(state, has_room))
                }
                false => hopeful.extend(places.iter().copied().filter(has_room)),
            }
        }
        self.ranked(hopeful).next()
    }

    /// The tier's jobs that are worth trying, highest priority first.
    pub(super) fn by_priority(&mut self, tier: Tier, tried: &BTreeSet<JobId>) -> impl Iterator<Item = JobId> + use<> {
        let mut hopeful = Vec::new();
        for (demand, places) in self.heads.by_demand().filter(|(demand, _)| demand.tier == tier) {
            if let Some(has_room) = self.state.room_test(demand) {
                hopeful.extend(places.iter().copied().filter(|place| !tried.contains(&place.job)).filter(has_room));
            }
        }
        self.ranked(hopeful)
    }

    fn ranked(&mut self, mut hopeful: Vec<Place>) -> impl Iterator<Item = JobId> + use<> {
        if hopeful.len() > 1 {
            self.renew_fair_shares();
        }
        hopeful.sort_unstable();
        // An association's held jobs are released in submission order, so none outranks one that is held before it.
        let mut ceilings: BTreeMap<&Association, Rank> = BTreeMap::new();
        let rank = |place: Place| {
            let job = &self.state.jobs[&place.job];
            let rank = self.state.rank(job, &self.fair_shares);
            if !self.state.is_held(job) {
                return rank;
            }
            let ceiling = ceilings.entry(job.association()).or_insert(rank);
            *ceiling = rank.min(Rank { place: rank.place, ..*ceiling });
            *ceiling
        };
        let mut ranked: BinaryHeap<Rank> = hopeful.into_iter().map(rank).collect();
        std::iter::from_fn(move || ranked.pop().map(|rank| rank.place.0.job))
    }
}

impl State {
    /// Whether a head with this demand has room within its fences. `None` if the hardware has room for none.
    fn room_test(&self, demand: &Demand) -> Option<impl FnMut(&Place) -> bool> {
        let (may_swap, reach) = (plan::may_swap(self, demand), Level::within_reach_of(demand.tier));
        // While nodes are gathered, most of the jobs that the hardware would fit stand at the same fences.
        let mut when_fenced = None;
        let mut has_room = move |place: &Place| {
            let request = Request::job(self, &self.jobs[&place.job]);
            let search = || self.has_room_for(&request, reach);
            if self.meets_every_fence(&request) { *when_fenced.get_or_insert_with(search) } else { search() }
        };
        (may_swap || self.has_room(demand, reach)).then_some(move |place: &Place| may_swap || has_room(place))
    }
}
