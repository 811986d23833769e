//! `jobs`.

use std::io;
use std::time::Duration;

use anyhow::Result;
use neap_common::api::{JobFilter, JobKind, JobState, JobView, RolloutState, Status};
use neap_common::text::counted;
use neap_common::units::{Time, format_duration};

use super::Context;
use crate::args::{FilterFlags, ListOptions};
use crate::client::{self, segment};
use crate::print::{self, joined, or_dash};
use crate::terminal;

const HEADINGS: [&str; 9] = ["ID", "NAME", "USER", "BANK", "KIND", "STATE", "GPUS", "TIME", "NOTE"];
const WATCH_EVERY: Duration = Duration::from_secs(1);
/// To the top left; cut long lines off meanwhile; and then clear the rest of the screen.
const REDRAW: [&str; 2] = ["\x1b[H\x1b[?7l", "\x1b[?7h\x1b[J"];

pub async fn filter(context: &Context, flags: FilterFlags) -> Result<JobFilter> {
    let (is_own, mut filter) = (flags.me, JobFilter::from(flags));
    if is_own {
        filter.user.push(context.client.get::<Status>("/v1/status").await?.user);
    }
    Ok(filter)
}

pub async fn list(context: &Context, ListOptions { all, filter: flags, each, last, watch }: ListOptions) -> Result<()> {
    let JobFilter { user, bank, state, name, array, .. } = filter(context, flags).await?;
    let mut path = format!("/v1/jobs?all={all}&fold={}", !each && !context.json);
    let state = state.iter().map(ToString::to_string).collect();
    for (key, values) in [("user", user), ("bank", bank), ("state", state), ("name", name)] {
        path.extend((!values.is_empty()).then(|| format!("&{key}={}", segment(&values.join(",")))));
    }
    path.extend(array.map(|array| format!("&array={array}")));
    path.extend(last.map(|last| format!("&newest_first=true&limit={last}")));
    if watch {
        return tokio::select! {
            stopped = keep_listing(context, &path) => stopped,
            () = print::reader_gone() => Ok(()),
        };
    }
    print_list(context, &oldest_first(context.client.get(&path).await?))
}

fn oldest_first(mut jobs: Vec<JobView>) -> Vec<JobView> {
    jobs.sort_by_key(|job| job.id);
    jobs
}

fn print_list(context: &Context, jobs: &Vec<JobView>) -> Result<()> {
    context.show(jobs, |jobs| print::table(&HEADINGS, jobs.iter().map(row)))
}

/// A terminal is redrawn. Anything else gets the list again whenever it differs.
async fn keep_listing(context: &Context, path: &str) -> Result<()> {
    let mut shown = None;
    loop {
        let jobs = oldest_first(client::parse(&context.client.get_patiently(path).await?)?);
        if print::is_capable(io::stdout()) && !context.json {
            let room = usize::from(terminal::window().rows).saturating_sub(3);
            let mut text = print::table_text(&HEADINGS, jobs.iter().take(room).map(row));
            text.extend((jobs.len() > room).then(|| format!("\nand {} more", jobs.len() - room)));
            let lines: String = text.lines().map(|line| format!("{line}\x1b[K\n")).collect();
            print::bytes_to(io::stdout(), [REDRAW[0], &lines, REDRAW[1]].concat().as_bytes())?;
        } else if shown.as_ref() != Some(&jobs) {
            print_list(context, &jobs)?;
        }
        shown = Some(jobs);
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

fn row(job: &JobView) -> Vec<String> {
    let request = &job.request;
    let gpus = |tasks: Option<u32>| u64::from(tasks.unwrap_or(0)) * u64::from(request.gpus);
    let (min, max) = (request.min_replicas, request.max_replicas);
    let note = match job.state {
        JobState::Held => joined(&job.holds, ","),
        JobState::Running if job.kind == JobKind::Inference => {
            let serving = job.serving.as_ref().map(|serving| {
                let rollout = serving.rollout.as_ref().filter(|rollout| rollout.state != RolloutState::Done);
                let rollout = rollout.map(|rollout| format!(", update {}", rollout.state)).unwrap_or_default();
                format!(", {} ready{rollout}", serving.ready_replicas)
            });
            format!(
                "{} ({}-{}){}",
                counted(job.replicas, "replica"),
                or_dash(min),
                or_dash(max),
                serving.unwrap_or_default()
            )
        }
        JobState::Running if job.attempt > 1 => format!("attempt {}", job.attempt),
        JobState::Queued if job.message.is_none() => "waiting for room".to_owned(),
        JobState::Queued | JobState::Paused | JobState::Stopping | JobState::Failed | JobState::Cancelled => {
            job.message.clone().unwrap_or_default()
        }
        _ => String::new(),
    };
    let note = match &job.array {
        Some(array) if job.state == JobState::Failed || note.is_empty() => format!("[{}] {array}", array.indices),
        Some(array) => format!("[{}] {array}; {note}", array.indices),
        None => note,
    };
    vec![
        job.label(),
        job.name.clone(),
        job.user.clone(),
        job.bank.clone(),
        kind(job).to_owned(),
        job.state.to_string(),
        match job.kind {
            JobKind::Training if job.array.is_some() => format!("{} ({} each)", job.gpus, gpus(request.nodes)),
            JobKind::Training => gpus(request.nodes).to_string(),
            JobKind::Inference => format!("{} ({}-{})", job.gpus, gpus(min), gpus(max)),
        },
        or_dash(run_time(job)),
        note,
    ]
}

pub fn kind(job: &JobView) -> &'static str {
    match job.kind {
        JobKind::Training if job.array.is_some() => "array",
        JobKind::Training if job.request.preemptible => "preemptible",
        JobKind::Training => "training",
        JobKind::Inference => "inference",
    }
}

fn run_time(job: &JobView) -> Option<String> {
    let end = match job.state {
        JobState::Running | JobState::Stopping => Time::now(),
        _ => Time::from_rfc3339(job.finished_at.as_ref()?)?,
    };
    Some(format_duration(Duration::from_secs(end.since(Time::from_rfc3339(job.started_at.as_ref()?)?).as_secs())))
}
