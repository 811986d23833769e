//! The output of `sacct --parsable2`.

use neap_spec::problem::Problem;

use super::times::{Timestamps, checked_duration, read_duration};
use super::{LeftOut, Trace, TraceJob, ids, plain};
use crate::problems::problem;
use crate::sheet::{Row, Sheet};
use crate::slurm_units::{Resource, count, resources};

pub const COMMAND: &str = "TZ=UTC sacct --allusers --allocations --duplicates --parsable2 --starttime=now-30days \
    --format=JobID,User,Account,Partition,Submit,Start,End,ElapsedRaw,TimelimitRaw,AllocTRES,State";

#[rustfmt::skip]
pub const COLUMNS: &[&str] = &[
    "JobID", "JobIDRaw", "User", "Account", "Partition", "Submit", "Start", "End", "State",
    "Elapsed", "ElapsedRaw", "Timelimit", "TimelimitRaw",
    "AllocTRES", "ReqTRES", "AllocGRES", "ReqGRES", "AllocCPUS", "NCPUS", "ReqCPUS", "NNodes",
];

/// The columns that users write, in which sacct does not escape a `|`.
#[rustfmt::skip]
const FREE_TEXT: &[&str] = &[
    "JobName", "Comment", "AdminComment", "SystemComment", "Constraints", "SubmitLine", "WorkDir", "Extra",
    "StdOut", "StdErr",
];

const NO_TIME: [&str; 3] = ["", "Unknown", "None"];
const NO_LIMIT: [&str; 5] = ["UNLIMITED", "Partition_Limit", "INVALID", "Unknown", "None"];
const UNFINISHED_STATES: [&str; 6] = ["RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING", "STOPPED", "SIGNALING"];
const NEVER_STARTED: &str = "it never started";

pub fn is_sacct_output(sheet: &Sheet) -> bool {
    let has_own_column = ["JobID", "JobIDRaw", "Elapsed", "ElapsedRaw", "AllocTRES"].iter().any(|name| sheet.has(name));
    has_own_column && !plain::has(sheet, "duration") && !plain::has(sheet, "gpus")
}

enum Entry {
    /// One run of a job and its start time, which tells the runs of a requeued job from duplicate rows.
    Run(TraceJob, Option<u64>),
    LeftOut(LeftOut),
    Step,
}

pub fn read(sheet: Sheet) -> Result<Trace, Vec<Problem>> {
    let sheet = sheet.with_columns(COLUMNS).with_free_text(FREE_TEXT);
    check_columns(&sheet).map_err(|message| vec![problem(sheet.header_line, message)])?;
    let mut timestamps = Timestamps::default();
    let entries = sheet.read(|row| entry(row, &mut timestamps))?;
    let mut trace = Trace { has_dates: timestamps.are_dates()?, ..Trace::default() };
    let mut runs = Vec::new();
    for entry in entries {
        match entry {
            Entry::Run(job, start) => runs.push((job.submit, start, job)),
            Entry::LeftOut(left_out) => trace.left_out.push(left_out),
            Entry::Step => {}
        }
    }
    runs.sort_by(|one, other| (&one.2.id, one).cmp(&(&other.2.id, other)));
    runs.dedup_by(|later, first| {
        trace.left_out.extend((later == first).then(|| ids::repeated(&later.2.id)));
        later == first
    });
    // Each run of a requeued job held GPUs, so each is replayed.
    for same_id in runs.chunk_by_mut(|one, other| one.2.id == other.2.id) {
        for ((_, _, job), number) in same_id.iter_mut().zip(1u64..).skip(1) {
            job.id = format!("{}#{number}", job.id);
        }
    }
    trace.jobs = runs.into_iter().map(|(_, _, job)| job).collect();
    Ok(trace)
}

fn check_columns(sheet: &Sheet) -> Result<(), String> {
    let has_any = |columns: &[&str]| columns.iter().any(|column| sheet.has(column));
    let needs = [
        ("JobID", has_any(&["JobID", "JobIDRaw"])),
        ("Submit", sheet.has("Submit")),
        ("ElapsedRaw", has_any(&["Elapsed", "ElapsedRaw"]) || sheet.has("Start") && sheet.has("End")),
        ("AllocTRES", has_any(&["AllocTRES", "ReqTRES", "AllocGRES", "ReqGRES"])),
        ("State", has_any(&["State", "End"])),
    ];
    let missing: Vec<&str> = needs.into_iter().filter(|(_, is_met)| !is_met).map(|(column, _)| column).collect();
    match missing.is_empty() {
        true => Ok(()),
        false => Err(format!("this output of sacct lacks {}; run: {COMMAND}", missing.join(", "))),
    }
}

fn entry(row: &Row, timestamps: &mut Timestamps) -> Result<Entry, String> {
    let either = |preferred, other| if row.has(preferred) { preferred } else { other };
    let id_column = either("JobID", "JobIDRaw");
    // A spreadsheet turns the step 123.0 into 123, but a step has no user and no partition.
    let is_blank = |column: &str| row.has(column) && row.text(column).is_empty();
    if row.text(id_column).contains('.') || is_blank("User") && is_blank("Partition") {
        return Ok(Entry::Step);
    }
    // The tasks of an array that still wait share one row, and their list can be longer than a name.
    let left_out = |reason: &str| {
        let id = neap_spec::text::printable(row.text(id_column));
        Ok(Entry::LeftOut(LeftOut { id, reason: reason.to_owned() }))
    };
    let is_unknown = |column| row.has(column) && row.is_any(column, &NO_TIME);
    let state = row.text("State").to_ascii_uppercase();
    if is_unknown("Start") || state == "PENDING" {
        return left_out(NEVER_STARTED);
    }
    if is_unknown("End") || UNFINISHED_STATES.contains(&&*state) {
        return left_out("it has not ended");
    }
    let submit = timestamps.read(row, "Submit")?;
    let start = row.has("Start").then(|| timestamps.read(row, "Start")).transpose()?;
    // Elapsed is the better source: it leaves out time suspended, and no change of the clocks affects it.
    let elapsed = either("ElapsedRaw", "Elapsed");
    let duration = match start.filter(|_| !row.has(elapsed)) {
        Some(start) => {
            let seconds = timestamps.read(row, "End")?.checked_sub(start);
            seconds.map(|seconds| checked_duration(row, "End", seconds as f64)).transpose()?
        }
        None if row.is_any(elapsed, &["INVALID"]) => None,
        None => Some(row.required(elapsed, |row, column| read_slurm_duration(row, column, 1.0))?),
    };
    let Some(duration) = duration else { return left_out("its run time is not valid") };
    // For a job that was cancelled while it waited, older versions of Slurm set Start to End.
    if duration == 0 && (is_blank("AllocTRES") || !row.has("AllocTRES") && state.starts_with("CANCELLED")) {
        return left_out(NEVER_STARTED);
    }
    let limit = either("TimelimitRaw", "Timelimit");
    let time_limit = if row.is_any(limit, &NO_LIMIT) { None } else { read_slurm_duration(row, limit, 60.0)? };
    let (allocated, requested) = (Tres::read(row, "AllocTRES")?, Tres::read(row, "ReqTRES")?);
    let nodes = allocated.nodes.or(first_count(row, &["NNodes"])?).or(requested.nodes);
    let cores = allocated.cpus.or(first_count(row, &["AllocCPUS", "NCPUS", "ReqCPUS"])?).or(requested.cpus);
    let gpus = match allocated.gpus.or(gres_gpus(row, "AllocGRES", nodes)?).or(requested.gpus) {
        Some(gpus) => gpus,
        None => gres_gpus(row, "ReqGRES", nodes)?.unwrap_or(0),
    };
    let job = TraceJob {
        id: row.required(id_column, Row::name)?,
        user: row.name("User")?,
        bank: row.name("Account")?,
        queue: row.name("Partition")?,
        submit,
        duration,
        time_limit: time_limit.filter(|&limit| limit > 0),
        gpus,
        cores: cores.filter(|&cores| cores > 0),
        nodes: nodes.filter(|&nodes| nodes > 0),
        preemptible: false,
    };
    Ok(Entry::Run(job, start))
}

/// Reads a duration, where `05:30` is minutes and seconds.
fn read_slurm_duration(row: &Row, column: &str, unit: f64) -> Result<Option<u64>, String> {
    let sixtieths = |field: &str| field.parse::<u64>().ok().filter(|&number| number < 60);
    let short = row.text(column).split_once(':').and_then(|(minutes, rest)| sixtieths(minutes).zip(sixtieths(rest)));
    short.map_or_else(|| read_duration(row, column, unit), |(minutes, seconds)| Ok(Some(minutes * 60 + seconds)))
}

fn first_count(row: &Row, columns: &[&str]) -> Result<Option<u32>, String> {
    let Some(column) = columns.iter().find(|column| !row.text(column).is_empty()) else { return Ok(None) };
    count(row.text(column)).map_or_else(|| row.count(column), |count| Ok(Some(count)))
}

#[derive(Default)]
struct Tres {
    cpus: Option<u32>,
    nodes: Option<u32>,
    gpus: Option<u32>,
}

impl Tres {
    fn read(row: &Row, column: &str) -> Result<Self, String> {
        let refusal = || row.refusal(column, "which is not a list of counts like cpu=8,gres/gpu=2; export it again");
        Self::parse(&row.text(column).to_ascii_lowercase()).ok_or_else(refusal)
    }

    fn parse(list: &str) -> Option<Self> {
        let (mut tres, mut typed) = (Self::default(), None);
        for (resource, amount) in resources(list)? {
            match resource {
                Resource::Cpus => tres.cpus = Some(count(amount)?),
                Resource::Nodes => tres.nodes = Some(count(amount)?),
                Resource::Gpus => tres.gpus = Some(count(amount)?),
                Resource::GpusOfType(_) => typed = Some(count(amount)?.checked_add(typed.unwrap_or(0))?),
                Resource::Other(_) => {}
            }
        }
        // `gres/gpu` already includes the GPUs that are also listed by type.
        Some(Self { gpus: tres.gpus.or(typed), ..tres })
    }
}

/// Reads the GPUs in older Slurm's GRES columns: `gpu:4` or `gpu:v100:4` for the whole job, or `PER_NODE:gpu:2`.
fn gres_gpus(row: &Row, column: &str, nodes: Option<u32>) -> Result<Option<u32>, String> {
    let mut total = None;
    for item in row.text(column).split(',') {
        let (times, item) = match item.trim().split_once(':') {
            Some(("PER_JOB", item)) => (Some(1), item),
            Some(("PER_NODE", item)) => (nodes, item),
            Some(("PER_TASK" | "PER_SOCKET", item)) => (None, item),
            _ => (Some(1), item.trim()),
        };
        if item.split(':').next() == Some("gpu") {
            let each = item.rsplit_once(':').map_or(Some(1), |(_, amount)| count(amount));
            let sum =
                each.zip(times).and_then(|(each, times)| each.checked_mul(times)?.checked_add(total.unwrap_or(0)));
            let refusal = || row.refusal(column, "which does not give the job's total; export AllocGRES or AllocTRES");
            total = Some(sum.ok_or_else(refusal)?);
        }
    }
    Ok(total)
}
