//! The first job of each line and terms that may be placed. Only these are ranked, and only these are tried.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use neap_common::api::Tier;
use neap_common::ids::JobId;
use neap_common::job::Association;

use crate::Scheduler;
use crate::plan::{self, Request};
use crate::priority::Rank;
use crate::state::{Demand, Job, Level, Place};

/// Derived from the state, and brought up to date for the associations that events touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heads {
    by_demand: BTreeMap<Demand, BTreeSet<Place>>,
    by_association: BTreeMap<Association, Vec<(Demand, Place)>>,
}

impl Heads {
    pub fn by_demand(&self) -> impl Iterator<Item = (&Demand, &BTreeSet<Place>)> {
        self.by_demand.iter()
    }

    pub fn contains(&self, job: &Job) -> bool {
        self.by_demand.get(&job.demand()).is_some_and(|places| places.contains(&job.place()))
    }

    /// Returns whether they are new.
    pub fn set(&mut self, association: &Association, heads: Vec<(Demand, Place)>) -> bool {
        if self.by_association.get(association).map_or(&[][..], Vec::as_slice) == heads {
            return false;
        }
        for (demand, place) in self.by_association.remove(association).unwrap_or_default() {
            let places = self.by_demand.get_mut(&demand).expect("the two maps agree");
            places.remove(&place);
            if places.is_empty() {
                self.by_demand.remove(&demand);
            }
        }
        for (demand, place) in &heads {
            self.by_demand.entry(demand.clone()).or_default().insert(*place);
        }
        self.by_association.extend((!heads.is_empty()).then(|| (association.clone(), heads)));
        true
    }
}

impl Scheduler {
    /// The tier's jobs that are worth trying, highest priority first.
    pub(super) fn by_priority(&mut self, tier: Tier, tried: &BTreeSet<JobId>) -> impl Iterator<Item = JobId> + use<> {
        let (state, reach) = (&self.state, Level::within_reach_of(tier));
        let mut hopeful: Vec<Place> = Vec::new();
        for (demand, places) in self.heads.by_demand().filter(|(demand, _)| demand.tier == tier) {
            let may_swap = plan::may_swap(state, demand);
            if may_swap || state.has_room(demand, reach) {
                // While nodes are gathered, most of the jobs that the hardware would fit stand at the same fences.
                let mut when_fenced = None;
                let mut has_room = |place: &&Place| {
                    let request = Request::job(state, &state.jobs[&place.job]);
                    let search = || state.has_room_for(&request, reach);
                    if state.meets_every_fence(&request) { *when_fenced.get_or_insert_with(search) } else { search() }
                };
                let untried = places.iter().filter(|place| !tried.contains(&place.job));
                hopeful.extend(untried.filter(|place| may_swap || has_room(place)));
            }
        }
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
