//! Where each user's jobs have been failing. `crate::broken_nodes` draws the conclusions.
//!
//! Snapshots store these types: add fields with defaults, and rename nothing. Skipped fields are derived.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{NodeId, Sign};

/// Fewer failures in a row than this may be chance.
pub const FAILURES_TO_AVOID: u32 = 3;
const FIRST_HELD_AGAINST: Duration = Duration::from_secs(600);
const LONGEST_HELD_AGAINST: Duration = Duration::from_secs(86_400);
/// A user who fails on more nodes than this has a bug.
const NODES_KEPT: usize = 32;

/// One user's failures on one node, with no success of theirs there in between.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Streak {
    /// Commands that failed, or could not be started.
    pub failures: u32,
    /// Launches that failed through the node's fault, since the last that did not.
    pub faults: u32,
    /// When the first of these jobs was placed, and when the last failed.
    pub first: Time,
    pub last: Time,
    /// The last one's name, and how it failed.
    pub name: String,
    pub problem: String,
    /// A job that was submitted before the last failure, and so had no fix for it, has since succeeded elsewhere.
    pub works_elsewhere: bool,
}

impl Streak {
    /// The node may be mended, so it is tried again, but ever more seldom.
    pub fn lapses(&self) -> Time {
        let doublings = self.failures.max(self.faults).saturating_sub(FAILURES_TO_AVOID);
        self.last + FIRST_HELD_AGAINST.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_HELD_AGAINST)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failures {
    pub(super) by_user: BTreeMap<Arc<str>, BTreeMap<NodeId, Streak>>,
    /// How often each user has failed on a node since anyone last succeeded there.
    pub(super) by_node: BTreeMap<NodeId, BTreeMap<Arc<str>, u32>>,
    /// How many streaks lapse at each time.
    #[serde(skip)]
    lapses: BTreeMap<Time, u64>,
}

impl Failures {
    pub fn indexed(mut self) -> Self {
        let streaks = self.by_user.values().flat_map(BTreeMap::values);
        streaks.for_each(|streak| Sign::Add.apply_at(&mut self.lapses, &streak.lapses(), 1));
        self
    }

    /// Those that have not lapsed.
    pub fn of(&self, user: &str, now: Time) -> impl Iterator<Item = (NodeId, &Streak)> {
        let streaks = self.by_user.get(user).into_iter().flatten();
        streaks.filter(move |(_, streak)| now < streak.lapses()).map(|(&node, streak)| (node, streak))
    }

    pub fn streak(&self, user: &str, node: NodeId) -> Option<&Streak> {
        self.by_user.get(user)?.get(&node)
    }

    /// Each user who has failed on the node since its last success, how often, and their streak.
    pub fn on(&self, node: NodeId) -> impl Iterator<Item = (&str, u32, &Streak)> {
        let users = self.by_node.get(&node).into_iter().flatten();
        users.filter_map(move |(user, &count)| Some((&**user, count, self.streak(user, node)?)))
    }

    pub fn next_lapse(&self, now: Time) -> Option<Time> {
        self.lapses.range((Excluded(now), Unbounded)).next().map(|(&time, _)| time)
    }

    /// Keeps `lapses` in step, and drops the streaks that count nothing or are long past.
    pub(super) fn edit(&mut self, user: &Arc<str>, now: Time, change: impl FnOnce(&mut BTreeMap<NodeId, Streak>)) {
        let mut streaks = self.by_user.remove(user).unwrap_or_default();
        streaks.values().for_each(|streak| Sign::Remove.apply_at(&mut self.lapses, &streak.lapses(), 1));
        streaks.retain(|_, streak| now < streak.lapses() + LONGEST_HELD_AGAINST);
        change(&mut streaks);
        streaks.retain(|_, streak| streak.failures > 0 || streak.faults > 0);
        if streaks.len() > NODES_KEPT {
            let first_to_lapse = streaks.iter().min_by_key(|(_, streak)| streak.lapses()).map(|(&node, _)| node);
            streaks.retain(|&node, _| Some(node) != first_to_lapse);
        }
        streaks.values().for_each(|streak| Sign::Add.apply_at(&mut self.lapses, &streak.lapses(), 1));
        self.by_user.extend((!streaks.is_empty()).then(|| (user.clone(), streaks)));
    }
}
