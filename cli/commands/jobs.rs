//! `jobs`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context as _, Result};
use neap_client::{Items, Lines, Method, query};
use neap_protocol::api::{JOB_HEADINGS, JobFilter, JobView};
use neap_spec::units::Time;

use super::Context;
use crate::args::{FilterFlags, ListOptions};
use crate::print;
use crate::table::Row;
use neap_client::console::terminal;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Escape codes around a redraw: go to the top left and turn wrapping off; turn it back on and clear the rest.
const REDRAW: [&str; 2] = ["\x1b[H\x1b[?7l", "\x1b[?7h\x1b[J"];

pub async fn filter(context: &Context, flags: FilterFlags) -> Result<JobFilter> {
    let (is_own, mut filter) = (flags.me, JobFilter::from(flags));
    if is_own {
        filter.user.push(context.client.status().await?.user);
    }
    Ok(filter)
}

pub fn filter_parameters(
    JobFilter { user, bank, state, name, array, .. }: JobFilter,
) -> [(&'static str, Option<String>); 5] {
    let list = |values: Vec<String>| (!values.is_empty()).then(|| values.join(","));
    [
        ("user", list(user)),
        ("bank", list(bank)),
        ("state", list(state.iter().map(ToString::to_string).collect())),
        ("name", list(name)),
        ("array", array.map(|array| array.to_string())),
    ]
}

/// The caller's unfinished jobs with exactly this name.
pub async fn own_named(context: &Context, name: &str) -> Result<Vec<JobView>> {
    // A filter would read a comma as the start of another name.
    let pairs = [("user", Some(context.client.status().await?.user)), ("name", Some(name.replace(',', "*")))];
    let jobs: Vec<JobView> = context.client.get(&format!("/v1/jobs?{}", query(pairs))).await?;
    Ok(jobs.into_iter().filter(|job| job.name == name && job.element.is_none()).collect())
}

pub async fn list(context: &Context, options: ListOptions) -> Result<()> {
    let ListOptions { all, filter: flags, each, last, idle, watch } = options;
    let filter = filter(context, flags).await?;
    if idle {
        return super::waste::list_idle(context, filter).await;
    }
    let query = query(filter_parameters(filter).into_iter().chain([
        ("all", Some(all.to_string())),
        ("fold", Some((!each && !context.json).to_string())),
        ("newest_first", Some(last.is_some().to_string())),
        ("limit", last.map(|last| last.to_string())),
    ]));
    let path = format!("/v1/jobs?{query}");
    if watch {
        return tokio::select! {
            stopped = keep_listing(context, &path) => stopped,
            () = print::reader_gone() => Ok(()),
        };
    }
    let table_path = format!("/v1/job-table?{query}");
    match (context.json, last) {
        (true, Some(_)) => print::json(&oldest_first(context.client.get(&path).await?)),
        (true, None) => print_json(Items::new(context.client.stream(&path).await?)).await,
        (false, Some(_)) => {
            let reply = context.client.request(Method::GET, &table_path, Vec::new()).await?;
            let text = str::from_utf8(reply.body()).context("the coordinator's table is not text")?;
            let newest_first: Vec<&str> = text.lines().skip(1).collect();
            print::table_to(io::stdout(), &JOB_HEADINGS, newest_first.into_iter().rev().map(Row::from_line))
        }
        (false, None) => print_table(Lines::new(context.client.stream(&table_path).await?)).await,
    }
}

async fn print_json(mut jobs: Items) -> Result<()> {
    let mut array = print::JsonArray::default();
    while let Some(batch) = jobs.next_batch::<JobView>().await? {
        array.extend(&batch)?;
    }
    array.finish()
}

async fn print_table(mut lines: Lines) -> Result<()> {
    let (mut table, mut headings) = (print::Table::new(&JOB_HEADINGS), 1);
    while let Some(batch) = lines.next_batch().await? {
        table.write(io::stdout(), batch.lines().skip(std::mem::take(&mut headings)).map(Row::from_line))?;
    }
    Ok(())
}

fn oldest_first(mut jobs: Vec<JobView>) -> Vec<JobView> {
    jobs.sort_by_key(|job| job.id);
    jobs
}

pub fn write_table(out: impl Write, jobs: &[JobView]) -> Result<()> {
    let now = Time::now();
    print::table_to(out, &JOB_HEADINGS, jobs.iter().map(|job| Row::of(job.table_line(now).split('\t'))))
}

/// Implements `--watch`. A terminal is redrawn, and other outputs get the list again whenever it changes.
async fn keep_listing(context: &Context, path: &str) -> Result<()> {
    let mut shown = None;
    loop {
        let jobs = oldest_first(context.client.get_through_outages(path).await?);
        if print::supports_escape_codes(io::stdout()) && !context.json {
            let room = usize::from(terminal::window().rows).saturating_sub(3);
            let mut table = Vec::new();
            write_table(&mut table, &jobs[..room.min(jobs.len())])?;
            let mut text = String::from_utf8(table)?;
            text.extend((jobs.len() > room).then(|| format!("and {} more", jobs.len() - room)));
            let lines: String = text.lines().map(|line| format!("{line}\x1b[K\n")).collect();
            print::bytes_to(io::stdout(), [REDRAW[0], &lines, REDRAW[1]].concat().as_bytes())?;
        } else if shown.as_ref() != Some(&jobs) {
            context.show(&jobs, |jobs| write_table(io::stdout(), jobs))?;
        }
        shown = Some(jobs);
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}
