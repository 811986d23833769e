//! What agents' reports mean. A report that says nothing new emits no event.

use std::time::Duration;

use neap_common::hardware::Hardware;
use neap_common::ids::{NodeName, TaskId};
use neap_common::job::{Exit, ExitCause};
use neap_common::wire::{TaskReport, TaskStatus};

use crate::Scheduler;
use crate::event::{Event, Fate, Outcome};
use crate::state::{Job, LaunchId, Phase, State, Task};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// A replica that has run this long was not crashing in a loop, so its backoff starts again.
const HEALTHY_RUN: Duration = Duration::from_secs(120);

impl Scheduler {
    pub fn node_reported(&mut self, name: &NodeName, hardware: &Hardware, online: bool, tasks: &[TaskReport]) {
        let known = self.state.nodes.find(name).map(|id| &self.state.nodes[id]);
        if known.is_none_or(|node| node.removed || node.hardware != *hardware) {
            self.emit(Event::NodeSeen { node: name.clone(), hardware: hardware.clone() });
        }
        self.set_online(name, online);
        let node = self.state.nodes.find(name);
        for report in tasks {
            let known = self.state.tasks.get(&report.task);
            let Some(task) = known.filter(|task| Some(task.node) == node && task.is_occupying()) else { continue };
            match &report.status {
                TaskStatus::Running if task.running_since.is_none() => self.emit(Event::Running { task: task.id }),
                TaskStatus::Ended(exit) => self.task_ended(task.id, exit.clone()),
                TaskStatus::Launching | TaskStatus::Running => {}
            }
        }
    }

    /// A node that is not online is offered to nobody. Its tasks are left as they are.
    pub fn set_online(&mut self, name: &NodeName, online: bool) {
        if self.state.nodes.find(name).is_some_and(|id| self.state.nodes[id].online != online) {
            self.emit(Event::NodeOnline { node: name.clone(), online });
        }
    }

    fn task_ended(&mut self, id: TaskId, exit: Exit) {
        if self.state.tasks[&id].running_since.is_none() && exit.cause == ExitCause::Exited {
            self.emit(Event::Running { task: id });
        }
        let state = &self.state;
        let task = &state.tasks[&id];
        let job = &state.jobs[&task.job];
        let is_crash = task.is_promised() && !matches!(exit.cause, ExitCause::LaunchFailed | ExitCause::Returned);
        self.emit(if job.range().is_none() {
            Event::Ended { task: id, fate: state.training_fate(job, task, &exit), exit }
        } else if is_crash {
            state.restart(task, exit)
        } else {
            Event::Ended { task: id, fate: state.inference_fate(job, task, &exit), exit }
        });
    }
}

impl State {
    /// The job's new fate, if this exit gives it one.
    fn training_fate(&self, job: &Job, task: &Task, exit: &Exit) -> Option<Fate> {
        let is_complete = job.undisturbed && exit.is_success() && job.tasks.len() == 1;
        let timed_out = Fate::Finish(Outcome::TimedOut { exit_code: exit.code });
        match &job.phase {
            Phase::Stopping(Fate::Finish(Outcome::Cancelled)) => None,
            // Even while stopping: work that ended before the stop reached it must not be run again, or called failed.
            _ if is_complete => Some(Fate::Finish(Outcome::Succeeded)),
            Phase::Stopping(Fate::Finish(Outcome::TimedOut { exit_code: None })) if !exit.is_success() => {
                Some(timed_out)
            }
            Phase::Stopping(_) => None,
            _ if exit.is_success() => None,
            _ if exit.cause == ExitCause::TimeLimit => Some(timed_out),
            _ if exit.cause == ExitCause::Returned => Some(self.requeued(task, exit)),
            _ => Some(self.failed(task, exit)),
        }
    }

    fn inference_fate(&self, job: &Job, task: &Task, exit: &Exit) -> Option<Fate> {
        let is_last = job.tasks.len() == 1;
        match exit.cause {
            _ if !task.is_promised() => None,
            ExitCause::LaunchFailed => Some(self.failed(task, exit)),
            _ => is_last.then(|| self.requeued(task, exit)),
        }
    }

    fn restart(&self, task: &Task, exit: Exit) -> Event {
        let was_healthy = task.running_since.is_some_and(|since| self.now.since(since) >= HEALTHY_RUN);
        let earlier_crashes = if was_healthy { 0 } else { task.crashes };
        let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(earlier_crashes)).min(LONGEST_BACKOFF);
        Event::Crashed {
            task: task.id,
            exit,
            successor: TaskId(self.last.task + 1),
            launch: LaunchId(self.last.launch + 1),
            crashes: earlier_crashes.saturating_add(1),
            at: self.now + backoff,
        }
    }

    fn failed(&self, task: &Task, exit: &Exit) -> Fate {
        Fate::Finish(Outcome::Failed { exit_code: exit.code, message: self.describe_exit(task, exit) })
    }

    fn requeued(&self, task: &Task, exit: &Exit) -> Fate {
        Fate::Requeue { message: Some(self.describe_exit(task, exit)) }
    }

    pub(crate) fn describe_exit(&self, task: &Task, exit: &Exit) -> String {
        let place = self.describe_task(task);
        match (&exit.message, exit.code) {
            (Some(message), _) => format!("{place}: {message}"),
            (None, Some(code)) => format!("{place} exited with code {code}"),
            (None, None) => format!("{place} ended"),
        }
    }

    pub(crate) fn describe_task(&self, task: &Task) -> String {
        let (job, node) = (&self.jobs[&task.job], &self.nodes[task.node].name);
        match job.range() {
            Some(_) => format!("replica {} on {node}", task.index),
            None if job.demand().count > 1 => format!("rank {} on {node}", task.index),
            None => format!("the task on {node}"),
        }
    }
}
