//! `submit` and `run`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result};
use hyper::Method;
use neap_common::api::{Explanation, JobState, JobView, Submission};
use nix::sys::signal::Signal;

use super::control::describe_end;
use super::output::Printer;
use super::{Context, follow, why};
use crate::print;
use crate::signals::StopSignals;

/// How long a cancelled job's last output may take to print.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub async fn submit(context: &Context, submission: Submission) -> Result<()> {
    let job: JobView = context.client.send(Method::POST, "/v1/jobs", &submission).await?;
    context.show(&job, |job| print::line(job.id))?;
    say_why_it_waits(context, &job).await;
    Ok(())
}

pub async fn say_why_it_waits(context: &Context, job: &JobView) {
    // The job is accepted whatever happens here, so a failure is not worth an error.
    if matches!(job.state, JobState::Held | JobState::Queued)
        && let Ok(why) = context.client.get::<Explanation>(&format!("/v1/jobs/{}/why", job.id)).await
    {
        why::reason_lines(&why).for_each(|line| print::note(format!("job {} is {line}", job.id)));
    }
}

pub async fn run(context: &Context, submission: Submission, label: bool) -> Result<ExitCode> {
    // Before submitting, so that no Ctrl-C can leave a job behind.
    let mut signals = StopSignals::listen()?;
    let job: JobView = context.client.send(Method::POST, "/v1/jobs", &submission).await?;
    say_why_it_waits(context, &job).await;
    let cancel =
        async || context.client.send::<JobView>(Method::POST, &format!("/v1/jobs/{}/cancel", job.id), &()).await;
    let printer = Printer { separates_streams: true, ..Printer::new(context, &job, label) };
    let mut following = std::pin::pin!(follow::until_finished(context, job.id, &printer, |_| true));
    let ended = tokio::select! {
        ended = &mut following => ended,
        signal = signals.next() => {
            cancel().await.with_context(|| format!("job {0} may still run; end it with `neap cancel {0}`", job.id))?;
            print::note(format!("cancelling job {}; Ctrl-C again stops waiting for it", job.id));
            let is_over = async {
                context.until_finished(context.job(&job.id.to_string()).await?).await?;
                tokio::time::sleep(LAST_WORDS).await;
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
        Ok(job) if job.state == JobState::Succeeded => Ok(ExitCode::SUCCESS),
        Ok(job) => {
            print::note(describe_end(&job));
            Ok(job.exit_code.and_then(|code| u8::try_from(code).ok()).filter(|&code| code != 0).unwrap_or(1).into())
        }
        // As in any pipeline, the writer ends when its reader does.
        Err(error) if print::is_closed_pipe(&error) => {
            let _ = cancel().await;
            Ok(as_if_killed_by(Signal::SIGPIPE))
        }
        Err(error) => Err(error.context(format!("stopped following job {}, and did not cancel it", job.id))),
    }
}

fn as_if_killed_by(signal: Signal) -> ExitCode {
    (128 + signal as u8).into()
}
