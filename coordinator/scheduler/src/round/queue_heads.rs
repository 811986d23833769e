//! Queue heads: the first placeable job of each subclass of equivalent jobs. A pass ranks and tries only these.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::job::Association;
use neap_spec::units::Time;

use crate::state::{Demand, Job, QueuePosition};

#[derive(Clone, Debug, PartialEq)]
pub struct QueueHead {
    pub position: QueuePosition,
    pub waiting_since: Time,
    pub unplaced_since: Time,
    pub aging_since: Time,
    pub demand: Arc<Demand>,
}

/// An index of all heads. It is updated for each association that an event touches.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueHeads {
    by_demand: BTreeMap<Demand, BTreeSet<QueuePosition>>,
    by_association: BTreeMap<Association, Vec<QueueHead>>,
    /// Each demand's heads, by the time from which their age counts.
    oldest_first: BTreeMap<Demand, BTreeSet<(Time, QueuePosition)>>,
    /// The times from which each head's wait and age count.
    ages: BTreeSet<(Time, JobId)>,
}

impl QueueHeads {
    pub fn by_demand(&self) -> impl Iterator<Item = (&Demand, &BTreeSet<QueuePosition>)> {
        self.by_demand.iter()
    }

    pub fn by_association(&self) -> &BTreeMap<Association, Vec<QueueHead>> {
        &self.by_association
    }

    pub fn all(&self) -> impl Iterator<Item = &QueueHead> {
        self.by_association.values().flatten()
    }

    pub fn oldest(&self, demand: &Demand) -> Option<QueuePosition> {
        self.oldest_first.get(demand)?.first().map(|&(_, position)| position)
    }

    pub fn of(&self, association: &Association) -> &[QueueHead] {
        self.by_association.get(association).map_or(&[], Vec::as_slice)
    }

    pub fn contains(&self, job: &Job) -> bool {
        self.by_demand.get(&job.demand()).is_some_and(|positions| positions.contains(&job.queue_position()))
    }

    pub fn has_non_preemptible(&self) -> bool {
        self.by_demand.keys().any(Demand::is_non_preemptible)
    }

    /// The first time after `now` at which a head's wait or age reaches `wait`.
    pub fn next_to_have_waited(&self, wait: Duration, now: Time) -> Option<Time> {
        let since = u64::try_from(wait.as_millis()).ok().and_then(|wait| now.0.checked_sub(wait));
        let after = since.map_or(Unbounded, |since| Excluded((Time(since), JobId(u64::MAX))));
        self.ages.range((after, Unbounded)).next().map(|&(since, _)| since + wait)
    }

    /// Replaces an association's heads, and returns whether they changed.
    pub fn set(&mut self, association: &Association, mut heads: Vec<QueueHead>) -> bool {
        if self.of(association) == heads {
            return false;
        }
        // Most often only one has changed.
        let old = self.by_association.remove(association).unwrap_or_default();
        for &QueueHead { ref demand, position, waiting_since, aging_since, .. } in
            old.iter().filter(|head| !heads.contains(head))
        {
            [waiting_since, aging_since].iter().for_each(|&since| _ = self.ages.remove(&(since, position.job)));
            self.oldest_first.get_mut(demand).map(|heads| heads.remove(&(aging_since, position)));
            let positions = self.by_demand.get_mut(demand).expect("the two maps agree");
            positions.remove(&position);
            if positions.is_empty() {
                self.by_demand.remove(demand);
                self.oldest_first.remove(demand);
            }
        }
        for QueueHead { demand, position, waiting_since, aging_since, .. } in
            heads.iter().filter(|head| !old.contains(head))
        {
            self.ages.extend([(*waiting_since, position.job), (*aging_since, position.job)]);
            self.oldest_first.entry(Demand::clone(demand)).or_default().insert((*aging_since, *position));
            self.by_demand.entry(Demand::clone(demand)).or_default().insert(*position);
        }
        heads.shrink_to_fit();
        self.by_association.extend((!heads.is_empty()).then(|| (association.clone(), heads)));
        true
    }
}
