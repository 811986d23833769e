//! Where each user's jobs have been failing. `crate::broken_nodes` draws the conclusions.
//!
//! Snapshots store these types: add fields with defaults, and rename nothing. Skipped fields are derived.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{NodeId, Sign, State};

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
    by_user: BTreeMap<Arc<str>, BTreeMap<NodeId, Streak>>,
    /// How often each user has failed on a node since anyone last succeeded there.
    by_node: BTreeMap<NodeId, BTreeMap<Arc<str>, u32>>,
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
    fn edit(&mut self, user: &Arc<str>, now: Time, change: impl FnOnce(&mut BTreeMap<NodeId, Streak>)) {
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

impl State {
    /// For a task that is ending. Only the first bad exit of an attempt counts, since it brings the others about.
    pub(super) fn note_exit(&mut self, task: TaskId, exit: &Exit) {
        let task = &self.tasks[&task];
        let (job, node, now) = (&self.jobs[&task.job], task.node, self.now);
        let (user, is_training) = (job.association().user.clone(), job.range().is_none());
        let is_fault = exit.cause == ExitCause::NodeFault && self.nodes[node].online;
        let has_failed = exit.is_own_failure() || exit.cause == ExitCause::LaunchFailed;
        if is_fault || has_failed && is_training && task.is_promised() {
            let problem = exit.message.clone().or(exit.code.map(|code| format!("exit code {code}")));
            self.failures.edit(&user, now, |streaks| {
                let streak =
                    streaks.entry(node).or_insert_with(|| Streak { first: job.placed_at, ..Streak::default() });
                *if is_fault { &mut streak.faults } else { &mut streak.failures } += 1;
                (streak.last, streak.name, streak.problem) = (now, job.spec.name.clone(), problem.unwrap_or_default());
            });
            *self.failures.by_node.entry(node).or_default().entry(user.clone()).or_default() += u32::from(!is_fault);
            self.touch_accounts_of(&user);
        } else if exit.is_success() && is_training {
            self.failures.by_node.remove(&node);
            self.edit_streaks(task.job, |streaks| _ = streaks.remove(&node));
        }
    }

    pub(super) fn note_success(&mut self, job: JobId) {
        let submitted = self.jobs[&job].submitted_at.steady;
        self.edit_streaks(job, |streaks| {
            streaks.values_mut().for_each(|streak| streak.works_elsewhere |= submitted <= streak.last)
        });
    }

    pub(super) fn note_launch(&mut self, job: JobId, node: NodeId) {
        self.edit_streaks(job, |streaks| _ = streaks.entry(node).and_modify(|streak| streak.faults = 0));
    }

    /// An administrator has vouched for it.
    pub(super) fn forget_failures_on(&mut self, node: NodeId) {
        self.failures.by_node.remove(&node);
        let users = self.failures.by_user.iter().filter(|(_, streaks)| streaks.contains_key(&node));
        for user in users.map(|(user, _)| user.clone()).collect::<BTreeSet<_>>() {
            self.failures.edit(&user, self.now, |streaks| _ = streaks.remove(&node));
            self.touch_accounts_of(&user);
        }
    }

    /// Those of the job's user, if there are any.
    fn edit_streaks(&mut self, job: JobId, change: impl FnOnce(&mut BTreeMap<NodeId, Streak>)) {
        let user = &self.jobs[&job].association().user;
        if self.failures.by_user.contains_key(user) {
            self.failures.edit(&user.clone(), self.now, change);
        }
    }
}
