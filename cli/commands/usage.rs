//! `usage`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Result, bail, ensure};
use jiff::ToSpan;
use jiff::civil::Date;
use neap_client::{Items, query};
use neap_import::sheet;
use neap_protocol::api::{JobView, LimitsView, UsageFigures, UsageRecord};
use neap_spec::job::JobKind;
use neap_spec::text::counted;
use neap_spec::units::{Time, parse_duration};
use serde::Serialize;

use super::Context;
use crate::args::{Grouping, Period, UsageOptions};
use crate::print::{self, or_dash, roughly};

/// The group that a row sums up. Fields that are not grouped by are `null`.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Key {
    period: Option<String>,
    user: Option<String>,
    bank: Option<String>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    key: Key,
    #[serde(flatten)]
    figures: UsageFigures,
    mean_wait_seconds: Option<f64>,
    held_gpu_hours: f64,
}

/// Each figure's heading in the table, and in CSV.
const FIGURES: [(&str, &str); 14] = [
    ("GUARANTEED", "guaranteed_gpu_hours"),
    ("PREEMPTIBLE", "preemptible_gpu_hours"),
    ("SURPLUS", "surplus_gpu_hours"),
    ("CORES", "core_hours"),
    ("STARTED", "jobs_started"),
    ("MEAN WAIT", "mean_wait_seconds"),
    ("LONGEST", "longest_wait_seconds"),
    ("PREEMPTIONS", "preemptions"),
    ("LOST", "lost_gpu_hours"),
    ("SQUEEZED", "replicas_preempted"),
    ("HELD", "held_gpu_hours"),
    ("BUSY", "busy_gpu_hours"),
    ("IDLE", "idle_gpu_hours"),
    ("WON BACK", "busy_surplus_gpu_hours"),
];

pub async fn report(context: &Context, options: &UsageOptions) -> Result<()> {
    if let Some((since, until)) = options.since.zip(options.until) {
        ensure!(since <= until, "--until {until} is before --since {since}; swap them");
    }
    let [since, until] = [options.since, options.until].map(|day| day.map(|day| day.to_string()));
    let query = query([("since", since), ("until", until)]);
    if options.models {
        return super::model_usage::report(context, options, &query).await;
    }
    let banks = banks_below(context, options.bank.as_deref()).await?;
    let is_wanted = |user: &String, bank: &String| {
        options.user.as_ref().is_none_or(|wanted| wanted == user) && banks.as_ref().is_none_or(|all| all.contains(bank))
    };
    if options.trace {
        let jobs = Items::new(context.client.stream("/v1/jobs?all=true").await?);
        return print_trace(jobs, |job| is_wanted(&job.user, &job.bank) && is_within(&job.submitted_at, options)).await;
    }
    let mut records: Vec<UsageRecord> = context.client.get(&format!("/v1/usage?{query}")).await?;
    records.retain(|record| is_wanted(&record.user, &record.bank));
    if records.is_empty() {
        print::note("no usage is on record for this; check the spelling of --user and --bank, and the days");
    }
    context.show(&add_up(&records, options)?, |rows| print_rows(rows, options))
}

/// Returns the bank and its descendants. `None` means every bank, including those no longer in the policy.
async fn banks_below(context: &Context, top: Option<&str>) -> Result<Option<BTreeSet<String>>> {
    let Some(top) = top.filter(|&top| top != neap_policy::ROOT_BANK) else { return Ok(None) };
    let LimitsView { banks, .. } = context.client.get("/v1/limits").await?;
    let (mut found, mut unvisited) = (BTreeSet::new(), vec![top]);
    while let Some(bank) = unvisited.pop() {
        if found.insert(bank.to_owned()) {
            unvisited.extend(banks.iter().filter(|each| each.parent.as_deref() == Some(bank)).map(|each| &*each.name));
        }
    }
    Ok(Some(found))
}

fn add_up(records: &[UsageRecord], options: &UsageOptions) -> Result<Vec<Row>> {
    let mut sums: BTreeMap<Key, UsageFigures> = BTreeMap::new();
    for record in records {
        let key = Key {
            period: options.period.map(|period| name_period(period, &record.date, record.whole_month)).transpose()?,
            user: options.by.contains(&Grouping::User).then(|| record.user.clone()),
            bank: options.by.contains(&Grouping::Bank).then(|| record.bank.clone()),
        };
        sums.entry(key).or_default().add(&record.figures);
    }
    let row = |(key, figures): (Key, UsageFigures)| {
        let mean = (figures.jobs_started > 0).then(|| figures.total_wait_seconds / figures.jobs_started as f64);
        Row { key, figures, mean_wait_seconds: mean, held_gpu_hours: figures.held_gpu_hours() }
    };
    Ok(sums.into_iter().map(row).collect())
}

/// Names a record's period. A week is named by its Monday.
pub fn name_period(period: Period, date: &str, is_whole_month: bool) -> Result<String> {
    let day: Date = date.parse()?;
    Ok(match period {
        Period::Year => day.year().to_string(),
        Period::Month => day.strftime("%Y-%m").to_string(),
        _ if is_whole_month => bail!(
            "{} is so long ago that only the whole month is on record; use --period month, or a later --since",
            day.strftime("%Y-%m")
        ),
        Period::Week => day.checked_sub(day.weekday().to_monday_zero_offset().days())?.to_string(),
        Period::Day => day.to_string(),
    })
}

fn print_rows(rows: &[Row], options: &UsageOptions) -> Result<()> {
    let keys = [
        (("PERIOD", "period"), options.period.is_some()),
        (("USER", "user"), options.by.contains(&Grouping::User)),
        (("BANK", "bank"), options.by.contains(&Grouping::Bank)),
    ];
    let headings = keys.into_iter().filter_map(|(heading, is_shown)| is_shown.then_some(heading)).chain(FIGURES);
    let (for_people, for_csv): (Vec<&str>, Vec<&str>) = headings.unzip();
    let mut total = UsageFigures::default();
    rows.iter().for_each(|row| total.add(&row.figures));
    let rows = rows.iter().map(|row| cells(row, options.csv));
    if options.csv {
        return print::bytes_to(io::stdout(), sheet::write(&for_csv, rows).as_bytes());
    }
    print::table(&for_people, rows)?;
    print::note("CORES is core-hours, SQUEEZED is replicas, and the other decimals are GPU-hours");
    let (held, busy, idle) = (total.held_gpu_hours(), total.busy_gpu_hours, total.idle_gpu_hours);
    let unmeasured = (held - busy - idle).max(0.0);
    print::note(format!(
        "of {held:.2} GPU-hours held, {busy:.2} were busy, {idle:.2} idle and {unmeasured:.2} not measured"
    ));
    if total.surplus_gpu_hours > 0.0 {
        let (lent, busy) = (total.surplus_gpu_hours, total.busy_surplus_gpu_hours);
        print::note(format!(
            "models were lent {lent:.2} GPU-hours that nobody held (SURPLUS), and were busy for {busy:.2} (WON BACK)"
        ));
    }
    Ok(())
}

fn cells(Row { key, figures, mean_wait_seconds, held_gpu_hours }: &Row, is_csv: bool) -> Vec<String> {
    let hours = |hours: f64| format!("{hours:.*}", if is_csv { 6 } else { 2 });
    let wait = |seconds: Option<f64>| match is_csv {
        true => seconds.map(|seconds| format!("{seconds:.3}")).unwrap_or_default(),
        false => or_dash(seconds.map(|seconds| roughly(seconds.round() as u64))),
    };
    let figures: [String; FIGURES.len()] = [
        hours(figures.guaranteed_gpu_hours),
        hours(figures.preemptible_gpu_hours),
        hours(figures.surplus_gpu_hours),
        hours(figures.core_hours),
        figures.jobs_started.to_string(),
        wait(*mean_wait_seconds),
        wait(mean_wait_seconds.and(Some(figures.longest_wait_seconds))),
        figures.preemptions.to_string(),
        hours(figures.lost_gpu_hours),
        figures.replicas_preempted.to_string(),
        hours(*held_gpu_hours),
        hours(figures.busy_gpu_hours),
        hours(figures.idle_gpu_hours),
        hours(figures.busy_surplus_gpu_hours),
    ];
    [&key.period, &key.user, &key.bank].into_iter().flatten().cloned().chain(figures).collect()
}

fn is_within(time: &str, options: &UsageOptions) -> bool {
    let day: Option<Date> = time.get(..10).and_then(|day| day.parse().ok());
    options.since <= day && options.until.is_none_or(|until| day <= Some(until))
}

async fn print_trace(mut jobs: Items, is_wanted: impl Fn(&JobView) -> bool) -> Result<()> {
    let headings =
        ["id", "user", "bank", "queue", "submit", "duration", "gpus", "cores", "nodes", "time_limit", "preemptible"];
    print::bytes_to(io::stdout(), sheet::write(&headings, []).as_bytes())?;
    let mut left_out = 0;
    while let Some(mut batch) = jobs.next_batch().await? {
        batch.retain(&is_wanted);
        let rows: Vec<_> = batch.iter().filter_map(trace_row).collect();
        left_out += (batch.len() - rows.len()) as u64;
        print::bytes_to(io::stdout(), sheet::write_rows(rows).as_bytes())?;
    }
    if left_out > 0 {
        print::note(format!("left out {}: inference, unfinished, or never started", counted(left_out, "job")));
    }
    Ok(())
}

fn trace_row(job: &JobView) -> Option<Vec<String>> {
    let request = Some(&job.request).filter(|_| job.kind == JobKind::Training)?;
    let ran = Time::from_rfc3339(job.finished_at.as_ref()?)?.since(Time::from_rfc3339(job.started_at.as_ref()?)?);
    let nodes = u64::from(request.nodes.unwrap_or(1));
    let seconds = |length: std::time::Duration| length.as_millis().div_ceil(1000).max(1).to_string();
    Some(vec![
        job.id.to_string(),
        job.user.clone(),
        job.bank.clone(),
        request.queue.clone().unwrap_or_default(),
        job.submitted_at.clone(),
        seconds(ran),
        (nodes * u64::from(request.gpus)).to_string(),
        (nodes * u64::from(request.cores)).to_string(),
        nodes.to_string(),
        request.time.as_deref().and_then(|limit| parse_duration(limit).ok()).map(seconds).unwrap_or_default(),
        request.preemptible.to_string(),
    ])
}
