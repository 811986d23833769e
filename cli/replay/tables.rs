//! Prints replay reports as tables, with the policies side by side.

use std::collections::BTreeMap;

use anyhow::Result;
use neap_replay::{Group, Replay, Report, Spread};
use neap_spec::text::{counted, printable};

use crate::print::{self, joined, or_dash, roughly};

const MAX_NAMED: usize = 10;

pub fn print(nodes: u64, replay: &Replay, reports: &[Report]) -> Result<()> {
    print::line(format!(
        "{} submitted over {}, on {} with {}\n",
        counted(replay.jobs.len() as u64, "job"),
        roughly(replay.last_submission()),
        counted(nodes, "simulated node"),
        counted(replay.gpus, "GPU"),
    ))?;
    if let Some(Spread { copies, .. }) = reports.first().and_then(|report| report.spread.as_ref()) {
        print::line(format!(
            "Each figure is the mean of {copies} copies, with the least and the greatest in brackets.\n"
        ))?;
    }
    print_totals(reports)?;
    print_groups("SIZE", reports, |report| &report.by_size)?;
    print_groups("BANK", reports, |report| &report.by_bank)?;
    reports.iter().try_for_each(print_not_run)
}

fn print_totals(reports: &[Report]) -> Result<()> {
    let row = |name: &str, cell: &dyn Fn(&Report) -> String| {
        [name.to_owned()].into_iter().chain(reports.iter().map(cell)).collect()
    };
    let percent = |part: Option<f64>| or_dash(part.map(|part| format!("{:.1}%", part * 100.0)));
    let wait = |name: &str, mean: fn(&Report) -> Option<u64>, range: fn(&Spread) -> Option<[u64; 2]>| {
        let brackets = |[least, most]: [u64; 2]| format!(" ({} to {})", roughly(least), roughly(most));
        let range = |report: &Report| report.spread.as_ref().and_then(range).map(brackets).unwrap_or_default();
        row(name, &|report| or_dash(mean(report).map(roughly)) + &range(report))
    };
    let rows = [
        row("policy", &|report| report.policy.clone()),
        row("jobs run", &|report| report.waits.jobs.to_string()),
        row("not run", &|report| report.not_run.len().to_string()),
        row("timed out", &|report| report.timed_out.to_string()),
        wait("mean wait", |report| Some(report.waits.mean_wait), |spread| Some(spread.mean_wait)),
        wait("p95 wait", |report| Some(report.waits.p95_wait), |spread| Some(spread.p95_wait)),
        wait("longest wait", |report| Some(report.waits.max_wait), |spread| Some(spread.max_wait)),
        wait("multi-node mean wait", |report| report.multi_node_mean_wait, |spread| spread.multi_node_mean_wait),
        row("allocation", &|report| percent(report.allocation)),
        row("training's allocation", &|report| percent(report.training_allocation)),
        row("preemptions", &|report| report.preemptions.to_string()),
        row("GPU-hours lost to them", &|report| format!("{:.1}", report.lost_gpu_hours)),
        row("replicas squeezed", &|report| report.replicas_preempted.to_string()),
    ];
    print::table(&[], rows)
}

/// Prints one row for each group. Groups are matched by name, since policies may give a user different default banks.
fn print_groups(heading: &str, reports: &[Report], groups: fn(&Report) -> &Vec<Group>) -> Result<()> {
    let mut names: Vec<&String> = Vec::new();
    for group in reports.iter().flat_map(groups) {
        if !names.contains(&&group.name) {
            names.push(&group.name);
        }
    }
    let row = |name: &String| {
        let cells = |report| match groups(report).iter().find(|group| group.name == *name && group.waits.jobs > 0) {
            Some(Group { waits, .. }) => {
                [waits.jobs.to_string(), roughly(waits.mean_wait), roughly(waits.p95_wait), roughly(waits.max_wait)]
            }
            None => ["0", "-", "-", "-"].map(str::to_owned),
        };
        [name.clone()].into_iter().chain(reports.iter().flat_map(cells)).collect()
    };
    let over_columns = reports.iter().flat_map(|report| [&report.policy, "", "", ""]);
    let policies: Vec<&str> = [""].into_iter().chain(over_columns).filter(|_| reports.len() > 1).collect();
    let headings = [heading].into_iter().chain(reports.iter().flat_map(|_| ["JOBS", "MEAN", "P95", "LONGEST"]));
    print::line("")?;
    print::table(&policies, [headings.map(str::to_owned).collect()].into_iter().chain(names.into_iter().map(row)))
}

fn print_not_run(report: &Report) -> Result<()> {
    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    report.not_run.iter().for_each(|job| by_reason.entry(&job.reason).or_default().push(&job.id));
    if !by_reason.is_empty() {
        print::line(format!("\nnot run under {}:", printable(&report.policy)))?;
    }
    by_reason.iter().try_for_each(|(reason, ids)| {
        let more = if ids.len() > MAX_NAMED { ", and more that --json names" } else { "" };
        let named = joined(ids.iter().take(MAX_NAMED), ", ");
        print::line(printable(&format!("  {} ({named}{more}): {reason}", counted(ids.len() as u64, "job"))))
    })
}
