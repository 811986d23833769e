//! Runs a job history through the real scheduler, with simulated nodes and a virtual clock.
//!
//! `submissions` turns the trace into requests, `cluster` runs them, and `report` and `plot` show the result.
//! `copies` makes variants of the trace, and averages their reports.

mod cluster;
mod copies;
mod plot;
mod report;
mod submissions;

pub use cluster::replay;
pub use copies::{Spread, jittered};
use neap_import::trace::TraceJob;
use neap_policy::Policy;
use neap_protocol::api::UsageFigures;
use neap_spec::hardware::Hardware;
use neap_spec::job::ReplicaRange;
pub use plot::plot;
pub use report::{Group, JobNotRun, Report, Waits};

pub struct Setup<'a> {
    pub nodes: &'a [Hardware],
    pub policy: &'a Policy,
    /// An inference job of one-GPU replicas, which is there from the start.
    pub serve: Option<ReplicaRange>,
}

/// The result of a replay. Times are in seconds from the first submission.
pub struct Replay<'a> {
    /// In the order of the trace.
    pub jobs: Vec<ReplayedJob<'a>>,
    pub timeline: Vec<Sample>,
    pub usage: UsageFigures,
    pub gpus: u64,
}

pub struct ReplayedJob<'a> {
    pub job: &'a TraceJob,
    pub bank: String,
    pub nodes: u32,
    /// The trace's GPUs, rounded up to a multiple of `nodes`.
    pub gpus: u64,
    pub submit: u64,
    /// When the job ran, or why it never did.
    pub run: Result<Run, String>,
}

/// A job's last attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub start: u64,
    pub end: u64,
}

/// The state of the cluster from `at` until the next sample.
#[derive(Clone, Copy, PartialEq)]
pub struct Sample {
    pub at: u64,
    /// The GPUs in use, indexed by [`neap_spec::states::Tier`].
    pub gpus: [u64; 4],
    pub waiting_jobs: u64,
}

impl Replay<'_> {
    pub fn last_submission(&self) -> u64 {
        self.jobs.last().map_or(0, |job| job.submit)
    }

    /// The time-weighted mean of a value between two times.
    fn mean(&self, from: f64, to: f64, value_of: impl Fn(&Sample) -> u64) -> f64 {
        let first = self.timeline.partition_point(|sample| sample.at as f64 <= from).saturating_sub(1);
        let samples = &self.timeline[first..];
        let ends = samples.iter().skip(1).map(|next| next.at as f64).chain([to]);
        let spans = samples.iter().zip(ends).take_while(|(sample, _)| (sample.at as f64) < to);
        let area = |(sample, end): (&Sample, f64)| value_of(sample) as f64 * (end.min(to) - from.max(sample.at as f64));
        spans.map(area).sum::<f64>() / (to - from)
    }
}
