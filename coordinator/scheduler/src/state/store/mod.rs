//! [`State`] and the only code that can write to it. The fields are private to this folder.
//!
//! Everything durable changes in `apply`, through `bookkeeping`. The three other ways to write are at the end of this
//! file, and nothing that they set needs an event.

mod apply;
mod apply_access;
mod apply_closures;
mod apply_edits;
mod apply_failures;
mod apply_gates;
mod apply_measurements;
mod apply_notices;
mod apply_requeues;
mod apply_serving;
mod apply_tasks;
mod apply_timeline;
mod apply_usage;
mod bookkeeping;
mod names;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use imbl::OrdMap;
use names::Names;
use neap_policy::{BudgetId, Policy};
use neap_protocol::routes::GatewayName;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::units::Time;
pub use snapshot::Snapshot;

use crate::state::{
    Access, Account, AdvanceReservation, Backlog, CallLog, Counters, Failures, Index, Job, Jobs, Launch, LaunchId,
    NodeId, Nodes, Outbox, Receipts, RecentTerms, RequestsInFlight, Reservation, Restoration, RunTimes, Task, Touched,
};

/// What grows with the cluster is in an `Arc` or an `OrdMap`, so that a [`Snapshot`] shares it instead of copying it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The time on the steady clock.
    now: Time,
    /// How many milliseconds the wall clock is ahead of `now`.
    clock_offset: i64,
    policy: Arc<Policy>,
    /// The latest policies that were replaced, oldest first.
    replaced_policies: VecDeque<Arc<Policy>>,
    names: Names,
    /// Who first had each name that a server lists. Unlike `names`, these keep nobody from naming a job.
    listed_names: Names,
    calls: CallLog,
    nodes: Nodes,
    jobs: Jobs,
    terms: RecentTerms,
    /// Live tasks, and each job's latest ended tasks.
    tasks: OrdMap<TaskId, Task>,
    /// The launches whose tasks have not been told to start.
    launches: BTreeMap<LaunchId, Launch>,
    accounts: BTreeMap<Association, Account>,
    /// The GPUs of guaranteed training and minimums, in each bank together with the banks below it.
    quota_used: BTreeMap<String, u64>,
    /// Each user's recent run times.
    run_times: OrdMap<Arc<str>, RunTimes>,
    failures: Failures,
    /// The jobs whose outcome is unknown. They stay in this set after they leave memory.
    in_doubt: BTreeSet<JobId>,
    backlogs: OrdMap<Association, Vec<Backlog>>,
    reservations: BTreeMap<JobId, Reservation>,
    /// The nodes that are to be drained, and when by the wall clock.
    planned_drains: BTreeMap<NodeId, Time>,
    advance_reservations: BTreeMap<String, AdvanceReservation>,
    spent_budgets: BTreeSet<BudgetId>,
    outbox: Outbox,
    receipts: Receipts,
    access: Access,
    /// The backup that is being restored, until the nodes have reported.
    restoration: Option<Restoration>,
    /// Each gateway's URL. A replica drains until every gateway has released it.
    gateways: BTreeMap<GatewayName, String>,
    requests: RequestsInFlight,
    index: Index,
    last: Counters,
    touched: Touched,
}

/// A job to write to. It is copied first if a snapshot has it too.
fn edit_shared(jobs: &mut Jobs, id: JobId) -> &mut Job {
    Arc::make_mut(jobs.get_mut(&id).expect("events name known jobs"))
}

impl State {
    pub fn now(&self) -> Time {
        self.now
    }

    pub(crate) fn clock_offset(&self) -> i64 {
        self.clock_offset
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub(crate) fn replaced_policies(&self) -> &VecDeque<Arc<Policy>> {
        &self.replaced_policies
    }

    pub(crate) fn listed_names(&self) -> &Names {
        &self.listed_names
    }

    pub fn calls(&self) -> &CallLog {
        &self.calls
    }

    pub(crate) fn names(&self) -> &Names {
        &self.names
    }

    pub(crate) fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub(crate) fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub(crate) fn tasks(&self) -> &OrdMap<TaskId, Task> {
        &self.tasks
    }

    pub(crate) fn launches(&self) -> &BTreeMap<LaunchId, Launch> {
        &self.launches
    }

    pub(crate) fn accounts(&self) -> &BTreeMap<Association, Account> {
        &self.accounts
    }

    pub(crate) fn quota_usage(&self) -> &BTreeMap<String, u64> {
        &self.quota_used
    }

    pub(crate) fn run_times(&self) -> &OrdMap<Arc<str>, RunTimes> {
        &self.run_times
    }

    pub(crate) fn failures(&self) -> &Failures {
        &self.failures
    }

    pub(crate) fn is_in_doubt(&self, job: JobId) -> bool {
        self.in_doubt.contains(&job)
    }

    pub(crate) fn backlogs(&self) -> &OrdMap<Association, Vec<Backlog>> {
        &self.backlogs
    }

    pub(crate) fn reservations(&self) -> &BTreeMap<JobId, Reservation> {
        &self.reservations
    }

    pub(crate) fn planned_drains(&self) -> &BTreeMap<NodeId, Time> {
        &self.planned_drains
    }

    pub(crate) fn advance_reservations(&self) -> &BTreeMap<String, AdvanceReservation> {
        &self.advance_reservations
    }

    pub(crate) fn spent_budgets(&self) -> &BTreeSet<BudgetId> {
        &self.spent_budgets
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub(crate) fn receipts(&self) -> &Receipts {
        &self.receipts
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub(crate) fn restoration(&self) -> Option<Restoration> {
        self.restoration
    }

    pub fn gateways(&self) -> &BTreeMap<GatewayName, String> {
        &self.gateways
    }

    pub(crate) fn requests(&self) -> &RequestsInFlight {
        &self.requests
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    pub(crate) fn last_ids(&self) -> &Counters {
        &self.last
    }

    pub(crate) fn touched(&self) -> &Touched {
        &self.touched
    }
}

impl State {
    /// Moves the clock forward, never back. Each journal entry stores the time of its events.
    pub(crate) fn advance_clock(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    pub(crate) fn set_requests_in_flight(&mut self, by_replica: BTreeMap<TaskId, u32>) {
        self.requests.0 = by_replica;
    }

    /// The lists of what needs another look, for a stage to take from or add to. They are not stored.
    pub(crate) fn touched_mut(&mut self) -> &mut Touched {
        &mut self.touched
    }
}
