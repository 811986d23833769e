//! How long each user's jobs have run, which is all that is known of a job without a time limit.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Job, Phase, State};

const RUNS_KEPT: usize = 20;
/// The assumed run time of a user's first job.
const FIRST_GUESS: Duration = Duration::from_secs(3600);
/// The assumed run time of a user's first job, when it would backfill reserved nodes.
const CAUTIOUS_GUESS: Duration = Duration::from_secs(6 * 3600);
/// How often the estimates that depend on a job's age advance. Between two ticks, a round finds nothing new in them.
pub const TICK: Duration = Duration::from_secs(300);

/// One user's recent run times. Snapshots store this type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunTimes {
    /// The runs of jobs with each number of GPUs.
    by_gpus: BTreeMap<u64, Runs>,
    /// The runs of all sizes.
    any: Runs,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Runs {
    latest_ms: VecDeque<u64>,
    mean_ms: u64,
    /// The 90th percentile.
    ninetieth_ms: u64,
}

impl RunTimes {
    pub(super) fn add(&mut self, gpus: u64, run: Duration) {
        self.by_gpus.entry(gpus).or_default().add(run);
        self.any.add(run);
    }
}

impl Runs {
    fn add(&mut self, run: Duration) {
        if self.latest_ms.len() == RUNS_KEPT {
            self.latest_ms.pop_front();
        }
        self.latest_ms.push_back(run.as_millis() as u64);
        let mut sorted = Vec::from(self.latest_ms.clone());
        sorted.sort_unstable();
        self.mean_ms = sorted.iter().sum::<u64>() / sorted.len() as u64;
        self.ninetieth_ms = sorted[(sorted.len() * 9).div_ceil(10) - 1];
    }
}

/// How long a job will run, and on what grounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunTime {
    Limit(Duration),
    History {
        mean: Duration,
        ninetieth: Duration,
    },
    Unknown,
    /// The job is inference, which never ends by itself.
    Endless,
}

impl RunTime {
    pub fn expected(self) -> Duration {
        match self {
            Self::Limit(time) | Self::History { mean: time, .. } => time,
            Self::Unknown | Self::Endless => FIRST_GUESS,
        }
    }

    /// The time that the job can be relied on to finish within.
    pub fn at_most(self) -> Option<Duration> {
        match self {
            Self::Limit(time) | Self::History { ninetieth: time, .. } => Some(time),
            Self::Unknown | Self::Endless => None,
        }
    }

    pub fn for_backfill(self) -> Option<Duration> {
        self.at_most().or((self == Self::Unknown).then_some(CAUTIOUS_GUESS))
    }
}

impl State {
    pub(crate) fn run_time(&self, job: &Job) -> RunTime {
        let from_history = || {
            let runs = self.run_times().get(&job.association().user)?;
            let runs = runs.by_gpus.get(&job.gpus()).unwrap_or(&runs.any);
            let [mean, ninetieth] = [runs.mean_ms, runs.ninetieth_ms].map(Duration::from_millis);
            Some(RunTime::History { mean, ninetieth })
        };
        match job.replica_range() {
            Some(_) => RunTime::Endless,
            None => job.time_limit().map(RunTime::Limit).or_else(from_history).unwrap_or(RunTime::Unknown),
        }
    }

    /// Whether the user's latest runs all lasted about as long as each other.
    pub(super) fn has_steady_runs(&self, job: &Job) -> bool {
        let runs = self.run_times().get(&job.association().user).map(|runs| &runs.any);
        runs.is_some_and(|runs| runs.latest_ms.iter().all(|&run| runs.ninetieth_ms < run.saturating_mul(2)))
    }

    /// When a placed job should be gone.
    ///
    /// A job that is met at a random point of its run ends within twice its age in half of all cases, and within five
    /// times in four cases of five. A reservation waits for the last of several jobs, so it takes the second figure,
    /// unless the user's runs are so alike that a long one is unlikely.
    pub(crate) fn expected_end(&self, job: &Job) -> Option<Time> {
        let began = job.began();
        match job.time_limit() {
            _ if matches!(job.phase, Phase::Stopping(_)) => Some(Time(0)),
            _ if job.is_inference() => None,
            Some(limit) => Some(began + limit),
            None => {
                let by_age = self.tick().since(began) * if job.has_steady_runs { 2 } else { 5 };
                Some(began + job.expected.unwrap_or(FIRST_GUESS).max(by_age))
            }
        }
    }

    /// The time of the last [`TICK`].
    pub(crate) fn tick(&self) -> Time {
        Time(self.now().0 - self.now().0 % TICK.as_millis() as u64)
    }
}
