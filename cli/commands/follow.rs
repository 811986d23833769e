//! `logs`, and following the output of a job's tasks as they start and end.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use neap_protocol::api::{ErrorCode, JobDetail, JobView, TaskState, TaskView};
use neap_protocol::output::Stream;
use neap_spec::ids::JobId;

use super::output::Printer;
use super::progress::ProgressReporter;
use super::{Context, error_code, exit_code, job_path, show};
use crate::args::{LogsOptions, StreamChoice};
use crate::print;

pub async fn logs(context: &Context, options: LogsOptions) -> Result<ExitCode> {
    let detail = context.client.job(&options.job.job).await?;
    let Some(array) = &detail.job.array else { return Ok(exit_code(print_job(context, &detail, &options).await?)) };
    let mut is_whole = true;
    for id in (detail.job.id.0 + 1..).take(array.size as usize) {
        let element = context.client.job(id).await?;
        if options.follow || element.job.attempt > 0 {
            print::note(format!("job {}:", element.job.label()));
            is_whole &= print_job(context, &element, &options).await?;
        }
    }
    Ok(exit_code(is_whole))
}

/// Prints one job's output. Returns whether all of it could be read.
async fn print_job(context: &Context, detail: &JobDetail, options: &LogsOptions) -> Result<bool> {
    let job = &detail.job;
    let mut printer = Printer::new(context, job, options.label);
    printer.only = options.stream.map(|choice| match choice {
        StreamChoice::Stdout => Stream::Stdout,
        StreamChoice::Stderr => Stream::Stderr,
    });
    printer.has_several &= options.rank.is_none() || detail.tasks.iter().any(|task| !show::is_first_rank(task));
    let started: Vec<&TaskView> = detail.tasks.iter().filter(|task| task.state != TaskState::Planned).collect();
    printer.tail = options.tail.map(|lines| (started.iter().map(|task| task.id).collect(), lines));
    let is_wanted = |task: &TaskView| {
        options.rank.is_none_or(|rank| rank == task.index)
            && options.attempt.is_none_or(|attempt| attempt == task.attempt)
    };
    if options.follow && !job.state.is_finished() {
        tokio::select! {
            followed = until_finished(context, job.id, &printer, is_wanted) => drop(followed?),
            () = print::reader_gone() => return Err(print::ClosedPipe.into()),
        }
        return Ok(true);
    }
    if started.is_empty() {
        print::note(format!("job {} is {}, and has started no task", job.id, job.state));
        return Ok(true);
    }
    let tasks: Vec<&TaskView> = started.into_iter().filter(|task| is_wanted(task)).collect();
    ensure!(!tasks.is_empty(), "job {0} has no such task; `neap show {0}` lists them", job.id);
    let is_about_the_node = |code: ErrorCode| code.status() >= 500 || code == ErrorCode::OutputGone;
    let mut is_whole = true;
    for task in &tasks {
        if tasks.len() > 1 {
            printer.announce(task);
        }
        match printer.copy(task, false).await {
            // One silent node must not hide the others' output.
            Err(error) if error_code(&error).is_some_and(is_about_the_node) => {
                print::error(&error);
                is_whole = false;
            }
            other => other?,
        }
    }
    Ok(is_whole)
}

/// Prints the job's output until it ends. Ranks and replicas are printed concurrently, and each one's attempts in
/// order.
pub async fn until_finished(
    context: &Context,
    job: JobId,
    printer: &Printer<'_>,
    is_wanted: impl Fn(&TaskView) -> bool,
) -> Result<JobView> {
    let mut detail: JobDetail = context.client.get_through_outages(&job_path(job)).await?;
    let (mut begun, mut busy) = (BTreeSet::new(), BTreeSet::new());
    let mut readers = FuturesUnordered::new();
    let mut reporter = ProgressReporter::default();
    loop {
        reporter.report(context, &detail.job).await;
        for task in detail.tasks.iter().filter(|task| task.state != TaskState::Planned && is_wanted(task)) {
            let place = (task.index, show::replica_rank(task));
            if !begun.contains(&task.id) && busy.insert(place) {
                begun.insert(task.id);
                if task.attempt > 1 {
                    printer.announce(task);
                }
                let task = task.clone();
                readers.push(async move { printer.copy(&task, true).await.map(|()| place) });
            }
        }
        let is_finished = detail.job.state.is_finished();
        if is_finished && readers.is_empty() {
            return Ok(detail.job);
        }
        tokio::select! {
            Some(place) = readers.next() => {
                busy.remove(&place?);
            }
            changed = context.client.next_change(&detail), if !is_finished => detail = changed?,
        }
    }
}
