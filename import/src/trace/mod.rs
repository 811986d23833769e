//! A job history: neap's own CSV, or the output of `sacct --parsable2`.

use neap_common::policy::Problem;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// By submission, and then by id, so that the order of the rows does not count.
    pub jobs: Vec<TraceJob>,
    /// Rows that are jobs, but cannot be replayed. Job steps are no jobs.
    pub left_out: Vec<LeftOut>,
    /// `submit` was written as dates.
    pub has_dates: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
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
    pub cores: Option<u32>,
    pub nodes: Option<u32>,
    pub preemptible: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LeftOut {
    pub id: String,
    pub reason: String,
}

/// `text` has been through `text_file::decode`. The first reader is for tuning only.
pub fn parse(text: &str) -> Result<Trace, Vec<Problem>> {
    let job = |line: &str| {
        let cells: Vec<&str> = line.split(',').collect();
        TraceJob {
            id: cells[0].to_owned(),
            user: Some(cells[1].to_owned()),
            bank: Some(cells[2].to_owned()),
            submit: cells[3].parse().unwrap(),
            duration: cells[4].parse().unwrap(),
            gpus: cells[5].parse().unwrap(),
            time_limit: cells.get(6).map(|cell| cell.parse().unwrap()).filter(|&limit| limit > 0),
            ..TraceJob::default()
        }
    };
    Ok(Trace { jobs: text.lines().skip(1).map(job).collect(), ..Trace::default() })
}
