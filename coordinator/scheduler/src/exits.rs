//! What the end of a task means for its job, and for its node.

use std::time::Duration;

use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::TaskId;

use crate::Scheduler;
use crate::event::{Event, Fate, Outcome};
use crate::state::{Job, LaunchId, Phase, State, Task, TaskPhase};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// A task that has run this long was not crashing in a loop, so its backoff starts again.
const HEALTHY_RUN: Duration = Duration::from_secs(120);
/// A job that this many nodes cannot launch is itself at fault.
const NODES_TO_BLAME_JOB: usize = 3;

impl Scheduler {
    pub(crate) fn task_ended(&mut self, id: TaskId, mut exit: Exit) {
        if self.state.tasks[&id].running_since.is_none() && exit.cause == ExitCause::Exited {
            self.emit(Event::Running { task: id });
        }
        let (task, job) = (&self.state.tasks[&id], self.state.tasks[&id].job);
        let is_a_trial = task.is_promised() && self.state.jobs[&job].model.candidate() == Some(task.replica.version);
        let is_at_fault = matches!(exit.cause, ExitCause::Exited | ExitCause::Stopped | ExitCause::LaunchFailed);
        let is_needless = is_a_trial && is_at_fault && self.state.is_replacement(task);
        if is_a_trial && is_at_fault {
            self.abandon(job, &self.state.describe_exit(task, &exit));
        }
        let state = &self.state;
        let task = &state.tasks[&id];
        let (job, node) = (&state.jobs[&task.job], task.node);
        let other_faulty_nodes = job.faulty_nodes.iter().filter(|&&other| other != node).count();
        let is_running = || state.tasks_of(job).any(|task| task.running_since.is_some());
        let is_serving = job.range().is_some() && (is_running() || state.has_served(job));
        if exit.cause == ExitCause::NodeFault && other_faulty_nodes + 1 >= NODES_TO_BLAME_JOB && !is_serving {
            exit.cause = ExitCause::LaunchFailed;
        }
        let owner = job.id;
        if job.range().is_none() {
            let mut fate = state.training_fate(job, task, &exit);
            let retry = fate.as_ref().and_then(|fate| retry(job, fate, &exit));
            let retried =
                retry.is_some().then(|| Event::Retried { job: job.id, node: Some(state.nodes[node].name.clone()) });
            fate = retry.or(fate);
            let would_run_again = match (&fate, &job.phase) {
                (Some(fate), _) | (None, Phase::Stopping(fate)) => matches!(fate, Fate::Requeue { .. }),
                _ => false,
            };
            if would_run_again && task.unconfirmed {
                fate = Some(Fate::Pause);
            }
            let delay = matches!(fate, Some(Fate::Requeue { .. })).then(|| state.delay(job, task));
            if state.may_have_succeeded(job, task, &exit, fate.as_ref()) {
                self.emit(Event::Doubted { jobs: vec![owner] });
            }
            self.emit(Event::Ended { task: id, exit, fate });
            delay.into_iter().chain(retried).for_each(|event| self.emit(event));
        } else if is_needless {
            self.emit(Event::Ended { task: id, exit, fate: None });
        } else if state.is_crash(task, &exit) {
            self.emit(state.restart(task, exit));
        } else {
            self.emit(Event::Ended { task: id, fate: state.inference_fate(job, task, &exit), exit });
        }
        self.drain_broken_nodes(owner, node);
    }
}

impl State {
    /// The job's new fate, if this exit gives it one.
    fn training_fate(&self, job: &Job, task: &Task, exit: &Exit) -> Option<Fate> {
        let is_complete = job.undisturbed && exit.is_success() && job.tasks.len() == 1;
        let timed_out = Fate::Finish(Outcome::TimedOut { exit_code: exit.code });
        let is_given_back = matches!(exit.cause, ExitCause::Returned | ExitCause::NodeFault);
        // Without a lease that its node enforces, a task that was written off may still run.
        let may_still_run = exit.cause == ExitCause::NodeLost && self.lease_of(task).is_none();
        let is_lost = matches!(exit.cause, ExitCause::Lost | ExitCause::NodeLost);
        let wants_requeue = job.spec.lease.is_some() && (is_lost || is_given_back) && !may_still_run;
        match &job.phase {
            Phase::Stopping(Fate::Finish(Outcome::Cancelled)) => None,
            // Even while stopping: work that ended before the stop reached it must not be run again, or called failed.
            _ if is_complete => Some(Fate::Finish(Outcome::Succeeded)),
            Phase::Stopping(Fate::Finish(Outcome::TimedOut { exit_code: None })) if !exit.is_success() => {
                Some(timed_out)
            }
            // The other ranks notice a dead node, and fail, long before neap gives it up.
            Phase::Stopping(Fate::Finish(Outcome::Failed { .. }))
                if wants_requeue && exit.cause != ExitCause::NodeFault =>
            {
                Some(self.requeued(task, exit))
            }
            Phase::Stopping(Fate::Requeue { .. } | Fate::Pause) if may_still_run => Some(self.failed(task, exit)),
            Phase::Stopping(_) => None,
            _ if exit.is_success() => None,
            _ if exit.cause == ExitCause::TimeLimit => Some(timed_out),
            _ if is_given_back || wants_requeue => Some(self.requeued(task, exit)),
            _ => Some(self.failed(task, exit)),
        }
    }

    /// Whether this last exit ends an attempt that is not run again, and of which no task is known to have failed.
    fn may_have_succeeded(&self, job: &Job, task: &Task, exit: &Exit, fate: Option<&Fate>) -> bool {
        let is_unheard = |task: &Task, exit: &Exit| {
            // After a restore, a node has no record of a task whose end it had reported.
            let is_forgotten = task.unconfirmed && matches!(exit.cause, ExitCause::Lost | ExitCause::Stopped);
            exit.cause == ExitCause::NodeLost || is_forgotten && exit.code.is_none()
        };
        let is_open = match (fate, &job.phase) {
            (Some(fate), _) | (None, Phase::Stopping(fate)) => {
                matches!(fate, Fate::Pause | Fate::Finish(Outcome::Failed { .. } | Outcome::TimedOut { .. }))
            }
            _ => false,
        };
        let earlier = job.ended_tasks.iter().rev().take(job.demand().count as usize - 1).map(|each| &self.tasks[each]);
        let earlier =
            earlier.filter_map(|each| if let TaskPhase::Ended(exit) = &each.phase { Some((each, exit)) } else { None });
        let mut exits = earlier.chain([(task, exit)]);
        is_open
            && job.tasks.len() == 1
            && exits.clone().any(|(task, exit)| is_unheard(task, exit))
            && exits.all(|(task, exit)| exit.is_success() || is_unheard(task, exit))
    }

    /// Whether a replica of the job's version has worked.
    fn has_served(&self, job: &Job) -> bool {
        let version = job.model.version;
        job.model.has_served == Some(version)
            || self.tasks_of(job).any(|task| task.replica.version == version && self.has_worked(task))
    }

    pub(crate) fn lease_of(&self, task: &Task) -> Option<Duration> {
        self.jobs[&task.job].spec.lease
    }

    /// Whether a replica is to be restarted in its own slot.
    fn is_crash(&self, task: &Task, exit: &Exit) -> bool {
        task.is_promised()
            && match exit.cause {
                // A replica that cannot start must not end a version that works, nor what it was to replace.
                ExitCause::LaunchFailed => {
                    self.has_served(&self.jobs[&task.job])
                        || self.is_replacement(task)
                        || self.replicas_of(&self.jobs[&task.job]).any(|each| self.is_outdated(each))
                }
                ExitCause::NodeFault | ExitCause::NodeLost => false,
                ExitCause::Returned => task.running_since.is_some() && self.nodes[task.node].online,
                _ => true,
            }
    }

    fn inference_fate(&self, job: &Job, task: &Task, exit: &Exit) -> Option<Fate> {
        let is_last = job.tasks.len() == 1;
        match exit.cause {
            _ if !task.is_promised() => None,
            ExitCause::NodeLost => None,
            ExitCause::LaunchFailed => Some(self.failed(task, exit)),
            _ => is_last.then(|| self.requeued(task, exit)),
        }
    }

    fn was_healthy(&self, task: &Task) -> bool {
        task.running_since.is_some_and(|since| self.now.since(since) >= HEALTHY_RUN)
    }

    fn restart(&self, task: &Task, exit: Exit) -> Event {
        let earlier_crashes = if self.was_healthy(task) { 0 } else { task.crashes };
        Event::Crashed {
            task: task.id,
            exit,
            successor: TaskId(self.last.task + 1),
            launch: LaunchId(self.last.launch + 1),
            crashes: earlier_crashes.saturating_add(1),
            at: self.now + backoff(earlier_crashes),
        }
    }

    /// The first setback costs no wait.
    fn delay(&self, job: &Job, task: &Task) -> Event {
        let earlier = if self.was_healthy(task) { 0 } else { job.setbacks };
        let until = self.now + earlier.checked_sub(1).map_or(Duration::ZERO, backoff);
        Event::Delayed { job: job.id, setbacks: earlier.saturating_add(1), until }
    }

    fn failed(&self, task: &Task, exit: &Exit) -> Fate {
        let mut message = self.describe_exit(task, exit);
        if task.unconfirmed && exit.cause == ExitCause::Lost && self.jobs[&task.job].range().is_none() {
            message += "; it ended after the restored backup was taken, and may have succeeded";
        }
        Fate::Finish(Outcome::Failed { exit_code: exit.code, message })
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

/// Not after a lost node, where the task may still run, nor for a command that cannot be started.
fn retry(job: &Job, fate: &Fate, exit: &Exit) -> Option<Fate> {
    let Fate::Finish(Outcome::Failed { message, .. }) = fate else { return None };
    let (next, most) = (job.retries_used.saturating_add(1), job.spec.retries);
    let is_due = job.retries_used < most && matches!(exit.cause, ExitCause::Exited | ExitCause::Lost);
    is_due.then(|| Fate::Requeue { message: Some(format!("{message}; retry {next} of {most}")) })
}

fn backoff(earlier: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(earlier)).min(LONGEST_BACKOFF)
}
