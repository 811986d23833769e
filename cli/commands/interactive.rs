//! `exec`, and `run --pty`.

use std::cell::Cell;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Result, bail};
use hyper::StatusCode;
use neap_protocol::api::{JobDetail, Submission, TaskState, TaskView};
use neap_protocol::session::{MAIN, Step};
use neap_spec::exit::ExitCause;
use neap_spec::program::USUAL_HANG_UP_AFTER;
use neap_spec::states::JobState;
use neap_spec::units::parse_duration;
use nix::sys::signal::Signal;

use super::Context;
use super::narrator::Narrator;
use super::session::{Keyboard, Session};
use super::submit::{self, as_if_killed_by};
use crate::args::ExecOptions;
use crate::client::ClientError;
use crate::signals::StopSignals;
use crate::{print, terminal};

pub async fn exec(context: &Context, ExecOptions { job, rank, pty, command }: ExecOptions) -> Result<ExitCode> {
    let task = running_task(context, context.job(&job.job).await?, rank).await?;
    let has_terminal = pty.unwrap_or(io::stdin().is_terminal() && io::stdout().is_terminal());
    let name = uuid::Uuid::new_v4().simple().to_string();
    let session = Session { context, task: task.id, name, has_terminal, patience: USUAL_HANG_UP_AFTER };
    let (mut signals, keyboard) = (StopSignals::listen()?, Keyboard::default());
    let carry = async {
        let command = command.into_iter().map(Into::into).collect();
        let term = std::env::var("TERM").ok().filter(|_| has_terminal);
        session.take(&Step::Open { command, window: has_terminal.then(terminal::window), term }).await?;
        session.carry(&keyboard).await
    };
    let ended = tokio::select! {
        exit = carry => exit.map(Ok),
        signal = signals.next() => Ok(Err(signal)),
    };
    session.close().await;
    match ended {
        Ok(Ok(exit)) => {
            match exit.cause {
                ExitCause::Exited | ExitCause::LaunchFailed => exit.message.iter().for_each(print::note),
                _ => print::note(format!("job {} is being stopped, and this command with it", job.job)),
            }
            Ok(exit.code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
        }
        Ok(Err(signal)) => Ok(as_if_killed_by(signal)),
        Err(error) if print::is_closed_pipe(&error) => Ok(as_if_killed_by(Signal::SIGPIPE)),
        Err(error) => Err(error),
    }
}

async fn running_task(context: &Context, mut detail: JobDetail, rank: Option<u32>) -> Result<TaskView> {
    let mut narrator = Narrator::default();
    loop {
        let (job, label) = (&detail.job, detail.job.label());
        if job.array.is_some() {
            bail!("job {label} is an array; name one of its elements, like {label}_INDEX");
        }
        let own =
            || detail.tasks.iter().filter(|task| rank.is_none_or(|rank| rank == task.index) && task.exit.is_none());
        if let Some(task) = own().filter(|task| task.state == TaskState::Running).min_by_key(|task| task.index) {
            return Ok(task.clone());
        }
        match job.state {
            JobState::Held | JobState::Queued | JobState::Starting => narrator.tell(context, job).await,
            JobState::Running if own().next().is_some() => {}
            JobState::Running => bail!("job {label} has no such task running; `neap show {label}` lists its tasks"),
            state => bail!("job {label} is {state}, and only a running job can be entered"),
        }
        detail = context.next_change(&detail).await?;
    }
}

pub async fn run(context: &Context, submission: Submission, hang_up_after: Option<String>) -> Result<ExitCode> {
    let patience =
        hang_up_after.as_deref().map_or(Ok(USUAL_HANG_UP_AFTER), parse_duration).map_err(anyhow::Error::msg)?;
    let mut signals = StopSignals::listen()?;
    let job =
        submit::send(context, &Submission { terminal: Some(terminal::window()), hang_up_after, ..submission }).await?;
    let session = |task| Session { context, task, name: MAIN.to_owned(), has_terminal: true, patience };
    let (attached, keyboard) = (Cell::new(None), Keyboard::default());
    // A job that is preempted, or retried, comes back with a new terminal.
    let follow = async {
        let (mut detail, mut narrator) = (context.job(job.id).await?, Narrator::default());
        while !detail.job.state.is_finished() {
            narrator.tell(context, &detail.job).await;
            let is_live = |task: &&TaskView| matches!(task.state, TaskState::Running | TaskState::Stopping);
            if let Some(task) = detail.tasks.iter().find(is_live).filter(|task| attached.get() != Some(task.id)) {
                attached.set(Some(task.id));
                match session(task.id).carry(&keyboard).await {
                    // The task has ended. The job's final state will give the reason.
                    Err(error) if ClientError::status_of(&error) == Some(StatusCode::CONFLICT) => {}
                    carried => drop(carried?),
                }
                session(task.id).close().await;
            }
            detail = context.next_change(&detail).await?;
        }
        anyhow::Ok(detail.job)
    };
    let outcome = tokio::select! {
        ended = follow => match ended {
            Ok(job) => return Ok(submit::exit_like(&job)),
            Err(error) => Err(error),
        },
        signal = signals.next() => Ok(as_if_killed_by(signal)),
    };
    let cancelled = submit::cancel(context, &job).await;
    if let Some(task) = attached.get() {
        // A shell ignores SIGTERM, and would run until the grace period ends.
        session(task).close().await;
    }
    outcome.and_then(|code| cancelled.map(|()| code))
}
