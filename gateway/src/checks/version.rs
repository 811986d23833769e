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
/// A version that loses this many replicas under clients' requests, before it has answered one, does not work.
const MAX_EARLY_DEATHS: usize = 3;

pub struct Version {
    pub number: u32,
    state: Mutex<State>,
    /// Notified when requests may have no more to wait for.
    probed: Notify,
    has_answered: AtomicBool,
    early_deaths: Mutex<BTreeSet<TaskId>>,
}

struct State {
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
        let state = State { findings: None, awaited_until: Some(now + PATIENCE), probes: 0, next_probe: Some(now) };
        let (probed, has_answered, early_deaths) = Default::default();
        Self { number, state: state.into(), probed, has_answered, early_deaths }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    pub fn note_answer(&self) {
        if !self.has_answered.load(Ordering::Relaxed) {
            self.has_answered.store(true, Ordering::Relaxed);
        }
    }

    pub fn note_death(&self, replica: TaskId) {
        if self.works().is_none() {
            self.early_deaths.lock().expect("a panic ends the process").insert(replica);
        }
    }

    /// Returns `None` until clients' requests have shown it.
    pub fn works(&self) -> Option<bool> {
        let has_answered = self.has_answered.load(Ordering::Relaxed);
        let deaths = self.early_deaths.lock().expect("a panic ends the process").len();
        (has_answered || deaths >= MAX_EARLY_DEATHS).then_some(has_answered)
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
