//! Updates each user's record of failures as events are applied.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::{JobId, TaskId};

use super::State;
use crate::state::{FailureStreak, NodeId};

impl State {
    /// Records the exit of a task that is ending. Only an attempt's first failure counts, since it causes the others.
    pub(super) fn note_exit(&mut self, task: TaskId, exit: &Exit) {
        let task = &self.tasks[&task];
        let (job, node, now) = (&self.jobs[&task.job], task.node, self.now);
        let (user, is_training) = (job.association().user.clone(), job.is_training());
        let is_fault = exit.cause == ExitCause::NodeFault && self.nodes[node].online;
        let has_failed = exit.is_own_failure() || exit.cause == ExitCause::LaunchFailed;
        if is_fault || has_failed && is_training && task.is_promised() {
            let problem = exit.message.clone().or(exit.code.map(|code| format!("exit code {code}")));
            self.failures.edit(&user, now, |streaks| {
                let streak = streaks
                    .entry(node)
                    .or_insert_with(|| FailureStreak { first: job.placed_at, ..FailureStreak::default() });
                *if is_fault { &mut streak.faults } else { &mut streak.failures } += 1;
                (streak.last, streak.name, streak.problem) =
                    (now, job.spec.name.to_string(), problem.unwrap_or_default());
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

    /// Forgets the failures on a node that an administrator has undrained.
    pub(super) fn forget_failures_on(&mut self, node: NodeId) {
        self.failures.by_node.remove(&node);
        let users = self.failures.by_user.iter().filter(|(_, streaks)| streaks.contains_key(&node));
        for user in users.map(|(user, _)| user.clone()).collect::<BTreeSet<_>>() {
            self.failures.edit(&user, self.now, |streaks| _ = streaks.remove(&node));
            self.touch_accounts_of(&user);
        }
    }

    /// Changes the streaks of the job's user, if there are any.
    fn edit_streaks(&mut self, job: JobId, change: impl FnOnce(&mut BTreeMap<NodeId, FailureStreak>)) {
        let user = &self.jobs[&job].association().user;
        if self.failures.by_user.contains_key(user) {
            self.failures.edit(&user.clone(), self.now, change);
        }
    }
}
