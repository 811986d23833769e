//! `scale`, `cancel`, `pause`, `resume`, `requeue` and `wait`.

use std::process::ExitCode;

use anyhow::Result;
use neap_client::Method;
use neap_protocol::api::{JobFilter, JobView};
use neap_spec::request::RangeRequest;
use neap_spec::states::JobState;
use neap_spec::text::counted;
use serde::Serialize;

use super::progress::ProgressReporter;
use super::{Context, exit_code, job_path, show};
use crate::print;

pub async fn scale(context: &Context, job: &str, range: RangeRequest) -> Result<()> {
    let job: JobView = context.client.send(Method::POST, &format!("{}/scale", job_path(job)), &range).await?;
    context.confirm(&job, &format!("job {} now asks for {}", job.id, show::describe_request(&job.request)))
}

/// Cancels, pauses or resumes each job. If one is refused, the others are still tried.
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

pub async fn wait(context: &Context, references: &[String]) -> Result<ExitCode> {
    // Look all jobs up first: a mistake shows at once, and a name no longer resolves once its job has ended.
    let mut details = Vec::new();
    for reference in references {
        details.push(context.client.job(reference).await?);
    }
    let mut ended = Vec::new();
    for detail in details {
        let job = ProgressReporter::default().until_finished(context, detail).await?;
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
        None => format!("job {} was {}", job.label(), job.state),
    }
}
