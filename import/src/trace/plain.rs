//! neap's own format for a trace.

use neap_spec::problem::Problem;

use super::times::{Timestamps, read_duration};
use super::{Trace, TraceJob, ids};
use crate::problems::problem;
use crate::sheet::{Row, Sheet};

const REQUIRED: [&str; 3] = ["submit", "duration", "gpus"];
pub const COLUMNS: &[&str] =
    &["submit", "duration", "gpus", "id", "user", "bank", "queue", "cores", "nodes", "time_limit", "preemptible"];
/// The headings that published traces and other tools give these columns.
pub const ALIASES: [(&str, &[&str]); 9] = [
    (
        "submit",
        &["submit_time", "submitted", "submitted_time", "submitted_at", "submission_time", "arrival", "arrival_time"],
    ),
    ("duration", &["run_time", "duration_seconds", "duration_s"]),
    ("gpus", &["num_gpus", "num_gpu", "gpu_num", "n_gpus", "gpu_count"]),
    ("id", &["job_id"]),
    ("user", &["user_name", "user_id"]),
    ("bank", &["account"]),
    ("queue", &["partition"]),
    ("cores", &["cpus", "num_cpus", "num_cpu", "cpu_num"]),
    ("nodes", &["num_nodes", "num_node", "node_num"]),
];

/// Whether the sheet has the column, under its own heading or an alias.
pub fn has(sheet: &Sheet, column: &str) -> bool {
    let aliases = ALIASES.iter().filter(|(name, _)| *name == column).flat_map(|(_, aliases)| *aliases);
    aliases.chain([&column]).any(|heading| sheet.has(heading))
}

pub fn read(sheet: Sheet) -> Result<Trace, Vec<Problem>> {
    let mut sheet = sheet.with_columns(COLUMNS);
    let use_alias =
        |(name, aliases)| Some(format!("the column {:?} is taken for `{name}`", sheet.use_alias(name, aliases)?));
    let notes = ALIASES.into_iter().filter_map(use_alias).collect();
    let missing: Vec<&str> = REQUIRED.into_iter().filter(|column| !sheet.has(column)).collect();
    if !missing.is_empty() {
        let message = format!("the header lacks `{}`; a trace needs submit, duration and gpus", missing.join("`, `"));
        return Err(vec![problem(sheet.header_line, message)]);
    }
    let mut timestamps = Timestamps::default();
    let mut rows = sheet.read(|row| Ok((job(row, &mut timestamps)?, row.line())))?;
    let mut trace = Trace { has_dates: timestamps.are_dates()?, notes, ..Trace::default() };
    if !sheet.has("id") {
        // Without ids, equal rows are separate jobs, like the elements of an array.
        rows.sort_by(|(one, _), (other, _)| (one.submit, one).cmp(&(other.submit, other)));
        trace.jobs =
            rows.into_iter().zip(1u64..).map(|((job, _), id)| TraceJob { id: id.to_string(), ..job }).collect();
        return Ok(trace);
    }
    rows.sort_by(|(one, _), (other, _)| one.id.cmp(&other.id));
    let (mut conflicts, mut first_line) = (Vec::new(), 0);
    for (job, line) in rows {
        match trace.jobs.last().filter(|first| first.id == job.id) {
            Some(first) if *first == job => trace.left_out.push(ids::repeated(&job.id)),
            Some(_) => conflicts.push(problem(
                line,
                format!("line {first_line} gives the id {:?} to another job; change one, or remove the column", job.id),
            )),
            None => {
                trace.jobs.push(job);
                first_line = line;
            }
        }
    }
    conflicts.sort_by_key(|conflict| conflict.line);
    if conflicts.is_empty() { Ok(trace) } else { Err(conflicts) }
}

fn job(row: &Row, timestamps: &mut Timestamps) -> Result<TraceJob, String> {
    if row.is_any("id", &["total", "totals", "grand total", "sum"]) && row.text("user").is_empty() {
        return Err(row.refusal("id", "which looks like a row of totals; remove the row, or give the job another id"));
    }
    let is_unlimited = row.is_any("time_limit", &["unlimited", "infinite", "none"]);
    Ok(TraceJob {
        submit: timestamps.read(row, "submit")?,
        duration: row.required("duration", |row, column| read_duration(row, column, 1.0))?,
        gpus: row.required("gpus", Row::count)?,
        id: if row.has("id") { id(row)? } else { String::new() },
        user: row.name("user")?,
        bank: row.name("bank")?,
        queue: row.name("queue")?,
        time_limit: if is_unlimited { None } else { read_duration(row, "time_limit", 1.0)?.filter(|&limit| limit > 0) },
        cores: row.count("cores")?.filter(|&cores| cores > 0),
        nodes: row.count("nodes")?.filter(|&nodes| nodes > 0),
        preemptible: row.flag("preemptible")?.unwrap_or(false),
    })
}

fn id(row: &Row) -> Result<String, String> {
    let id = row.required("id", Row::name)?;
    // pandas may write the id 7 as 7.0.
    let whole = id.strip_suffix(".0").filter(|whole| whole.parse::<u64>().is_ok()).map(str::to_owned);
    Ok(whole.unwrap_or(id))
}
