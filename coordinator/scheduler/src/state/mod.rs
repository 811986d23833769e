//! The durable state, and the totals and indexes derived from it.

mod access;
mod account;
mod accrual;
mod advance_reservation;
mod budgets;
mod calls;
mod class;
mod consumption;
mod deferred;
mod event;
mod failures;
mod gate;
mod job;
mod lookup;
mod model;
mod node;
mod nodes;
mod outbox;
mod progress;
mod receipts;
mod reservation;
mod room;
mod run_times;
mod shares;
mod sharing;
mod spanning;
mod store;
mod stored_jobs;
mod task;
mod timeline;
mod turn;
mod usage;

use std::collections::{BTreeMap, BTreeSet};

pub use access::{Access, AccessEvent, AuditEvent, LoginNode, LoginNodes, Token, Tokens};
pub use account::{Account, LimitUsage, Stage, UsageBasis};
pub use accrual::Backlog;
pub use advance_reservation::AdvanceReservation;
pub use budgets::{BudgetUse, HOUR_MS};
pub use calls::CallLog;
pub use class::{Demand, JobClass, QueuePosition, Subclass};
pub use consumption::{Consumption, Idleness, Measurement, Profile};
pub use deferred::{Deferred, Family, SIZES_SEEN};
pub use event::{AfterStop, Allocation, Event, Outcome, ServingEvent, Victim};
pub use failures::{FAILURES_TO_AVOID, FailureStreak, Failures};
pub use gate::{Elements, LiveElements, SchedulingGate, SingletonWait};
pub use job::{Job, Moment, Phase};
pub use lookup::find_element;
pub use model::{ModelVersion, Replica, RequestsInFlight, ServingState, WORKER_TRIAL};
use neap_protocol::wire::Position;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::units::Time;
pub use node::{Node, ReclaimLevel, Slot};
pub use nodes::{NodeId, NodeType, Nodes};
pub use outbox::{Message, Notice, Outbox};
pub use progress::Progress;
pub use receipts::{Receipt, Receipts};
pub use reservation::{Reservation, ReservationTerm};
pub use room::{GpuSet, Resources};
pub use run_times::{RunTime, RunTimes, TICK};
use serde::{Deserialize, Serialize};
pub use shares::{GpuParts, Sharer, Sharers};
pub use sharing::{RecentPrograms, RecentTerms};
pub use store::{Snapshot, State};
pub use stored_jobs::{CheckedJobs, Jobs, StoredJobs};
pub use task::{Launch, LaunchId, Task, TaskPhase};
pub use timeline::{Step, Timeline};
pub use turn::Turn;
pub use usage::{DAY_MS, DailyUsage, Usage, first_day_apart, first_of_month};

/// The sets of jobs that let a round look at only what it may change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Index {
    pub unfinished: BTreeSet<JobId>,
    /// The finished jobs, by [`Job::finish_order`].
    pub finished: BTreeSet<(Time, JobId)>,
    /// The unfinished inference jobs.
    pub by_name: BTreeMap<String, JobId>,
    /// Placed training that is preemptible or demoted, in the order it was placed.
    pub preemptible: BTreeSet<(LaunchId, JobId)>,
    /// Training that is stopping and will be queued again.
    pub requeueing: BTreeSet<JobId>,
    pub below_minimum: BTreeSet<JobId>,
    pub below_maximum: BTreeSet<JobId>,
    pub with_surplus: BTreeSet<JobId>,
    /// The running jobs that have a time limit, by deadline.
    pub time_limits: BTreeSet<(Time, JobId)>,
    /// The draining replicas, by deadline.
    pub draining: BTreeSet<(Time, TaskId)>,
    /// Associations with a held or queued job.
    pub waiting: BTreeSet<Association>,
    /// Pairs of an awaited job and a job that depends on it.
    pub awaited: BTreeSet<(JobId, JobId)>,
    /// The jobs that wait for a time on the wall clock.
    pub begins: BTreeSet<(Time, JobId)>,
    /// See [`Job::is_gate_due`].
    pub gates_due: BTreeSet<JobId>,
    pub idle: BTreeSet<JobId>,
    pub expedited: BTreeSet<JobId>,
}

/// The point in the journal at which a restored backup was taken. Nothing is placed until the nodes have reported what
/// happened after it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restoration {
    pub era: u64,
    pub sequence: u64,
    /// The highest job id in the backup.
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

/// The things that events have changed, and that a round or the coordinator has yet to act on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Touched {
    pub jobs: BTreeSet<JobId>,
    /// The unfinished inference jobs that a round has yet to look at.
    pub models: BTreeSet<JobId>,
    /// The nodes whose commands may have changed.
    pub nodes: BTreeSet<NodeId>,
    /// Nodes whose room, or when it is expected to come free, may have changed.
    pub rooms: BTreeSet<NodeId>,
    pub accounts: BTreeSet<Association>,
    /// The banks whose quota usage has changed.
    pub banks: BTreeSet<String>,
    /// Whether anything has changed since the reservations were reviewed.
    pub reservations: bool,
    /// Whether the budgets or the calendar have changed since the budgets were reviewed.
    pub budgets: bool,
}

impl State {
    pub(crate) fn moment(&self) -> Moment {
        Moment { steady: self.now(), wall: self.wall_time() }
    }

    pub(crate) fn to_wall_clock(&self, steady: Time) -> Time {
        Time(steady.0.wrapping_add_signed(self.clock_offset()))
    }

    pub(crate) fn tasks_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Task> {
        job.tasks.iter().map(|task| &self.tasks()[task])
    }

    pub(crate) fn running_replicas(&self, job: &Job) -> u32 {
        self.tasks_of(job).filter(|task| task.is_first() && task.running_since.is_some()).count() as u32
    }

    pub(crate) fn tasks_on(&self, node: NodeId) -> impl Iterator<Item = &Task> {
        self.nodes()[node].tasks.iter().map(|task| &self.tasks()[task])
    }

    /// The tasks of a launch's victims that are not yet gone.
    pub(crate) fn victims_left<'a>(&'a self, launch: &'a Launch) -> impl Iterator<Item = &'a Task> {
        launch.after.iter().filter_map(|task| self.tasks().get(task)).filter(|task| task.is_occupying())
    }

    /// An array's elements that are in memory.
    pub(crate) fn elements_of(&self, array: &Job) -> impl Iterator<Item = &Job> + use<'_> {
        let size = array.spec.array.as_ref().map_or(0, |array| array.indices.count());
        let first = array.id.0 + 1;
        self.jobs().range(JobId(first)..JobId(first + u64::from(size))).map(|(_, job)| &**job)
    }

    /// The job that has the program and the dependencies: an element's array, or else the job itself.
    pub(crate) fn array_or_self<'a>(&'a self, job: &'a Job) -> &'a Job {
        job.spec.element.and_then(|element| self.jobs().get(&element.array)).map_or(job, |array| array)
    }

    pub(crate) fn is_held(&self, job: &Job) -> bool {
        let (account, demand) = (&self.accounts()[job.association()], job.demand());
        account.classes.get(&demand).is_some_and(|class| class.held.contains(job.subclass(), job.queue_position()))
            || account.deferral(&demand, job.subclass(), job.queue_position()) == Some(true)
    }

    /// Whether a waiting job is out of the sight of rounds, behind many like it.
    pub(crate) fn is_deferred(&self, job: &Job) -> bool {
        self.accounts()[job.association()].deferral(&job.demand(), job.subclass(), job.queue_position()).is_some()
    }

    pub fn wall_time(&self) -> Time {
        self.to_wall_clock(self.now())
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
