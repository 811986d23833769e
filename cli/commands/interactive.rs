//! `exec`, and `run --pty`.

use std::cell::Cell;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Result, bail};
use neap_protocol::api::{ErrorCode, JobDetail, TaskState, TaskView};
use neap_protocol::session::{Action, MAIN};
use neap_spec::array::Element;
use neap_spec::exit::ExitCause;
use neap_spec::job::JobKind;
use neap_spec::program::DEFAULT_HANG_UP_AFTER;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use neap_spec::units::parse_duration;
use nix::sys::signal::Signal;

use super::progress::ProgressReporter;
use super::session::Session;
use super::submit::{self, as_if_killed_by};
use super::{Context, error_code, jobs};
use crate::args::ExecOptions;
use crate::print;
use neap_client::console::{InputReader, StopSignals, terminal};

pub async fn exec(context: &Context, ExecOptions { job, rank, pty, command }: ExecOptions) -> Result<ExitCode> {
    let task = running_task(context, job_to_enter(context, &job).await?, rank).await?;
    let has_terminal = pty.unwrap_or(io::stdin().is_terminal() && io::stdout().is_terminal());
    let session = Session { has_terminal, ..Session::new(context, task.id) };
    let (mut signals, stdin) = (StopSignals::listen()?, InputReader::default());
    let relay = async {
        let command = command.into_iter().map(Into::into).collect();
        let term = std::env::var("TERM").ok().filter(|_| has_terminal);
        session.send(&Action::Open { command, window: has_terminal.then(terminal::window), term }).await?;
        session.relay(&stdin).await
    };
    let ended = tokio::select! {
        exit = relay => exit.map(Ok),
        signal = signals.next() => Ok(Err(signal)),
    };
    session.close().await;
    match ended {
        Ok(Ok(exit)) => {
            match exit.cause {
                ExitCause::Exited | ExitCause::LaunchFailed => exit.message.iter().for_each(print::note),
                _ => print::note(format!("job {job} is being stopped, and this command with it")),
            }
            Ok(exit.code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
        }
        Ok(Err(signal)) => Ok(as_if_killed_by(signal)),
        Err(error) if print::is_closed_pipe(&error) => Ok(as_if_killed_by(Signal::SIGPIPE)),
        Err(error) => Err(error),
    }
}

/// Finds a job by its id, a model by its name, or one of the caller's own unfinished jobs by its name.
pub async fn job_to_enter(context: &Context, job: &str) -> Result<JobDetail> {
    let is_id = job.parse::<u64>().is_ok() || Element::parse(job).is_some();
    let own = if is_id { Vec::new() } else { jobs::own_named(context, job).await? };
    let job = match &own[..] {
        [only] => only.id.to_string(),
        [first, second, ..] if own.iter().all(|each| each.kind == JobKind::Training) => {
            bail!("{} of your jobs are named {job}, such as {} and {}; give an id", own.len(), first.id, second.id)
        }
        _ => job.to_owned(),
    };
    Ok(context.client.job(job).await?)
}

fn live_tasks(detail: &JobDetail, rank: Option<u32>) -> impl Iterator<Item = &TaskView> {
    detail.tasks.iter().filter(move |task| rank.is_none_or(|rank| rank == task.index) && task.exit.is_none())
}

pub fn lowest_running(detail: &JobDetail, rank: Option<u32>) -> Option<&TaskView> {
    live_tasks(detail, rank).filter(|task| task.state == TaskState::Running).min_by_key(|task| task.index)
}

pub async fn running_task(context: &Context, mut detail: JobDetail, rank: Option<u32>) -> Result<TaskView> {
    let mut reporter = ProgressReporter::default();
    loop {
        let (job, label) = (&detail.job, detail.job.label());
        if job.array.is_some() {
            bail!("job {label} is an array; name one of its elements, like {label}_INDEX");
        }
        if let Some(task) = lowest_running(&detail, rank) {
            return Ok(task.clone());
        }
        match job.state {
            JobState::Held | JobState::Queued | JobState::Starting => reporter.report(context, job).await,
            JobState::Running if live_tasks(&detail, rank).next().is_some() => {}
            JobState::Running => bail!("job {label} has no such task running; `neap show {label}` lists its tasks"),
            JobState::Succeeded => bail!("job {label} has succeeded, and only a running job can be entered"),
            state => bail!("job {label} is {state}, and only a running job can be entered"),
        }
        detail = context.client.next_change(&detail).await?;
    }
}

pub async fn run(context: &Context, request: JobRequest, hang_up_after: Option<String>) -> Result<ExitCode> {
    let hang_up_timeout =
        hang_up_after.as_deref().map_or(Ok(DEFAULT_HANG_UP_AFTER), parse_duration).map_err(anyhow::Error::msg)?;
    let mut signals = StopSignals::listen()?;
    let job =
        submit::send(context, &JobRequest { terminal: Some(terminal::window()), hang_up_after, ..request }).await?;
    let session = |task| Session { context, task, name: MAIN.to_owned(), has_terminal: true, hang_up_timeout };
    let (attached, stdin) = (Cell::new(None), InputReader::default());
    // A job that is preempted, or retried, comes back with a new terminal.
    let follow = async {
        let (mut detail, mut reporter) = (context.client.job(job.id).await?, ProgressReporter::default());
        while !detail.job.state.is_finished() {
            reporter.report(context, &detail.job).await;
            let is_live = |task: &&TaskView| matches!(task.state, TaskState::Running | TaskState::Stopping);
            if let Some(task) = detail.tasks.iter().find(is_live).filter(|task| attached.get() != Some(task.id)) {
                attached.set(Some(task.id));
                match session(task.id).relay(&stdin).await {
                    // The task has ended. The job's final state will give the reason.
                    Err(error) if error_code(&error) == Some(ErrorCode::Conflict) => {}
                    relayed => drop(relayed?),
                }
                session(task.id).close().await;
            }
            detail = context.client.next_change(&detail).await?;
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
