//! The standby's loop: follow the journal, and take over when its leader falls silent.

use std::time::Duration;

use neap_scheduler::Scheduler;
use tokio::time::{Instant, sleep, sleep_until};

use super::requests::{Committed, Failure, Watchers};
use super::{Engine, HEARTBEAT_INTERVAL, TAKEOVER_AFTER};
use crate::agents::Agents;
use crate::gateways::Gateways;
use crate::journal::{Fault, Journal, ReadError, WriteError};
use crate::platform::{Arrival, Platform};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a fault must persist to be believed. Before that, it may be a stale read from a NATS server that is
/// catching up.
const FAULT_CONFIRMATION_TIME: Duration = Duration::from_secs(5);

/// While NATS's disk is full nobody can lead, so every coordinator serves reads and keeps renewing the nodes' leases.
struct ReadOnlyMode {
    problem: String,
    agents: Agents,
    gateways: Gateways,
    watchers: Watchers,
}

impl<P: Platform> Engine<P> {
    /// Returns once this coordinator is the leader.
    pub(super) async fn stand_by(&mut self) -> Result<(Journal, Scheduler), Fault> {
        loop {
            let is_first = self.reached.is_none();
            let (mut journal, mut scheduler) = self.load().await?;
            if self.follow(&mut journal, &mut scheduler, is_first).await {
                return Ok((journal, scheduler));
            }
        }
    }

    async fn load(&mut self) -> Result<(Journal, Scheduler), Fault> {
        let (mut faulty_since, mut has_warned) = (None, false);
        loop {
            let (fault, shortened) = match Journal::load(&self.platform).await {
                Ok((journal, scheduler)) => match &self.reached {
                    Some(reached) if journal.head.history.last_shared(reached).is_none() => {
                        let lost = format!("it no longer has entry {} as this coordinator saw it", reached.sequence);
                        (Fault::RolledBack(lost), Some(journal))
                    }
                    _ => return Ok((journal, scheduler)),
                },
                Err(ReadError::Fault(fault)) => (fault, None),
                Err(unavailable) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{unavailable}; check NATS. Still trying");
                    }
                    faulty_since = None;
                    sleep(POLL_INTERVAL).await;
                    continue;
                }
            };
            if fault.is_certain() || faulty_since.get_or_insert_with(Instant::now).elapsed() >= FAULT_CONFIRMATION_TIME
            {
                let Some(mut journal) = shortened else { return Err(fault) };
                // If this append is overtaken, the journal is longer than it seemed, and the fault was a stale read.
                if !matches!(journal.halt(&self.platform, &fault).await, Err(WriteError::Overtaken)) {
                    return Err(fault);
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns true once it has taken over, and false if the journal must be loaded again.
    async fn follow(&mut self, journal: &mut Journal, scheduler: &mut Scheduler, is_first: bool) -> bool {
        let is_vacant = journal.head.history.terms.back().is_none_or(|term| {
            term.address.is_empty()
                || is_first && term.address == self.settings.address
                || Some(&term.writer) == self.own_writer.as_ref()
        });
        let mut take_over_at = Instant::now() + if is_vacant { Duration::ZERO } else { TAKEOVER_AFTER };
        let (mut read_only, mut announced) = (None, None);
        loop {
            self.reached = journal.head.history.position();
            if Instant::now() >= take_over_at {
                let at = if journal.sequence == 0 { self.platform.wall_clock() } else { scheduler.state().now() };
                match journal.take_over(&self.platform, at, &self.settings.address).await {
                    Ok(()) => {
                        scheduler.advance(at);
                        return true;
                    }
                    Err(WriteError::Overtaken) => {}
                    Err(full @ WriteError::Full(_)) => {
                        read_only.get_or_insert_with(|| self.enter_read_only_mode(&full, journal, scheduler));
                    }
                }
                take_over_at = Instant::now() + HEARTBEAT_INTERVAL;
            }
            self.leadership.send_modify(|leadership| {
                leadership.journal.clone_from(&journal.head.id);
                leadership.tokens = scheduler.state().tokens().clone();
                leadership.login_nodes = scheduler.state().access().login_nodes.clone();
            });
            let leader = journal.head.history.terms.back().map(|term| term.address.clone()).unwrap_or_default();
            if read_only.is_none() && !leader.is_empty() && announced.as_ref() != Some(&leader) {
                tracing::info!("standing by; the leader is at {}", announced.insert(leader.clone()));
            }
            self.serve_briefly(&leader, &mut read_only, journal, scheduler).await;
            match journal.catch_up(&self.platform, scheduler).await {
                Ok(true) => (take_over_at, read_only) = (Instant::now() + TAKEOVER_AFTER, None),
                // The journal has not moved since these reports arrived, so no leader has written their nodes off.
                Ok(false) => {
                    if let Some(ReadOnlyMode { agents, .. }) = &mut read_only {
                        agents.send_commands(&self.platform, Vec::new(), scheduler.state(), &journal.head).await;
                    }
                }
                // The leader has been waiting for NATS too, so it gets the first chance when NATS is back.
                Err(ReadError::Unavailable(_)) => take_over_at = take_over_at.max(Instant::now() + HEARTBEAT_INTERVAL),
                Err(ReadError::Fault(_)) => return false,
            }
        }
    }

    fn enter_read_only_mode(&self, full: &WriteError, journal: &Journal, scheduler: &Scheduler) -> ReadOnlyMode {
        tracing::error!("{full}; running jobs go on, and changes are refused until there is room");
        let agents = Agents::new(&self.settings, scheduler.state(), &journal.head);
        let gateways = Gateways::new(&self.settings, scheduler.state());
        ReadOnlyMode { problem: full.to_string(), agents, gateways, watchers: Watchers::new() }
    }

    async fn serve_briefly(
        &mut self,
        leader: &str,
        read_only: &mut Option<ReadOnlyMode>,
        journal: &Journal,
        scheduler: &mut Scheduler,
    ) {
        let until = Instant::now() + POLL_INTERVAL;
        loop {
            tokio::select! {
                biased;
                () = sleep_until(until) => return,
                Some(request) = self.requests.recv() => match read_only {
                    None => request.fail(Failure::Standby(leader.to_owned())),
                    Some(ReadOnlyMode { problem, .. }) if request.is_change => request.fail(Failure::Full(problem.clone())),
                    Some(ReadOnlyMode { agents, gateways, watchers, .. }) => {
                        let Some(acted) = request.act(scheduler, agents) else { continue };
                        // Nothing changes in this mode, so a subscriber's stream ends at once.
                        let feed = &mut Default::default();
                        acted.answer(&mut Committed { scheduler, agents, gateways, journal, watchers, feed });
                    }
                },
                Some(arrival) = self.arrivals.recv() => {
                    if let (Arrival::Report { subject, body }, Some(ReadOnlyMode { agents, .. })) = (arrival, &mut *read_only) {
                        // The next leader receives the same report again, and acts on it.
                        let _ = agents.validate(&subject, &body, scheduler.state(), &journal.head);
                    }
                }
            }
        }
    }
}
