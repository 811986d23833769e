//! Tells a broken node from a broken job, by where jobs fail and where they do not.
//!
//! One user's failures keep only that user's jobs off a node. It takes several users' to drain it.

use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::text::listed;

use crate::Scheduler;
use crate::event::Event;
use crate::state::{Demand, FAILURES_TO_AVOID, Job, Level, NodeId, State, Streak};

/// Launches in a row that fail through the node's fault. One user's could all be that user's doing.
const FAULTS_TO_DRAIN: u32 = 3;
const USERS_TO_DRAIN: usize = 2;
/// Failures of jobs that work elsewhere, with no success between. Each user counts for `FAILURES_TO_AVOID` at most.
const FAILURES_TO_DRAIN: u32 = 2 * FAILURES_TO_AVOID;
/// Jobs that are placed within this long of each other are taken for one sweep.
const TOGETHER: Duration = Duration::from_secs(10);
const JOBS_COMPARED: usize = 256;

impl Scheduler {
    /// After a task of the job has ended on the node. A success may be what was missing against another node.
    pub(crate) fn drain_broken_nodes(&mut self, job: JobId, node: NodeId) {
        let state = &self.state;
        let suspects = state.failures.of(&state.jobs[&job].association().user, state.now).map(|(node, _)| node);
        for node in suspects.filter(|&other| other != node).chain([node]).collect::<Vec<_>>() {
            if let reason @ Some(_) = self.state.why_broken(node).filter(|_| !self.state.nodes[node].drained) {
                self.emit(Event::Drained {
                    node: self.state.nodes[node].name.clone(),
                    gpu: None,
                    drained: true,
                    reason,
                });
            }
        }
    }
}

impl State {
    fn why_broken(&self, id: NodeId) -> Option<String> {
        let (node, all) = (&self.nodes[id], || self.failures.on(id));
        let last = || all().map(|(.., streak)| streak).max_by_key(|streak| streak.last).map(|streak| &streak.problem);
        if node.faults >= FAULTS_TO_DRAIN && node.faulted_users.len() >= USERS_TO_DRAIN {
            let (users, last) = (listed(node.faulted_users.iter().map(|user| &**user)), last()?);
            return Some(format!("{} launches in a row failed, for {users}; the last: {last}", node.faults));
        }
        let sure = || all().filter(|&(_, count, streak)| count > 0 && streak.works_elsewhere);
        if sure().map(|(_, count, _)| count.min(FAILURES_TO_AVOID)).sum::<u32>() < FAILURES_TO_DRAIN {
            return None;
        }
        let (count, users) = (sure().map(|(_, count, _)| count).sum::<u32>(), listed(sure().map(|(user, ..)| user)));
        Some(format!("{count} jobs in a row failed, for {users}, whose jobs succeed elsewhere; the last: {}", last()?))
    }

    /// The nodes that a job keeps off, even if it must wait for another.
    pub(crate) fn avoided_nodes(&self, job: &Job, demand: &Demand) -> Vec<NodeId> {
        let streaks = || self.failures.of(&job.association().user, self.now);
        let cannot_launch = streaks().filter(|(_, streak)| streak.faults >= FAILURES_TO_AVOID);
        let fails = streaks().filter(|&(node, streak)| {
            let is_enough =
                streak.failures >= FAILURES_TO_AVOID || streak.failures > 0 && job.failed_on.contains(&node);
            demand.is_training() && is_enough && (streak.works_elsewhere || self.runs_elsewhere(job, streak))
        });
        let mut avoided: Vec<NodeId> = fails.map(|(node, _)| node).collect();
        // A job that needs one of those nodes takes its chance.
        let is_open = |node| u64::from(!avoided.contains(&node));
        if !avoided.is_empty() && !self.has_seats(demand, Level::WithoutTraining, is_open) {
            avoided.clear();
        }
        avoided.extend(cannot_launch.map(|(node, _)| node));
        avoided
    }

    /// The nodes that a job goes to only if no other has room.
    pub(crate) fn doubted_nodes(&self, job: &Job) -> Vec<NodeId> {
        let streaks = self.failures.of(&job.association().user, self.now);
        let failing = streaks.filter(|(_, streak)| streak.failures >= FAILURES_TO_AVOID && job.range().is_none());
        failing.map(|(node, _)| node).chain(job.failed_on.iter().chain(&job.faulty_nodes).copied()).collect()
    }

    /// Whether a job like those that failed lasts on nodes where its user has no failure. A node that fails jobs at once
    /// would eat a whole sweep before the first success.
    fn runs_elsewhere(&self, job: &Job, streak: &Streak) -> bool {
        let Some(account) = self.accounts.get(job.association()) else { return false };
        let is_sound = |node| self.failures.streak(&job.association().user, node).is_none();
        account.placed.iter().rev().take(JOBS_COMPARED).map(|other| &self.jobs[other]).any(|other| {
            let is_alike = other.spec.name == streak.name || other.placed_at + TOGETHER >= streak.first;
            is_alike
                && other.is_placed()
                && other.range().is_none()
                && other.submitted_at.steady <= streak.last
                && self.tasks_of(other).all(|task| is_sound(task.node))
        })
    }
}
