//! A job history: neap's own CSV, or the output of `sacct --parsable2`.

mod ids;
mod plain;
mod sacct;
mod spellings;
mod times;

use neap_files::text_file::SizeLimit;
use neap_spec::problem::Problem;

use crate::problems::problem;
use crate::sheet::Sheet;

/// Enough for about three million rows from sacct.
pub const SIZE_LIMIT: SizeLimit =
    SizeLimit { kind: "a trace", bytes: 512 << 20, remedy: "export a shorter time, or fewer columns" };

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// Sorted by submit time and then by id, so that the order of the rows does not matter.
    pub jobs: Vec<TraceJob>,
    /// The jobs that cannot be replayed. Job steps are ignored, and are not listed here.
    pub left_out: Vec<LeftOut>,
    /// Whether `submit` was written as dates, and not as seconds.
    pub has_dates: bool,
    /// Messages about headings and names that were taken for others.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TraceJob {
    pub id: String,
    pub user: Option<String>,
    pub bank: Option<String>,
    pub queue: Option<String>,
    /// In seconds, as are `duration` and `time_limit`. A date counts from 1970.
    pub submit: u64,
    pub duration: u64,
    /// Never 0.
    pub time_limit: Option<u64>,
    /// For the whole job, as is `cores`.
    pub gpus: u32,
    /// Never 0, nor is `nodes`.
    pub cores: Option<u32>,
    pub nodes: Option<u32>,
    pub preemptible: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LeftOut {
    pub id: String,
    pub reason: String,
}

/// `text` must come from `text_file::decode`.
pub fn parse(text: &str) -> Result<Trace, Vec<Problem>> {
    let refuse = |line, message: String| Err(vec![problem(line, message)]);
    let aliases = plain::ALIASES.map(|(_, aliases)| aliases).concat();
    let Some(sheet) = Sheet::find(text, &[plain::COLUMNS, sacct::COLUMNS, &aliases].concat()) else {
        let cause = if text.trim().is_empty() { "there are no jobs in this file" } else { "there is no header" };
        let remedy = "give CSV with the columns submit, duration and gpus, or the output of";
        return refuse(1, format!("{cause}; {remedy}: {}", sacct::COMMAND));
    };
    let header_line = sheet.header_line;
    let mut trace = if sacct::is_sacct_output(&sheet) { sacct::read(sheet)? } else { plain::read(sheet)? };
    trace.notes.extend(spellings::unify(&mut trace.jobs));
    trace.jobs.sort_by(|one, other| one.submit.cmp(&other.submit).then_with(|| ids::order(&one.id, &other.id)));
    trace.left_out.sort_by(|one, other| ids::order(&one.id, &other.id).then_with(|| one.reason.cmp(&other.reason)));
    match (trace.jobs.is_empty(), trace.left_out.is_empty()) {
        (false, _) => Ok(trace),
        (true, true) => refuse(header_line, "there are no jobs below this header; export a time with some".to_owned()),
        (true, false) => {
            refuse(header_line, "there are no jobs here that have run to an end; export an earlier time".to_owned())
        }
    }
}
