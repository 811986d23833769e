//! The durable state, and the totals and indexes derived from it.

mod access;
mod account;
mod accrual;
mod event;
mod failures;
mod gate;
mod job;
mod line;
mod lookup;
mod model;
mod node;
mod nodes;
mod receipts;
mod reservation;
mod room;
mod run_times;
mod sharing;
mod store;
mod stored_jobs;
mod story;
mod task;
mod usage;

use std::collections::{BTreeMap, BTreeSet};

pub use access::{Access, AccessEvent, Act, Token, Tokens};
pub use account::{Account, Stage, Tally, Total};
pub use accrual::Backlog;
pub use event::{Event, Fate, Outcome, Seat, ServingEvent, Victim};
pub use failures::{FAILURES_TO_AVOID, Failures, Streak};
pub use gate::{Elements, Gate, LiveElements};
pub use job::{Job, Moment, Phase};
pub use line::{Demand, Line, Place, Places, Terms};
pub use lookup::find_element;
pub use model::{Model, Replica, Requests, Version, WORKER_TRIAL};
use neap_protocol::wire::Position;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::units::Time;
pub use node::{Level, Node, Slot};
pub use nodes::{Build, NodeId, Nodes};
pub use receipts::{Receipt, Receipts};
pub use reservation::{Reservation, Term};
pub use room::{GpuSet, Resources};
pub use run_times::{RunTime, RunTimes, TICK};
use serde::{Deserialize, Serialize};
pub use sharing::RecentPrograms;
pub use store::{Snapshot, State};
pub use stored_jobs::{CheckedJobs, StoredJobs};
pub use story::Story;
pub use task::{Launch, LaunchId, Task, TaskPhase};
pub use usage::{DAY_MS, DAYS_KEPT_APART, Day, Usage, first_of_month};

/// The sets of jobs that let a round look at only what it may change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Index {
    pub unfinished: BTreeSet<JobId>,
    pub finished: BTreeSet<(Time, JobId)>,
    /// Unfinished inference jobs.
    pub by_name: BTreeMap<String, JobId>,
    /// Placed preemptible training, in the order it was placed.
    pub preemptible: BTreeSet<(LaunchId, JobId)>,
    /// Training that is stopping and will be queued again.
    pub requeueing: BTreeSet<JobId>,
    pub below_minimum: BTreeSet<JobId>,
    pub below_maximum: BTreeSet<JobId>,
    pub with_surplus: BTreeSet<JobId>,
    pub time_limits: BTreeSet<(Time, JobId)>,
    pub draining: BTreeSet<(Time, TaskId)>,
    /// Associations with a held or queued job.
    pub waiting: BTreeSet<Association>,
    /// Each awaited job, and one that waits for it.
    pub awaited: BTreeSet<(JobId, JobId)>,
    /// See [`Job::is_gate_due`].
    pub gates_due: BTreeSet<JobId>,
}

/// Where a restored backup was taken. Until the nodes have told what happened after that, nothing is placed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restoration {
    pub era: u64,
    pub sequence: u64,
    pub last_job: JobId,
}

/// The last number of each kind that was given out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub job: u64,
    pub task: u64,
    pub launch: u64,
    pub position: u64,
}

/// What events have changed, until someone has acted on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Touched {
    pub jobs: BTreeSet<JobId>,
    /// Unfinished inference jobs, until a round has looked at them.
    pub models: BTreeSet<JobId>,
    pub nodes: BTreeSet<NodeId>,
    /// Nodes whose room, or when it is expected to come free, may have changed.
    pub rooms: BTreeSet<NodeId>,
    pub accounts: BTreeSet<Association>,
    /// Banks with a quota.
    pub banks: BTreeSet<String>,
    /// Something has changed since the reservations were reviewed.
    pub reservations: bool,
}

impl State {
    pub(crate) fn moment(&self) -> Moment {
        Moment { steady: self.now(), wall: self.on_the_wall(self.now()) }
    }

    pub(crate) fn on_the_wall(&self, steady: Time) -> Time {
        Time(steady.0.wrapping_add_signed(self.clock_offset()))
    }

    pub(crate) fn tasks_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Task> {
        job.tasks.iter().map(|task| &self.tasks()[task])
    }

    pub(crate) fn running_tasks(&self, job: &Job) -> u32 {
        self.tasks_of(job).filter(|task| task.running_since.is_some()).count() as u32
    }

    pub(crate) fn tasks_on(&self, node: NodeId) -> impl Iterator<Item = &Task> {
        self.nodes()[node].tasks.iter().map(|task| &self.tasks()[task])
    }

    /// A victim that has gone may have left memory too.
    pub(crate) fn victims_left<'a>(&'a self, launch: &'a Launch) -> impl Iterator<Item = &'a Task> {
        launch.after.iter().filter_map(|task| self.tasks().get(task)).filter(|task| task.is_occupying())
    }

    /// An array's elements that are in memory.
    pub(crate) fn elements_of(&self, array: &Job) -> impl Iterator<Item = &Job> + use<'_> {
        let size = array.spec.array.as_ref().map_or(0, |array| array.indices.count());
        self.jobs()
            .range(JobId(array.id.0 + 1)..)
            .take_while({
                let last = array.id.0 + u64::from(size);
                move |(id, _)| id.0 <= last
            })
            .map(|(_, job)| &**job)
    }

    /// The job that has the program and the dependencies: itself, or its array.
    pub(crate) fn origin<'a>(&'a self, job: &'a Job) -> &'a Job {
        job.spec.element.and_then(|element| self.jobs().get(&element.array)).map_or(job, |array| array)
    }

    pub(crate) fn is_held(&self, job: &Job) -> bool {
        let line = self.accounts()[job.association()].lines.get(&job.demand());
        line.is_some_and(|line| line.held.contains(job.terms(), job.place()))
    }

    pub fn wall_time(&self) -> Time {
        self.moment().wall
    }

    pub fn is_restoring(&self) -> bool {
        self.restoration().is_some()
    }

    /// Whether the backup being restored knows of what was started at this position.
    pub fn backup_covers(&self, start: &Position) -> bool {
        self.restoration().is_some_and(|backup| (start.era, start.sequence) <= (backup.era, backup.sequence))
    }
}

fn set_member<T: Ord>(set: &mut BTreeSet<T>, item: T, is_member: bool) {
    if is_member {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}

/// Whether bookkeeping puts something into the totals or takes it out.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Add,
    Remove,
}

impl Sign {
    pub fn apply(self, total: &mut u64, amount: u64) {
        *total = if self == Self::Add { *total + amount } else { *total - amount };
    }

    /// Applies to a count in a map that holds no zeros.
    pub fn apply_at<K: Ord + Clone>(self, totals: &mut BTreeMap<K, u64>, key: &K, amount: u64) {
        let total = totals.entry(key.clone()).or_default();
        self.apply(total, amount);
        if *total == 0 {
            totals.remove(key);
        }
    }
}
