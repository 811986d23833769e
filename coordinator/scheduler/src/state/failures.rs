//! The record of where each user's jobs have been failing, from which broken nodes are recognised.
//!
//! Snapshots store these types. Skipped fields are derived.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{NodeId, Sign};

/// Fewer failures in a row than this may be chance.
pub const FAILURES_TO_AVOID: u32 = 3;
const FIRST_AVOIDANCE: Duration = Duration::from_secs(600);
const MAX_AVOIDANCE: Duration = Duration::from_secs(86_400);
/// The most nodes that are remembered for one user. Failures on more than that are the job's fault.
const NODES_KEPT: usize = 32;

/// One user's failures on one node, with no success of theirs there in between.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FailureStreak {
    /// The number of commands that failed, or could not be started.
    pub failures: u32,
    /// The number of launches in a row that failed through the node's fault.
    pub faults: u32,
    /// When the first of the failed jobs was placed.
    pub first: Time,
    /// When the last job failed.
    pub last: Time,
    /// The name of the last job that failed.
    pub name: String,
    /// How that job failed.
    pub problem: String,
    /// Whether a job has since succeeded on another node, though it was submitted too early to have a fix.
    pub works_elsewhere: bool,
}

impl FailureStreak {
    /// When the node is tried again, since it may have been repaired. The wait doubles with each failure.
    pub fn expiry(&self) -> Time {
        let doublings = self.failures.max(self.faults).saturating_sub(FAILURES_TO_AVOID);
        self.last + FIRST_AVOIDANCE.saturating_mul(2u32.saturating_pow(doublings)).min(MAX_AVOIDANCE)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failures {
    pub(super) by_user: BTreeMap<Arc<str>, BTreeMap<NodeId, FailureStreak>>,
    /// How often each user has failed on a node since anyone last succeeded there.
    pub(super) by_node: BTreeMap<NodeId, BTreeMap<Arc<str>, u32>>,
    /// How many streaks expire at each time.
    #[serde(skip)]
    expiries: BTreeMap<Time, u64>,
}

impl Failures {
    pub fn indexed(mut self) -> Self {
        let streaks = self.by_user.values().flat_map(BTreeMap::values);
        streaks.for_each(|streak| Sign::Add.apply_at(&mut self.expiries, &streak.expiry(), 1));
        self
    }

    /// A user's streaks that have not expired.
    pub fn of(&self, user: &str, now: Time) -> impl Iterator<Item = (NodeId, &FailureStreak)> {
        let streaks = self.by_user.get(user).into_iter().flatten();
        streaks.filter(move |(_, streak)| now < streak.expiry()).map(|(&node, streak)| (node, streak))
    }

    pub fn streak(&self, user: &str, node: NodeId) -> Option<&FailureStreak> {
        self.by_user.get(user)?.get(&node)
    }

    /// Each user who has failed on the node since its last success, how often, and their streak.
    pub fn on(&self, node: NodeId) -> impl Iterator<Item = (&str, u32, &FailureStreak)> {
        let users = self.by_node.get(&node).into_iter().flatten();
        users.filter_map(move |(user, &count)| Some((&**user, count, self.streak(user, node)?)))
    }

    pub fn next_expiry(&self, now: Time) -> Option<Time> {
        self.expiries.range((Excluded(now), Unbounded)).next().map(|(&time, _)| time)
    }

    /// Changes a user's streaks, keeps `expiries` in step, and drops the streaks that are empty or long expired.
    pub(super) fn edit(
        &mut self,
        user: &Arc<str>,
        now: Time,
        change: impl FnOnce(&mut BTreeMap<NodeId, FailureStreak>),
    ) {
        let mut streaks = self.by_user.remove(user).unwrap_or_default();
        streaks.values().for_each(|streak| Sign::Remove.apply_at(&mut self.expiries, &streak.expiry(), 1));
        streaks.retain(|_, streak| now < streak.expiry() + MAX_AVOIDANCE);
        change(&mut streaks);
        streaks.retain(|_, streak| streak.failures > 0 || streak.faults > 0);
        if streaks.len() > NODES_KEPT {
            let first_to_expire = streaks.iter().min_by_key(|(_, streak)| streak.expiry()).map(|(&node, _)| node);
            streaks.retain(|&node, _| Some(node) != first_to_expire);
        }
        streaks.values().for_each(|streak| Sign::Add.apply_at(&mut self.expiries, &streak.expiry(), 1));
        self.by_user.extend((!streaks.is_empty()).then(|| (user.clone(), streaks)));
    }
}
