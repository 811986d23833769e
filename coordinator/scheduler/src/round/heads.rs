//! The first job of each line and terms that may be placed. Only these are ranked, and only these are tried.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use neap_common::ids::JobId;
use neap_common::job::Association;
use neap_common::units::Time;

use crate::state::{Demand, Job, Place};

#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub demand: Demand,
    pub place: Place,
    pub waiting_since: Time,
}

/// Derived from the state, and brought up to date for the associations that events touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heads {
    by_demand: BTreeMap<Demand, BTreeSet<Place>>,
    by_association: BTreeMap<Association, Vec<Head>>,
    /// Those of firm work, by when they began to wait.
    firm: BTreeSet<(Time, JobId)>,
}

impl Heads {
    pub fn by_demand(&self) -> impl Iterator<Item = (&Demand, &BTreeSet<Place>)> {
        self.by_demand.iter()
    }

    pub fn of(&self, association: &Association) -> &[Head] {
        self.by_association.get(association).map_or(&[], Vec::as_slice)
    }

    pub fn contains(&self, job: &Job) -> bool {
        self.by_demand.get(&job.demand()).is_some_and(|places| places.contains(&job.place()))
    }

    pub fn has_firm_work(&self) -> bool {
        !self.firm.is_empty()
    }

    /// The first time after `now` at which a head of firm work has waited for so long.
    pub fn next_to_have_waited(&self, wait: Duration, now: Time) -> Option<Time> {
        let since = u64::try_from(wait.as_millis()).ok().and_then(|wait| now.0.checked_sub(wait));
        let after = since.map_or(Unbounded, |since| Excluded((Time(since), JobId(u64::MAX))));
        self.firm.range((after, Unbounded)).next().map(|&(since, _)| since + wait)
    }

    /// Returns whether they are new.
    pub fn set(&mut self, association: &Association, heads: Vec<Head>) -> bool {
        if self.of(association) == heads {
            return false;
        }
        for Head { demand, place, waiting_since } in self.by_association.remove(association).unwrap_or_default() {
            self.firm.remove(&(waiting_since, place.job));
            let places = self.by_demand.get_mut(&demand).expect("the two maps agree");
            places.remove(&place);
            if places.is_empty() {
                self.by_demand.remove(&demand);
            }
        }
        for Head { demand, place, waiting_since } in &heads {
            self.firm.extend(demand.is_firm().then_some((*waiting_since, place.job)));
            self.by_demand.entry(demand.clone()).or_default().insert(*place);
        }
        self.by_association.extend((!heads.is_empty()).then(|| (association.clone(), heads)));
        true
    }
}
