//! `scale`, `expedite`, `cancel`, `pause`, `resume`, `requeue` and `wait`.

use std::collections::BTreeSet;
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use neap_client::{Method, query};
use neap_protocol::api::{JobFilter, JobView};
use neap_spec::request::RangeRequest;
use neap_spec::states::JobState;
use neap_spec::text::counted;
use neap_spec::units::format_duration;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::progress::ProgressReporter;
use super::{Context, exit_code, job_path, jobs, show};
use crate::print;

/// The exit code of `timeout`, which scripts already test for.
const TIMED_OUT: u8 = 124;

pub async fn scale(context: &Context, job: &str, range: RangeRequest) -> Result<()> {
    let job: JobView = context.client.send(Method::POST, &format!("{}/scale", job_path(job)), &range).await?;
    context.confirm(&job, &format!("job {} now asks for {}", job.id, show::describe_request(&job.request)))
}

pub async fn expedite(context: &Context, job: &str, undo: bool) -> Result<()> {
    let method = if undo { Method::DELETE } else { Method::PUT };
    let job: JobView = context.client.send(method, &format!("{}/expedite", job_path(job)), &()).await?;
    let (label, state) = (job.label(), job.state);
    context.confirm(
        &job,
        &match state {
            _ if undo => format!("job {label} is back in its place"),
            JobState::Held | JobState::Paused => {
                format!("job {label} goes first once it is no longer {state}; see `neap why {label}`")
            }
            _ => format!("job {label} goes first, in place of any that did, and is {state}"),
        },
    )
}

/// Applies the verb to each job. If one is refused, the others are still tried.
pub async fn act(context: &Context, verb: &str, references: &[String]) -> Result<ExitCode> {
    act_with(context, verb, references, &()).await
}

pub async fn act_with(context: &Context, verb: &str, references: &[String], body: &impl Serialize) -> Result<ExitCode> {
    let mut done: Vec<JobView> = Vec::new();
    for reference in references {
        match context.client.send(Method::POST, &format!("{}/{verb}", job_path(reference)), body).await {
            Ok(job) => done.push(job),
            Err(error) if error.code().is_some() => print::note(error),
            Err(error) => return Err(error.into()),
        }
    }
    context.show(&done, |done| {
        done.iter().for_each(|job| print::note(format!("job {} is {}", job.label(), job.state)));
        Ok(())
    })?;
    Ok(exit_code(done.len() == references.len()))
}

pub async fn cancel_matching(context: &Context, filter: JobFilter) -> Result<()> {
    let jobs: Vec<JobView> = context.client.send(Method::POST, "/v1/cancel", &filter).await?;
    let whose = if filter.user.is_empty() { " of yours" } else { "" };
    print::note(match jobs.len() as u64 {
        0 => format!("no unfinished job{whose} matches"),
        count => format!("cancelled {}{whose}", counted(count, "job")),
    });
    context.show(&jobs, |_| Ok(()))
}

/// Lists what `cancel` would cancel. It only reads, so a coordinator of any release cancels nothing.
pub async fn rehearse_cancel(context: &Context, references: &[String], mut filter: JobFilter) -> Result<ExitCode> {
    let (mut jobs, mut is_allowed) = (Vec::new(), true);
    if references.is_empty() {
        if filter.user.is_empty() {
            filter.user.push(context.client.status().await?.user);
        }
        let path = format!("/v1/jobs?recent=true&{}", query(jobs::filter_parameters(filter)));
        jobs = context.client.get::<Vec<JobView>>(&path).await?;
        jobs.retain(|job| !job.state.is_finished());
        let mut associations = BTreeSet::new();
        for job in jobs.iter().filter(|job| associations.insert((&job.user, &job.bank))) {
            let detail = context.client.job(job.id).await?;
            let is_allowed = detail.may_control || detail.job.state.is_finished();
            ensure!(is_allowed, "you may not cancel {}'s job {}, so none would be cancelled", job.user, job.label());
        }
    }
    for reference in references {
        let problem = match context.client.job(reference).await {
            Ok(detail) if detail.may_control => {
                jobs.push(detail.job);
                continue;
            }
            Ok(detail) if detail.job.state == JobState::Cancelled => continue,
            Ok(detail) if detail.job.state.is_finished() => format!("job {reference} has already {}", detail.job.state),
            Ok(detail) => format!("you may not cancel {}'s job {reference}", detail.job.user),
            Err(error) if error.code().is_some() => error.to_string(),
            Err(error) => return Err(error.into()),
        };
        print::note(problem);
        is_allowed = false;
    }
    context.show(&jobs, |jobs| if jobs.is_empty() { Ok(()) } else { jobs::write_table(io::stdout(), jobs) })?;
    print::note(format!("would cancel {}", counted(jobs.len() as u64, "job")));
    Ok(exit_code(is_allowed))
}

pub async fn wait(context: &Context, references: &[String], timeout: Option<Duration>) -> Result<ExitCode> {
    let began = Instant::now();
    // Look all jobs up first: a mistake shows at once, and a name no longer resolves once its job has ended.
    let mut details = Vec::new();
    for reference in references {
        details.push(context.client.job(reference).await?);
    }
    let mut ended = Vec::new();
    for detail in details {
        let (label, is_finished) = (detail.job.label(), detail.job.state.is_finished());
        let finished = ProgressReporter::default().until_finished(context, detail);
        let job = match timeout.filter(|_| !is_finished) {
            None => finished.await?,
            Some(timeout) => {
                let Ok(job) = timeout_at(began + timeout, finished).await else {
                    print::note(format!("job {label} has not ended after {}", format_duration(timeout)));
                    return Ok(TIMED_OUT.into());
                };
                job?
            }
        };
        if job.state != JobState::Succeeded || job.message.is_some() {
            print::note(describe_end(&job));
        }
        ended.push(job);
    }
    context.show(&ended, |_| Ok(()))?;
    Ok(exit_code(ended.iter().all(|job| job.state == JobState::Succeeded)))
}

pub fn describe_end(job: &JobView) -> String {
    match &job.message {
        Some(message) if job.state == JobState::Cancelled => format!("job {} was cancelled: {message}", job.label()),
        Some(message) => format!("job {} {}: {message}", job.label(), job.state),
        None if job.state == JobState::Succeeded => format!("job {} succeeded", job.label()),
        None => format!("job {} was {}", job.label(), job.state),
    }
}
