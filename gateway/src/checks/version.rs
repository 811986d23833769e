//! What is known of one version of a model. Its replicas run the same server, so one probe speaks for all.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use neap_spec::ids::TaskId;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::probe::Findings;

/// How long requests wait for the first probe. Without its findings, their replies cannot be continued.
const PATIENCE: Duration = Duration::from_secs(10);
/// After this long, another replica is probed too, since the first may hang. The time doubles with each probe, which
/// may be what kills the replicas.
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

struct State {
    early_failures: u32,
    early_deaths: BTreeSet<TaskId>,
    findings: Option<Arc<Findings>>,
    /// Requests wait for findings until then.
    awaited_until: Option<Instant>,
    probes: u32,
    /// `None` once a probe has had no problem.
    next_probe: Option<Instant>,
}

impl Version {
    pub fn new(number: u32) -> Self {
        let now = Instant::now();
        let state = State {
            early_failures: 0,
            early_deaths: BTreeSet::new(),
            findings: None,
            awaited_until: Some(now + PATIENCE),
            probes: 0,
            next_probe: Some(now),
        };
        Self { number, state: state.into(), probed: Notify::new(), has_answered: false.into() }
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

    pub async fn await_findings(&self) -> Option<Arc<Findings>> {
        loop {
            let probed = self.probed.notified();
            let until = self.state().awaited_until.filter(|&until| Instant::now() < until);
            let Some(until) = until else { return self.findings() };
            _ = timeout_at(until, probed).await;
        }
    }

    /// Returns whether the caller should probe its replica now.
    pub(super) fn claim_probe(&self) -> bool {
        let (mut state, now) = (self.state(), Instant::now());
        if state.next_probe.is_none_or(|at| now < at) {
            return false;
        }
        if state.probes == 0 {
            state.awaited_until = Some(now + PATIENCE);
        }
        state.next_probe = Some(now + FIRST_RETRY * 2u32.pow(state.probes.min(MAX_DOUBLINGS)));
        state.probes += 1;
        true
    }

    pub(super) fn note_probed(&self, findings: Findings) -> Arc<Findings> {
        let (state, findings) = (&mut *self.state(), Arc::new(findings));
        if state.next_probe.is_some() {
            state.next_probe.take_if(|_| findings.problem.is_none());
            state.findings = Some(findings.clone());
            // A replica that died in the probe says nothing of the others, so the next probe is worth the wait.
            state.awaited_until.take_if(|_| !findings.was_cut_short() || state.probes > 1);
            self.probed.notify_waiters();
        }
        findings
    }

    /// Records that a replica lists no model to probe.
    pub(super) fn note_unprobed(&self) {
        let state = &mut *self.state();
        if state.awaited_until.take_if(|_| state.probes == 0).is_some() {
            self.probed.notify_waiters();
        }
    }
}
