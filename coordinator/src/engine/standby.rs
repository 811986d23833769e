//! The standby's loop: follow the journal, and take over when its leader falls silent.

use std::time::Duration;

use neap_scheduler::Scheduler;
use tokio::time::{Instant, sleep, sleep_until};

use super::requests::{Failure, Stored, Watchers};
use super::{BEAT, Engine, TAKEOVER_AFTER};
use crate::fleet::Fleet;
use crate::gateways::Gateways;
use crate::journal::{Fault, Interruption, Journal, ReadError};
use crate::platform::{Arrival, Platform};

const POLL: Duration = Duration::from_millis(200);
/// How long a fault must persist to be believed. Before that, it may be a stale read from a NATS server that is
/// catching up.
const DOUBT: Duration = Duration::from_secs(5);

/// While NATS's disk is full nobody can lead, so every coordinator serves reads and keeps renewing the nodes' leases.
struct Caretaking {
    problem: String,
    fleet: Fleet,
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
        let (mut doubted_since, mut has_warned) = (None, false);
        loop {
            let (fault, shortened) = match Journal::load(&self.platform).await {
                Ok((journal, scheduler)) => match &self.reached {
                    Some(reached) if journal.head.lineage.reach(reached).is_none() => {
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
                    doubted_since = None;
                    sleep(POLL).await;
                    continue;
                }
            };
            if fault.is_certain() || doubted_since.get_or_insert_with(Instant::now).elapsed() >= DOUBT {
                let Some(mut journal) = shortened else { return Err(fault) };
                // If this append is overtaken, the journal is longer than it seemed, and the fault was a stale read.
                if !matches!(journal.halt(&self.platform, &fault).await, Err(Interruption::Overtaken)) {
                    return Err(fault);
                }
            }
            sleep(POLL).await;
        }
    }

    /// Returns true once it has taken over, and false if the journal must be loaded again.
    async fn follow(&mut self, journal: &mut Journal, scheduler: &mut Scheduler, is_first: bool) -> bool {
        let is_vacant = journal.head.lineage.terms.back().is_none_or(|term| {
            term.seat.is_empty()
                || is_first && term.seat == self.settings.seat
                || Some(&term.writer) == self.own_writer.as_ref()
        });
        let mut take_over_at = Instant::now() + if is_vacant { Duration::ZERO } else { TAKEOVER_AFTER };
        let (mut caretaking, mut announced) = (None, None);
        loop {
            self.reached = journal.head.lineage.position();
            if Instant::now() >= take_over_at {
                let at = if journal.sequence == 0 { self.platform.wall_clock() } else { scheduler.state().now() };
                match journal.take_over(&self.platform, at, &self.settings.seat).await {
                    Ok(()) => {
                        scheduler.advance(at);
                        return true;
                    }
                    Err(Interruption::Overtaken) => {}
                    Err(full @ Interruption::Full(_)) => {
                        caretaking.get_or_insert_with(|| self.begin_caretaking(&full, journal, scheduler));
                    }
                }
                take_over_at = Instant::now() + BEAT;
            }
            self.standing.send_modify(|standing| {
                standing.journal.clone_from(&journal.head.id);
                standing.tokens = scheduler.state().tokens().clone();
            });
            let leader = journal.head.lineage.terms.back().map(|term| term.seat.clone()).unwrap_or_default();
            if caretaking.is_none() && !leader.is_empty() && announced.as_ref() != Some(&leader) {
                tracing::info!("standing by; the leader is at {}", announced.insert(leader.clone()));
            }
            self.serve_briefly(&leader, &mut caretaking, journal, scheduler).await;
            match journal.catch_up(&self.platform, scheduler).await {
                Ok(true) => (take_over_at, caretaking) = (Instant::now() + TAKEOVER_AFTER, None),
                // The journal has not moved since these reports arrived, so no leader has written their nodes off.
                Ok(false) => {
                    if let Some(Caretaking { fleet, .. }) = &mut caretaking {
                        fleet.send_lists(&self.platform, Vec::new(), scheduler.state(), &journal.head).await;
                    }
                }
                // The leader has been waiting for NATS too, so it gets the first chance when NATS is back.
                Err(ReadError::Unavailable(_)) => take_over_at = take_over_at.max(Instant::now() + BEAT),
                Err(ReadError::Fault(_)) => return false,
            }
        }
    }

    fn begin_caretaking(&self, full: &Interruption, journal: &Journal, scheduler: &Scheduler) -> Caretaking {
        tracing::error!("{full}; running jobs go on, and changes are refused until there is room");
        let fleet = Fleet::new(&self.settings, scheduler.state(), &journal.head);
        let gateways = Gateways::new(&self.settings, scheduler.state());
        Caretaking { problem: full.to_string(), fleet, gateways, watchers: Watchers::new() }
    }

    async fn serve_briefly(
        &mut self,
        leader: &str,
        caretaking: &mut Option<Caretaking>,
        journal: &Journal,
        scheduler: &mut Scheduler,
    ) {
        let until = Instant::now() + POLL;
        loop {
            tokio::select! {
                biased;
                () = sleep_until(until) => return,
                Some(request) = self.requests.recv() => match caretaking {
                    None => request.fail(Failure::Standby(leader.to_owned())),
                    Some(Caretaking { problem, .. }) if request.is_change => request.fail(Failure::Full(problem.clone())),
                    Some(Caretaking { fleet, gateways, watchers, .. }) => {
                        let Some(acted) = request.act(scheduler, fleet) else { continue };
                        // Nothing changes in this mode, so a subscriber's stream ends at once.
                        let feed = &mut Default::default();
                        acted.answer(&mut Stored { scheduler, fleet, gateways, journal, watchers, feed });
                    }
                },
                Some(arrival) = self.arrivals.recv() => {
                    if let (Arrival::Report { subject, body }, Some(Caretaking { fleet, .. })) = (arrival, &mut *caretaking) {
                        // The next leader receives the same report again, and acts on it.
                        let _ = fleet.hear(&subject, &body, scheduler.state(), &journal.head);
                    }
                }
            }
        }
    }
}
