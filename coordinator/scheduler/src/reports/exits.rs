//! Decides what the end of a task means for its job and its node: success, failure, retry or restart.

use std::time::Duration;

use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::ids::TaskId;
use neap_spec::program::RunOn;

use super::broken_nodes::drain_broken_nodes;
use crate::decider::Decider;
use crate::round;
use crate::state::{AfterStop, Event, Job, Outcome, Phase, State, Task};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A task that has run this long was not crashing in a loop, so its backoff starts again.
const HEALTHY_RUN: Duration = Duration::from_secs(120);
/// If this many nodes fail to launch a job, the job is at fault and not the nodes.
const NODES_TO_BLAME_JOB: usize = 3;

/// Records the exit of a task, with what follows from it for its job and its node.
pub fn task_ended(decider: &mut Decider, id: TaskId, mut exit: Exit) {
    if decider.state().tasks()[&id].running_since.is_none() && exit.cause == ExitCause::Exited {
        decider.emit(Event::Running { task: id });
    }
    let job = &decider.state().jobs()[&decider.state().tasks()[&id].job];
    // A shim may reach the time limit before the round does.
    if exit.cause == ExitCause::TimeLimit && job.spec.timing.requeue_at_limit && job.phase == Phase::Started {
        decider.emit(Event::Requeued { job: job.id, reason: StopReason::TimeLimit });
    }
    let is_failed_replacement = abandon_failed_trial(decider, id, &exit);
    let state = decider.state();
    let task = &state.tasks()[&id];
    let (job, node) = (&state.jobs()[&task.job], task.node);
    let other_faulty_nodes = job.faulty_nodes.iter().filter(|&&other| other != node).count();
    let is_running = || state.tasks_of(job).any(|task| task.running_since.is_some());
    let is_serving = job.is_inference() && (is_running() || has_served(state, job));
    if exit.cause == ExitCause::NodeFault && other_faulty_nodes + 1 >= NODES_TO_BLAME_JOB && !is_serving {
        exit.cause = ExitCause::LaunchFailed;
    }
    let owner = job.id;
    if job.is_training() {
        let mut after_stop = training_after_stop(state, job, task, &exit);
        let retry = after_stop.as_ref().and_then(|after_stop| retry(job, after_stop, &exit));
        let retried =
            retry.is_some().then(|| Event::Retried { job: job.id, node: Some(state.nodes()[node].name.clone()) });
        after_stop = retry.or(after_stop);
        after_stop = failure_if_run_once(state, task, &exit, after_stop.as_ref()).or(after_stop);
        let would_run_again = matches!(after_stop.as_ref().or(job.after_stop()), Some(AfterStop::Requeue { .. }));
        if would_run_again && task.unconfirmed {
            after_stop = Some(AfterStop::Pause);
        }
        let delay = matches!(after_stop, Some(AfterStop::Requeue { .. })).then(|| backoff_event(state, job, task));
        if may_have_succeeded(state, job, task, &exit, after_stop.as_ref()) {
            decider.emit(Event::MarkedInDoubt { jobs: vec![owner] });
        }
        decider.emit(Event::Ended { task: id, exit, after_stop });
        delay.into_iter().chain(retried).for_each(|event| decider.emit(event));
    } else if is_failed_replacement {
        decider.emit(Event::Ended { task: id, exit, after_stop: None });
    } else if is_crash(state, task, &exit) {
        decider.emit(restart_event(state, task, exit));
    } else {
        decider.emit(Event::Ended { task: id, after_stop: inference_after_stop(state, job, task, &exit), exit });
    }
    drain_broken_nodes(decider, owner, node);
}

/// Abandons the version on trial if this exit is its fault. Returns whether it was, and the task was a replacement.
fn abandon_failed_trial(decider: &mut Decider, id: TaskId, exit: &Exit) -> bool {
    let state = decider.state();
    let task = &state.tasks()[&id];
    let is_on_trial = task.is_promised() && state.jobs()[&task.job].model.candidate() == Some(task.replica.version);
    let is_at_fault = matches!(exit.cause, ExitCause::Exited | ExitCause::Stopped | ExitCause::LaunchFailed);
    if !is_on_trial || !is_at_fault {
        return false;
    }
    let (job, is_replacement, problem) = (task.job, state.is_replacement(task), state.describe_exit(task, exit));
    round::abandon_version(decider, job, &problem);
    is_replacement
}

/// What should happen to a training job once its tasks are gone. `None` if this exit does not change that.
fn training_after_stop(state: &State, job: &Job, task: &Task, exit: &Exit) -> Option<AfterStop> {
    let has_idle_ranks = state.array_or_self(job).spec.program.run_on() != RunOn::Each;
    // Once a stop has been sent, a script may succeed only because it ignored the end of its steps on other nodes.
    let is_last = job.tasks.len() == 1 || has_idle_ranks && task.index == 0 && job.phase == Phase::Started;
    let is_complete = job.undisturbed && exit.is_success() && is_last;
    // For the same reason, its success does not stand if another of its nodes had given up meanwhile.
    let was_cut_short = task.running_since.is_some() && !matches!(exit.cause, ExitCause::Stopped | ExitCause::Exited);
    let is_success_undone = job.phase == Phase::Stopping(AfterStop::Finish(Outcome::Succeeded)) && was_cut_short;
    let timed_out = AfterStop::Finish(Outcome::TimedOut { exit_code: exit.code });
    let is_returned = matches!(exit.cause, ExitCause::Returned | ExitCause::NodeFault);
    // Without a lease that its node enforces, a task that was written off may still run.
    let may_still_run = exit.cause == ExitCause::NodeLost && state.lease_of(task).is_none();
    let is_lost = matches!(exit.cause, ExitCause::Lost | ExitCause::NodeLost);
    let wants_requeue = job.spec.lease.is_some() && (is_lost || is_returned) && !may_still_run;
    match &job.phase {
        Phase::Stopping(AfterStop::Finish(Outcome::Cancelled)) => None,
        Phase::Stopping(AfterStop::Requeue { .. } | AfterStop::Pause) if job.must_run_again && !may_still_run => None,
        // Work that finished before a stop reached it must not run again, or count as failed.
        _ if is_complete => Some(AfterStop::Finish(Outcome::Succeeded)),
        Phase::Stopping(AfterStop::Finish(Outcome::TimedOut { exit_code: None })) if !exit.is_success() => {
            Some(timed_out)
        }
        // The other ranks notice a dead node, and fail, long before neap writes it off.
        Phase::Stopping(AfterStop::Finish(Outcome::Failed { .. }))
            if wants_requeue && exit.cause != ExitCause::NodeFault =>
        {
            Some(requeued(state, task, exit))
        }
        Phase::Stopping(AfterStop::Requeue { .. } | AfterStop::Pause) if may_still_run => {
            Some(failed(state, task, exit))
        }
        Phase::Stopping(_) if !is_success_undone => None,
        _ if exit.is_success() => None,
        _ if exit.cause == ExitCause::TimeLimit => Some(timed_out),
        _ if is_returned || wants_requeue => Some(requeued(state, task, exit)),
        _ => Some(failed(state, task, exit)),
    }
}

/// Turns another attempt of a `--run-once` job into a failure, unless its command is known not to have started.
fn failure_if_run_once(state: &State, task: &Task, exit: &Exit, after_stop: Option<&AfterStop>) -> Option<AfterStop> {
    let job = Some(&state.jobs()[&task.job]).filter(|job| job.spec.timing.run_once)?;
    let cause = match after_stop.or(job.after_stop())? {
        AfterStop::Finish(_) => return None,
        AfterStop::Requeue { message: Some(message) } => message.clone(),
        AfterStop::Requeue { message: None } | AfterStop::Pause => state.describe_exit(task, exit),
    };
    let may_have_run = |(task, exit): (&Task, &Exit)| {
        let is_unknown = task.unconfirmed || matches!(exit.cause, ExitCause::Lost | ExitCause::NodeLost);
        state.array_or_self(job).spec.program.runs_on_rank(task.index)
            && (is_unknown || task.running_since.is_some() || exit.code.is_some())
    };
    let message = format!("{cause}; it may run only once, so it was not queued again");
    let failure = AfterStop::Finish(Outcome::Failed { exit_code: exit.code.filter(|&code| code != 0), message });
    attempt_exits(state, task, exit).any(may_have_run).then_some(failure)
}

/// The exits so far of the task's attempt, its own last.
fn attempt_exits<'a>(
    state: &'a State,
    task: &'a Task,
    exit: &'a Exit,
) -> impl Iterator<Item = (&'a Task, &'a Exit)> + Clone {
    let job = &state.jobs()[&task.job];
    let ended = job.ended_tasks.iter().rev().take((job.demand().count as usize).saturating_sub(job.tasks.len()));
    ended.map(|each| &state.tasks()[each]).filter_map(|each| Some((each, each.exit()?))).chain([(task, exit)])
}

/// Whether the job's result is in doubt: this is its last exit, it will not run again, some task's exit code was never
/// reported, and no task is known to have failed.
fn may_have_succeeded(state: &State, job: &Job, task: &Task, exit: &Exit, after_stop: Option<&AfterStop>) -> bool {
    let is_unreported = |task: &Task, exit: &Exit| {
        // After a restore, a node has no record of a task whose end it had reported.
        let is_forgotten = task.unconfirmed && matches!(exit.cause, ExitCause::Lost | ExitCause::Stopped);
        exit.cause == ExitCause::NodeLost || is_forgotten && exit.code.is_none()
    };
    let is_unsuccessful = matches!(
        after_stop.or(job.after_stop()),
        Some(AfterStop::Pause | AfterStop::Finish(Outcome::Failed { .. } | Outcome::TimedOut { .. }))
    );
    let mut exits = attempt_exits(state, task, exit);
    is_unsuccessful
        && job.tasks.len() == 1
        && exits.clone().any(|(task, exit)| is_unreported(task, exit))
        && exits.all(|(task, exit)| exit.is_success() || is_unreported(task, exit))
}

/// Whether any replica of the job's current version has worked.
fn has_served(state: &State, job: &Job) -> bool {
    let version = job.model.version;
    job.model.has_served == Some(version)
        || state.tasks_of(job).any(|task| task.replica.version == version && state.has_worked(task))
}

/// Whether a replica is to be restarted in the same room.
fn is_crash(state: &State, task: &Task, exit: &Exit) -> bool {
    task.is_promised()
        && match exit.cause {
            // A failed launch must not end a job whose version has worked, or whose old replicas still serve.
            ExitCause::LaunchFailed => {
                has_served(state, &state.jobs()[&task.job])
                    || state.is_replacement(task)
                    || state.replicas_of(&state.jobs()[&task.job]).any(|each| state.is_outdated(each))
            }
            ExitCause::NodeFault | ExitCause::NodeLost => false,
            ExitCause::Returned => task.running_since.is_some() && state.nodes()[task.node].online,
            _ => true,
        }
}

fn inference_after_stop(state: &State, job: &Job, task: &Task, exit: &Exit) -> Option<AfterStop> {
    let is_last = job.tasks.len() == state.parts(task).count();
    match exit.cause {
        _ if !task.is_promised() => None,
        ExitCause::NodeLost => None,
        ExitCause::LaunchFailed => Some(failed(state, task, exit)),
        _ => is_last.then(|| requeued(state, task, exit)),
    }
}

fn was_healthy(state: &State, task: &Task) -> bool {
    task.running_since.is_some_and(|since| state.now().since(since) >= HEALTHY_RUN)
}

fn restart_event(state: &State, task: &Task, exit: Exit) -> Event {
    let earlier_crashes = if was_healthy(state, task) { 0 } else { task.crashes };
    Event::Crashed {
        task: task.id,
        exit,
        successor: TaskId(state.last_ids().task + 1),
        launch: state.next_launch_id(),
        crashes: earlier_crashes.saturating_add(1),
        at: state.now() + backoff(earlier_crashes),
    }
}

/// Delays the next attempt of a job that keeps being queued again. The first time, there is no delay.
fn backoff_event(state: &State, job: &Job, task: &Task) -> Event {
    let earlier = if was_healthy(state, task) { 0 } else { job.setbacks };
    let until = state.now() + earlier.checked_sub(1).map_or(Duration::ZERO, backoff);
    Event::Delayed { job: job.id, setbacks: earlier.saturating_add(1), until }
}

fn failed(state: &State, task: &Task, exit: &Exit) -> AfterStop {
    let mut message = state.describe_exit(task, exit);
    if task.unconfirmed && exit.cause == ExitCause::Lost && state.jobs()[&task.job].is_training() {
        message += "; it ended after the restored backup was taken, and may have succeeded";
    }
    AfterStop::Finish(Outcome::Failed { exit_code: exit.code, message })
}

fn requeued(state: &State, task: &Task, exit: &Exit) -> AfterStop {
    AfterStop::Requeue { message: Some(state.describe_exit(task, exit)) }
}

/// Turns a failure into a retry, if the job has one left. A lost node gets none, as the task may still run there, and
/// nor does a command that cannot be started.
fn retry(job: &Job, after_stop: &AfterStop, exit: &Exit) -> Option<AfterStop> {
    let AfterStop::Finish(Outcome::Failed { message, .. }) = after_stop else { return None };
    let (next, most) = (job.retries_used.saturating_add(1), job.spec.retries);
    let is_due = job.retries_used < most && matches!(exit.cause, ExitCause::Exited | ExitCause::Lost);
    is_due.then(|| AfterStop::Requeue { message: Some(format!("{message}; retry {next} of {most}")) })
}

fn backoff(earlier: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(earlier)).min(MAX_BACKOFF)
}
