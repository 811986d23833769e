//! `submit`, `rerun` and `run`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use neap_client::Method;
use neap_protocol::api::{ErrorCode, JobView, Rerun, Status};
use neap_protocol::output::SUBMITTER;
use neap_spec::environment::{self, Choices};
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use nix::sys::signal::Signal;

use super::control::describe_end;
use super::output::Printer;
use super::progress::{ProgressReporter, say_why_it_waits};
use super::{Context, follow, input, job_path};
use crate::{job_request, print};
use neap_client::console::{StopSignals, has_stdin};
use neap_spec::program::RunOn;

/// How long a cancelled job's last output may take to print.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn send(context: &Context, request: &JobRequest) -> Result<JobView> {
    let mut request = request.clone();
    if let Some(user) = request.user.as_ref().filter(|_| !request.chosen.clean) {
        let status: Status = context.client.status().await?;
        if status.shared && status.administrator && status.user != *user {
            print::note(format!(
                "{user} can read this job's variables, so of yours it gets only PATH and those in --env"
            ));
            withhold_variables(&mut request)?;
        }
    }
    Ok(context.client.send(Method::POST, "/v1/jobs", &request).await?)
}

/// As `--clean-env` would, but the command must still be found.
fn withhold_variables(JobRequest { environment, chosen, directory, .. }: &mut JobRequest) -> Result<()> {
    let (all, mut clean) = (environment.take().unwrap_or_default(), Choices { clean: true, ..chosen.clone() });
    clean.kept.extend(environment::value_of(&all, &"PATH".into()).map(|_| "PATH".into()));
    let mut variables = clean.environment(&all, &all, &[]).map_err(anyhow::Error::msg)?;
    chosen.point_at(directory.as_ref(), &mut variables);
    *environment = Some(variables);
    Ok(())
}

pub async fn submit(context: &Context, request: JobRequest) -> Result<()> {
    announce(context, &send(context, &request).await?).await
}

pub async fn rerun(context: &Context, reference: &str, asked: Rerun) -> Result<()> {
    let path = format!("{}/rerun", job_path(reference));
    let (mut sent, mut is_afresh) = (context.client.send(Method::POST, &path, &asked).await, false);
    if sent.as_ref().is_err_and(|error| error.code() == Some(ErrorCode::VariablesForgotten)) {
        let asked = Rerun { caller: Some(job_request::caller_environment()), ..asked };
        (sent, is_afresh) = (context.client.send(Method::POST, &path, &asked).await, true);
    }
    let job: JobView = sent?;
    if is_afresh {
        let is_own = context.client.status().await.is_ok_and(|status| status.user == job.user);
        let now = if is_own { "inherits yours afresh" } else { "has only what --clean-env would leave" };
        print::note(format!(
            "the variables that job {reference} inherited have been forgotten, so job {} {now}",
            job.id
        ));
    }
    announce(context, &job).await
}

async fn announce(context: &Context, job: &JobView) -> Result<()> {
    context.show(job, |job| print::line(job.id))?;
    if job.state == JobState::Cancelled {
        print::note(describe_end(job));
    }
    say_why_it_waits(context, job).await;
    Ok(())
}

pub async fn cancel(context: &Context, job: &JobView) -> Result<()> {
    let sent = context.client.cancel(job.id).await;
    sent.map(drop).with_context(|| format!("job {0} may still run; end it with `neap cancel {0}`", job.id))
}

pub async fn run(context: &Context, request: JobRequest, label: bool, stdin: Option<bool>) -> Result<ExitCode> {
    // Before submitting, so that no Ctrl-C can leave a job behind.
    let mut signals = StopSignals::listen()?;
    // An administrator's input is not for another user's job, and an array has many first ranks.
    let could_read = request.array.is_none() && request.user.is_none() && request.run_on != Some(RunOn::None);
    let stdin = stdin.unwrap_or_else(|| could_read && has_stdin());
    let job = send(context, &JobRequest { attached: request.array.is_none(), stdin, ..request }).await?;
    let printer =
        Printer { separates_streams: true, reader: SUBMITTER.to_owned(), ..Printer::new(context, &job, label) };
    let mut following = std::pin::pin!(async {
        if job.array.is_none() {
            return follow::until_finished(context, job.id, &printer, |_| true).await;
        }
        print::note(format!("job {0} is an array; `neap logs {0}_INDEX` has an element's output", job.id));
        ProgressReporter::default().until_finished(context, context.client.job(job.id).await?).await
    });
    let ended = tokio::select! {
        ended = &mut following => ended,
        Err(error) = input::pass_on(context, job.id), if stdin => {
            cancel(context, &job).await?;
            return Err(error);
        }
        signal = signals.next() => {
            cancel(context, &job).await?;
            print::note(format!("cancelling job {}; Ctrl-C again stops waiting for it", job.id));
            let is_over = async {
                ProgressReporter::default().until_finished(context, context.client.job(job.id).await?).await?;
                tokio::time::sleep(LAST_OUTPUT_TIMEOUT).await;
                anyhow::Ok(())
            };
            tokio::select! {
                _ = following => {}
                _ = is_over => {}
                _ = signals.next() => {}
            }
            return Ok(as_if_killed_by(signal));
        }
    };
    match ended {
        // Whatever reads this command must not take a part for the whole.
        Ok(job) if job.state == JobState::Succeeded && printer.has_missed_some.get() => {
            bail!("job {} succeeded, but not all of its output could be printed; see `neap show {0}`", job.id)
        }
        Ok(job) => Ok(exit_like(&job)),
        // As in any pipeline, the writer ends when its reader does.
        Err(error) if print::is_closed_pipe(&error) => {
            let _ = cancel(context, &job).await;
            Ok(as_if_killed_by(Signal::SIGPIPE))
        }
        Err(error) => Err(error.context(format!("stopped following job {}, and did not cancel it", job.id))),
    }
}

pub fn exit_like(job: &JobView) -> ExitCode {
    if job.state == JobState::Succeeded {
        return ExitCode::SUCCESS;
    }
    print::note(describe_end(job));
    job.exit_code.and_then(|code| u8::try_from(code).ok()).filter(|&code| code != 0).unwrap_or(1).into()
}

pub fn as_if_killed_by(signal: Signal) -> ExitCode {
    (128 + signal as u8).into()
}
