//! `submit`, `serve` and `run`.

use std::process::ExitCode;

use anyhow::Result;
use hyper::Method;
use neap_common::api::{Explanation, JobState, JobView, Submission};
use tokio::signal::unix::{SignalKind, signal};

use super::control::describe_end;
use super::output::Printer;
use super::{Context, follow, jobs};
use crate::print;

/// What a shell reports for a program that SIGINT, SIGTERM or SIGPIPE ended.
const EXIT_INTERRUPTED: u8 = 130;
const EXIT_TERMINATED: u8 = 143;
const EXIT_CLOSED_PIPE: u8 = 141;

pub async fn submit(context: &Context, submission: Submission) -> Result<()> {
    let job: JobView = context.client.send(Method::POST, "/v1/jobs", &submission).await?;
    context.show(&job, |job| print::line(job.id))?;
    say_why_it_waits(context, &job).await;
    Ok(())
}

async fn say_why_it_waits(context: &Context, job: &JobView) {
    // The job is accepted whatever happens here, so a failure is not worth an error.
    if matches!(job.state, JobState::Held | JobState::Queued)
        && let Ok(why) = context.client.get::<Explanation>(&format!("/v1/jobs/{}/why", job.id)).await
    {
        jobs::reason_lines(&why).for_each(|line| print::note(format!("job {} is {line}", job.id)));
    }
}

pub async fn run(context: &Context, submission: Submission, label: bool) -> Result<ExitCode> {
    // Before submitting, so that no Ctrl-C can leave a job behind.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => EXIT_INTERRUPTED,
            _ = terminate.recv() => EXIT_TERMINATED,
        }
    };
    let job: JobView = context.client.send(Method::POST, "/v1/jobs", &submission).await?;
    say_why_it_waits(context, &job).await;
    let cancel =
        async || context.client.send::<JobView>(Method::POST, &format!("/v1/jobs/{}/cancel", job.id), &()).await;
    let printer = Printer { separates_streams: true, ..Printer::new(context, &job, label) };
    let mut following = std::pin::pin!(follow::until_finished(context, job.id, &printer, |_| true));
    let ended = tokio::select! {
        ended = &mut following => ended,
        code = signalled() => {
            print::note(format!("cancelling job {}; Ctrl-C again stops waiting for it", job.id));
            tokio::select! {
                cancelled = async { cancel().await?; following.await } => drop(cancelled?),
                _ = signalled() => {}
            }
            return Ok(code.into());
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
            Ok(EXIT_CLOSED_PIPE.into())
        }
        Err(error) => {
            Err(error.context(format!("lost sight of job {}, which goes on; `neap logs -f` finds it", job.id)))
        }
    }
}
