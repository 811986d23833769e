//! The facade. Each method hands its input to the function of a stage, where it is documented.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use neap_policy::Policy;
use neap_protocol::api::{
    DryRun, Effect, Explanation, Forecast, JobRow, ReservationRequest, ReservedName, SharedRequest, StepEnd,
    StepRequest, Update,
};
use neap_protocol::routes::{GatewayName, UsageBatch};
use neap_protocol::token::TokenHash;
use neap_protocol::wire::{AgentId, TaskReport};
use neap_spec::hardware::Hardware;
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::request::{JobRequest, RangeRequest};
use neap_spec::states::JobState;
use neap_spec::units::Time;

use crate::admission::{self, Leeway};
use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::reports::{self, Cooldowns, Meters, QuietModels, Readings};
use crate::round::{self, Context};
use crate::state::{AuditEvent, Event, LoginNode, NodeId, Snapshot, State, Token};
use crate::{check, requests, view};

/// A smaller drift between the two clocks is not worth an event.
const CLOCK_TOLERANCE_MS: u64 = 500;

#[derive(Clone, Default)]
pub struct Scheduler {
    decider: Decider,
    context: Context,
    cooldowns: Cooldowns,
    quiet_models: QuietModels,
    meters: Meters,
}

/// Everything that has happened since the last [`Scheduler::take_changes`].
pub struct Changes {
    pub events: Vec<Event>,
    /// The nodes whose standing commands have changed.
    pub nodes: Vec<NodeName>,
    pub jobs: BTreeSet<JobId>,
}

/// Time, rounds and recovery.
impl Scheduler {
    pub fn from_snapshot(snapshot: Snapshot) -> Self {
        Self { decider: Decider::new(State::from_snapshot(snapshot)), ..Self::default() }
    }

    pub fn state(&self) -> &State {
        self.decider.state()
    }

    /// Shifts the ports given to tasks, so that clusters which share a host seldom choose the same ones.
    pub fn set_port_offset(&mut self, offset: u16) {
        self.context.port_offset = offset;
    }

    /// Sets the time of the events that follow. Timers run on this clock, so it must not jump. It never goes back.
    pub fn advance(&mut self, now: Time) {
        self.decider.advance_clock(now);
    }

    /// Records the wall clock. It dates usage and planned drains, and runs no timer, so it may jump either way.
    pub fn read_wall_clock(&mut self, wall: Time) {
        if wall.0.abs_diff(self.state().wall_time().0) > CLOCK_TOLERANCE_MS {
            self.decider.emit(Event::ClockSet { offset: wall.0.wrapping_sub(self.state().now().0).cast_signed() });
        }
    }

    /// Applies events from the journal.
    pub fn replay(&mut self, at: Time, events: &[Event]) {
        self.advance(at);
        self.decider.replay(events);
    }

    /// When a round is next due if no input comes first.
    pub fn next_wake(&self) -> Option<Time> {
        self.decider.next_wake()
    }

    /// Whether anything has happened, or any deadline has come, since changes were last taken.
    pub fn is_round_due(&self) -> bool {
        !self.decider.events().is_empty() || self.next_wake().is_some_and(|time| time <= self.state().now())
    }

    pub fn round(&mut self) {
        round::run(&mut self.decider, &mut self.context);
    }

    pub fn take_changes(&mut self) -> Changes {
        let touched = self.decider.touched_mut();
        let (nodes, jobs) = (std::mem::take(&mut touched.nodes), std::mem::take(&mut touched.jobs));
        let nodes = nodes.into_iter().map(|node| self.state().nodes()[node].name.clone()).collect();
        Changes { events: self.decider.take_events(), nodes, jobs }
    }
}

/// Requests about jobs. A [`JobId`] given to these must come from [`State::find_job`].
impl Scheduler {
    pub fn submit(&mut self, user: &str, request: JobRequest) -> Result<JobId, Refusal> {
        self.submit_after(user, request, &BTreeMap::new())
    }

    pub fn submit_after(
        &mut self,
        user: &str,
        request: JobRequest,
        archived: &BTreeMap<JobId, JobState>,
    ) -> Result<JobId, Refusal> {
        requests::submit_after(&mut self.decider, user, request, archived)
    }

    pub fn cancel(&mut self, job: JobId) -> Result<(), Refusal> {
        requests::cancel(&mut self.decider, job)
    }

    pub fn cancel_as(&mut self, job: JobId, user: &str) -> Result<(), Refusal> {
        requests::cancel_as(&mut self.decider, job, user)
    }

    pub fn pause(&mut self, job: JobId) -> Result<(), Refusal> {
        requests::pause(&mut self.decider, job)
    }

    pub fn pause_later(&mut self, job: JobId) -> Result<(), Refusal> {
        requests::pause_later(&mut self.decider, job)
    }

    pub fn requeue(&mut self, job: JobId, is_paused: bool) -> Result<(), Refusal> {
        requests::requeue(&mut self.decider, job, is_paused)
    }

    pub fn resume(&mut self, job: JobId) -> Result<(), Refusal> {
        requests::resume(&mut self.decider, job)
    }

    pub fn expedite(&mut self, job: JobId, is_wanted: bool) -> Result<(), Refusal> {
        requests::expedite(&mut self.decider, job, is_wanted)
    }

    pub fn scale(&mut self, id: JobId, asked: RangeRequest) -> Result<(), Refusal> {
        admission::scale(&mut self.decider, &mut self.context.replacing, id, asked)
    }

    pub fn amend(&mut self, id: JobId, asked: &Update, leeway: Leeway) -> Result<(), Refusal> {
        self.amend_after(id, asked, leeway, &BTreeMap::new())
    }

    pub fn amend_after(
        &mut self,
        id: JobId,
        asked: &Update,
        leeway: Leeway,
        archived: &BTreeMap<JobId, JobState>,
    ) -> Result<(), Refusal> {
        admission::amend(&mut self.decider, &self.context.holds.reserved_limits, id, asked, leeway, archived)
    }

    pub fn update(&mut self, job: JobId, asked: &Update) -> Result<(), Refusal> {
        admission::update(&mut self.decider, &mut self.context.replacing, job, asked)
    }

    pub fn abort_update(&mut self, job: JobId) -> Result<(), Refusal> {
        admission::abort_update(&mut self.decider, job)
    }

    pub fn start_step(
        &mut self,
        job: JobId,
        attempt: u32,
        request: &StepRequest,
        nodes: Vec<NodeName>,
    ) -> Result<u32, Refusal> {
        requests::start_step(&mut self.decider, job, attempt, request, nodes)
    }

    pub fn end_step(&mut self, job: JobId, step: u32, end: StepEnd) {
        requests::end_step(&mut self.decider, job, step, end);
    }

    /// Runs `action`, unless the caller's idempotency key has run it before. `request` is a checksum of the request.
    pub fn once(
        &mut self,
        caller: &str,
        key: &str,
        request: u32,
        action: impl FnOnce(&mut Self) -> Result<JobId, Refusal>,
    ) -> Result<JobId, Refusal> {
        if let Some(job) = requests::earlier_result(self.state(), caller, key, request)? {
            return Ok(job);
        }
        action(self).inspect(|&job| requests::record_result(&mut self.decider, caller, key, request, job))
    }
}

/// Requests about the cluster.
impl Scheduler {
    pub fn set_drained(&mut self, target: &str, drained: bool, reason: Option<String>) -> Result<NodeId, Refusal> {
        requests::set_drained(&mut self.decider, target, drained, reason)
    }

    pub fn plan_drain(&mut self, name: &str, at: Time, reason: Option<String>) -> Result<NodeId, Refusal> {
        requests::plan_drain(&mut self.decider, name, at, reason)
    }

    pub fn reserve(&mut self, name: &str, asked: ReservationRequest) -> Result<(), Refusal> {
        requests::reserve(&mut self.decider, name, asked)
    }

    pub fn remove_reservation(&mut self, name: &str) -> Result<(), Refusal> {
        requests::remove_reservation(&mut self.decider, name)
    }

    pub fn settle_notices(&mut self, numbers: Vec<u64>, failure: Option<&str>) {
        requests::settle_notices(&mut self.decider, numbers, failure);
    }

    pub fn remove_node(&mut self, name: &str, is_silent: bool, force: bool) -> Result<(), Refusal> {
        requests::remove_node(&mut self.decider, &mut self.context, name, is_silent, force)
    }

    pub fn set_policy(&mut self, policy: Policy) {
        requests::set_policy(&mut self.decider, &mut self.context.candidates.fair_shares, policy);
    }

    pub fn replace_policy(&mut self, policy: Policy) {
        requests::replace_policy(&mut self.decider, &mut self.context.candidates.fair_shares, policy);
    }

    pub fn release_name(&mut self, name: &str, may_release: impl Fn(&str) -> bool) -> Result<ReservedName, Refusal> {
        requests::release_name(&mut self.decider, name, may_release)
    }

    pub fn create_token(&mut self, hash: TokenHash, token: Token) -> Result<(), Refusal> {
        requests::create_token(&mut self.decider, hash, token)
    }

    pub fn revoke_token(&mut self, hash: TokenHash) -> usize {
        requests::revoke_token(&mut self.decider, hash)
    }

    pub fn add_login_node(&mut self, name: NodeName, node: LoginNode) -> Result<(), Refusal> {
        requests::add_login_node(&mut self.decider, name, node)
    }

    pub fn remove_login_node(&mut self, name: NodeName) -> Result<usize, Refusal> {
        requests::remove_login_node(&mut self.decider, name)
    }

    pub fn issue_key(&mut self, key: String) {
        requests::issue_key(&mut self.decider, key);
    }

    pub fn revoke_key(&mut self, key: String) {
        requests::revoke_key(&mut self.decider, key);
    }

    pub fn record(&mut self, event: AuditEvent) {
        self.decider.record(event);
    }

    pub fn retire(&mut self, jobs: Vec<JobId>) {
        requests::retire(&mut self.decider, jobs);
    }

    pub fn retire_audit_events(&mut self, through: u64) {
        requests::retire_audit_events(&mut self.decider, through);
    }

    pub fn begin_restore(&mut self, era: u64, sequence: u64, wall: Time) {
        requests::begin_restore(&mut self.decider, era, sequence, wall);
    }

    pub fn settle_restore(&mut self, is_current: bool) {
        requests::settle_restore(&mut self.decider, is_current);
    }
}

/// Reports from agents and gateways.
impl Scheduler {
    pub fn node_reported(
        &mut self,
        name: &NodeName,
        agent: &AgentId,
        hardware: &Hardware,
        unfit: Option<&str>,
        tasks: &[TaskReport],
    ) -> Vec<TaskId> {
        reports::node_reported(&mut self.decider, name, agent, hardware, unfit, tasks)
    }

    pub fn tasks_reported(&mut self, name: &NodeName, tasks: &[TaskReport]) {
        reports::tasks_reported(&mut self.decider, name, tasks);
    }

    pub fn node_measured(&mut self, name: &NodeName, readings: &Readings, idle_after: Duration) {
        reports::node_measured(&mut self.decider, &mut self.meters, name, readings, idle_after);
    }

    pub fn record_measurements(&mut self) {
        reports::record_measurements(&mut self.decider, &mut self.meters);
    }

    pub fn set_silent(&mut self, name: &NodeName) {
        reports::set_silent(&mut self.decider, name);
    }

    pub fn set_absent(&mut self, name: &NodeName, absent: bool) {
        reports::set_absent(&mut self.decider, name, absent);
    }

    pub fn write_off_silent(&mut self, name: &NodeName, silence: Duration) {
        reports::write_off_silent(&mut self.decider, &mut self.context, name, silence);
    }

    pub fn gateway_seen(&mut self, gateway: &GatewayName, url: &str) {
        reports::gateway_seen(&mut self.decider, gateway, url);
    }

    pub fn gateway_gone(&mut self, gateway: &GatewayName) {
        reports::gateway_gone(&mut self.decider, gateway);
    }

    pub fn replica_failing(&mut self, task: TaskId, problem: &str) {
        reports::replica_failing(&mut self.decider, task, problem);
    }

    pub fn pass_trials(&mut self, has_passed: impl Fn(TaskId) -> bool) {
        reports::pass_trials(&mut self.decider, has_passed);
    }

    pub fn ability_found(&mut self, job: JobId, version: u32, can_continue: bool) {
        reports::ability_found(&mut self.decider, job, version, can_continue);
    }

    pub fn end_probation(&mut self, job: JobId, version: u32, works: bool) {
        reports::end_probation(&mut self.decider, job, version, works);
    }

    pub fn names_listed(&mut self, job: JobId, names: &BTreeSet<String>) {
        reports::names_listed(&mut self.decider, job, names);
    }

    pub fn calls_counted(&mut self, run: &str, batch: &UsageBatch) {
        reports::calls_counted(&mut self.decider, run, batch);
    }

    pub fn end_drains(&mut self, is_released: impl Fn(TaskId) -> bool) {
        reports::end_drains(&mut self.decider, is_released);
    }

    pub fn note_load(&mut self, jobs: &BTreeMap<JobId, u32>, replicas: BTreeMap<TaskId, u32>, is_complete: bool) {
        reports::load_reported(
            &mut self.decider,
            &mut self.context.replacing,
            &mut self.cooldowns,
            jobs,
            replicas,
            is_complete,
        );
        reports::note_demand(&mut self.decider, &mut self.quiet_models, jobs, is_complete);
    }
}

/// Questions that need the round's caches. The dry runs consume a copy, so that the real scheduler can go on meanwhile.
impl Scheduler {
    pub fn explain(&self, id: JobId) -> Explanation {
        view::explain(self.state(), &self.context, id)
    }

    pub fn job_rows(&self, listing: &view::Listing, most: usize) -> Vec<(Arc<SharedRequest>, JobRow)> {
        view::job_rows(self.state(), &self.context.candidates.fair_shares, listing, most)
    }

    pub fn forecast(&self, id: JobId, asked: &Update) -> Result<Forecast, Refusal> {
        admission::forecast_update(self.state(), &self.context.candidates.heads, id, asked)
    }

    pub fn try_submission(
        mut self,
        user: &str,
        request: JobRequest,
        archived: &BTreeMap<JobId, JobState>,
    ) -> Result<DryRun, Refusal> {
        requests::try_submission(&mut self.decider, &mut self.context, user, request, archived)
    }

    pub fn try_policy(mut self, policy: Policy) -> Vec<Effect> {
        requests::try_policy(&mut self.decider, &mut self.context, policy)
    }

    pub fn check(&self) -> Result<(), String> {
        check::check_all(self.state(), &self.context)
    }
}
