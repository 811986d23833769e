//! What is known of one version of a model. Its replicas run the same server, so one probe speaks for all.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use neap_spec::ids::TaskId;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::probe::Findings;
use crate::openai::{Ability, Kind};

/// How long requests wait for a replica's first probe. Without findings, their replies cannot be continued.
const PATIENCE: Duration = Duration::from_secs(10);
/// A probe may fail through its replica's fault, so this many are tried in turn while requests wait.
const MAX_AWAITED_PROBES: u32 = 5;
/// After this long, another replica is probed too, since the first may hang. For the probes that nothing waits for, the
/// time doubles with each, since a probe may be what kills the replicas.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const MAX_DOUBLINGS: u32 = 10;
/// A version that has answered no client does not work once it has failed this many requests, or lost this many
/// replicas to more than one. A single request may be able to kill any version.
const MAX_EARLY_FAILURES: u32 = 8;
const MAX_EARLY_DEATHS: usize = 3;

pub struct Version {
    pub number: u32,
    state: Mutex<State>,
    /// Notified when requests may have no more to wait for.
    probed: Notify,
    has_answered: AtomicBool,
}

#[derive(Default)]
struct State {
    early_failures: u32,
    early_deaths: BTreeSet<TaskId>,
    findings: Option<Arc<Findings>>,
    /// The replicas for whose first probes requests wait.
    awaited: BTreeSet<TaskId>,
    /// Set by the first request to wait, so that an outage before it uses up none of the time.
    awaited_until: Option<Instant>,
    awaited_probes: u32,
    probes: u32,
    last_probe: Option<Instant>,
    /// Whether the last probe to begin has no outcome yet.
    is_probing: bool,
}

impl State {
    fn is_settled(&self) -> bool {
        self.findings.as_ref().is_some_and(|found| found.problem.is_none())
    }

    fn await_probe_of(&mut self, replica: TaskId) {
        self.awaited.insert(replica);
        self.awaited_until = None;
    }

    fn is_awaited(&self) -> bool {
        !self.awaited.is_empty() && self.awaited_until.is_none_or(|until| Instant::now() < until)
    }

    fn may_await(&self) -> bool {
        !self.is_settled() && self.awaited_probes < MAX_AWAITED_PROBES
    }
}

impl Version {
    pub fn new(number: u32) -> Self {
        Self { number, state: Mutex::default(), probed: Notify::new(), has_answered: false.into() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    pub fn note_answer(&self) {
        if !self.has_answered() {
            self.has_answered.store(true, Ordering::Relaxed);
        }
    }

    /// `is_first` if no replica has failed this request before.
    pub fn note_failure(&self, is_first: bool, dead: Option<TaskId>) {
        if self.works().is_none() {
            let mut state = self.state();
            state.early_failures += u32::from(is_first);
            state.early_deaths.extend(dead);
        }
    }

    /// Returns `None` until clients' requests have shown it.
    pub fn works(&self) -> Option<bool> {
        if self.has_answered() {
            return Some(true);
        }
        let State { early_failures, early_deaths, .. } = &*self.state();
        let has_died = *early_failures > 1 && early_deaths.len() >= MAX_EARLY_DEATHS;
        (has_died || *early_failures >= MAX_EARLY_FAILURES).then_some(false)
    }

    /// Whether a probe has had no problem, so that none is needed again.
    pub(super) fn is_settled(&self) -> bool {
        self.state().is_settled()
    }

    /// Whether it has passed a probe.
    pub fn is_sound(&self) -> bool {
        self.findings().is_some_and(|found| found.test.is_some() && found.problem.is_none())
    }

    /// Returns `None` until a probe has shown it, and for a server that generates no text.
    pub fn can_continue(&self) -> Option<bool> {
        self.findings().filter(|found| found.problem.is_none())?.can_continue()
    }

    pub(super) fn findings(&self) -> Option<Arc<Findings>> {
        self.state().findings.clone()
    }

    pub fn ability(&self, kind: Kind) -> Option<Ability> {
        self.state().findings.as_ref()?.ability(kind)
    }

    /// Whether requests should wait for a probe.
    pub fn is_awaited(&self) -> bool {
        self.state().is_awaited()
    }

    pub async fn await_probe(&self) {
        loop {
            let probed = self.probed.notified();
            let until = match &mut *self.state() {
                state if state.is_awaited() => *state.awaited_until.get_or_insert_with(|| Instant::now() + PATIENCE),
                _ => return,
            };
            _ = timeout_at(until, probed).await;
        }
    }

    /// Makes requests wait for a new replica's probe, if they need one.
    pub fn await_probe_of(&self, replica: TaskId) {
        let mut state = self.state();
        if state.may_await() {
            state.await_probe_of(replica);
        }
    }

    /// Records that a replica has been probed, or will not be.
    pub fn stop_awaiting(&self, replica: TaskId) {
        if self.state().awaited.remove(&replica) {
            self.probed.notify_waiters();
        }
    }

    /// Returns whether the replica should be probed now. `is_first` if it never has been.
    pub(super) fn claim_probe(&self, replica: TaskId, is_first: bool) -> bool {
        let (mut state, now) = (self.state(), Instant::now());
        let is_awaited = is_first && state.may_await();
        let pause = match is_awaited {
            true => FIRST_RETRY * state.is_probing.into(),
            false => FIRST_RETRY * 2u32.pow(state.probes.saturating_sub(1).min(MAX_DOUBLINGS)),
        };
        if state.is_settled() || state.last_probe.is_some_and(|last| now < last + pause) {
            return false;
        }
        if is_awaited {
            state.await_probe_of(replica);
            state.awaited_probes += 1;
        }
        (state.probes, state.last_probe, state.is_probing) = (state.probes + 1, Some(now), true);
        true
    }

    pub(super) fn note_probed(&self, replica: TaskId, findings: Findings) -> Arc<Findings> {
        let (mut state, findings) = (self.state(), Arc::new(findings));
        if !state.is_settled() {
            (state.findings, state.is_probing) = (Some(findings.clone()), false);
        }
        let may_await = state.may_await();
        state.awaited.retain(|&other| may_await && (other != replica || findings.was_unreached()));
        self.probed.notify_waiters();
        findings
    }
}
