//! The leader's loop: take a batch of inputs, run a round, append to the journal, and only then act and reply.

use std::time::Duration;

use bytes::Bytes;
use neap_protocol::wire::subject;
use neap_scheduler::Scheduler;
use neap_spec::units::Time;
use tokio::time::{Instant, sleep_until};

use super::feed::Feed;
use super::meters::Meters;
use super::requests::{Acted, Failure, Request, Stored, Watchers};
use super::{BEAT, Engine, LARGEST_BATCH, TAKEOVER_AFTER};
use crate::fleet::Fleet;
use crate::gateways::Gateways;
use crate::journal::{Fault, Interruption, Journal};
use crate::platform::{Arrival, Platform};

/// A new leader decides nothing until every node has reported or this time has passed, since a report may reveal that
/// the journal was rolled back.
const ROLL_CALL: Duration = Duration::from_secs(1);
/// Commands are sent only after an append, which proves leadership. When some are due, the heartbeat comes this early.
const EARLY_BEAT: Duration = Duration::from_millis(50);

struct Leading {
    journal: Journal,
    scheduler: Scheduler,
    fleet: Fleet,
    gateways: Gateways,
    watchers: Watchers,
    feed: Feed,
    /// When the term began, on this process's clock and on the scheduler's. The latter continues from the journal's
    /// last entry, so it never jumps.
    began: (Instant, Time),
    is_calling_the_roll: bool,
    /// When the last append was sent.
    appended_at: Instant,
    next_tick: Instant,
}

enum End {
    Interrupted(Interruption),
    Suspected(Fault),
}

impl<P: Platform> Engine<P> {
    /// Leads until leadership is lost, and then returns `Ok`.
    pub(super) async fn lead(&mut self, journal: Journal, mut scheduler: Scheduler) -> Result<(), Fault> {
        let (id, now) = (&journal.head.id, Instant::now());
        tracing::info!("leading; journal {id} is at entry {}", journal.sequence);
        scheduler.set_port_offset(id.get(..4).and_then(|hex| u16::from_str_radix(hex, 16).ok()).unwrap_or(0));
        self.own_writer = journal.head.lineage.position().map(|position| position.writer);
        let mut term = Leading {
            fleet: Fleet::new(&self.settings, scheduler.state(), &journal.head),
            gateways: Gateways::new(&self.settings, scheduler.state()),
            watchers: Watchers::new(),
            feed: Feed::default(),
            began: (now, scheduler.state().now()),
            is_calling_the_roll: true,
            // Another coordinator may have taken over since, so the first step appends a heartbeat.
            appended_at: now - BEAT,
            next_tick: now,
            journal,
            scheduler,
        };
        // Ask for reports now, instead of waiting for the agents' next heartbeats.
        self.platform.publish(subject::ROLL_CALL.into(), Bytes::new()).await;
        let (mut arrivals, mut requests) = (Vec::new(), Vec::new());
        let end = loop {
            if let Err(end) = self.turn(&mut term, arrivals, requests).await {
                break end;
            }
            (arrivals, requests) = self.next_batch(&term).await;
        };
        self.standing.send_modify(|standing| standing.leads_until = None);
        self.reached = term.journal.head.lineage.position();
        let interruption = match end {
            End::Interrupted(interruption) => interruption,
            // A node may be ahead of the journal only because another coordinator leads. In that case this append
            // fails.
            End::Suspected(fault) => match term.journal.halt(&self.platform, &fault).await {
                Ok(()) => return Err(fault),
                Err(interruption) => interruption,
            },
        };
        tracing::warn!("no longer leading: {interruption}");
        Ok(())
    }

    async fn next_batch(&mut self, term: &Leading) -> (Vec<Arrival>, Vec<Request>) {
        let (mut arrivals, mut requests) = (Vec::new(), Vec::new());
        tokio::select! {
            biased;
            Some(arrival) = self.arrivals.recv() => arrivals.push(arrival),
            Some(request) = self.requests.recv(), if !term.is_calling_the_roll => requests.push(request),
            () = sleep_until(term.next_turn()) => {}
        }
        arrivals.extend(std::iter::from_fn(|| self.arrivals.try_recv().ok()).take(LARGEST_BATCH));
        if !term.is_calling_the_roll {
            requests.extend(std::iter::from_fn(|| self.requests.try_recv().ok()).take(LARGEST_BATCH));
        }
        (arrivals, requests)
    }

    async fn turn(&mut self, term: &mut Leading, arrivals: Vec<Arrival>, requests: Vec<Request>) -> Result<(), End> {
        let now = Instant::now();
        term.scheduler.advance(term.began.1 + (now - term.began.0));
        term.scheduler.read_wall_clock(self.platform.wall_clock());
        // After a stall or a reconnection, this coordinator may have missed reports, so the nodes' silence starts
        // again.
        if now - term.appended_at > TAKEOVER_AFTER || arrivals.iter().any(|each| matches!(each, Arrival::Connected)) {
            term.fleet.listen_afresh();
            term.gateways.listen_afresh();
            self.platform.publish(subject::ROLL_CALL.into(), Bytes::new()).await;
        }
        for arrival in &arrivals {
            let (scheduler, head) = (&mut term.scheduler, &term.journal.head);
            match arrival {
                Arrival::Report { subject, body } => {
                    term.fleet.receive(subject, body, scheduler, head).map_err(End::Suspected)?
                }
                Arrival::GatewayReport { subject, body } => term.gateways.receive(subject, body, scheduler, &head.id),
                Arrival::Connected => {}
            }
        }
        if now >= term.next_tick {
            term.next_tick = now + BEAT;
            if arrivals.len() < LARGEST_BATCH {
                term.fleet.judge_silence(&mut term.scheduler);
                term.gateways.judge_silence(&mut term.scheduler);
            }
        }
        term.gateways.sum_up(&mut term.scheduler);
        let acted: Vec<Acted> =
            requests.into_iter().filter_map(|each| each.act(&mut term.scheduler, &term.fleet)).collect();
        term.decide(&self.handle.meters);
        if let Err(interruption) = self.commit(term).await {
            let failure = match interruption {
                Interruption::Full(_) => Failure::Full(interruption.to_string()),
                Interruption::Overtaken => Failure::Stalled,
            };
            acted.into_iter().for_each(|each| each.fail(failure.clone()));
            return Err(End::Interrupted(interruption));
        }
        let Leading { journal, scheduler, fleet, gateways, watchers, feed, .. } = term;
        acted
            .into_iter()
            .for_each(|each| each.answer(&mut Stored { scheduler, fleet, gateways, journal, watchers, feed }));
        journal.plan_snapshot(scheduler, self.settings.snapshot_every);
        journal.write_snapshot_part(&self.platform, scheduler.state().now()).await.map_err(End::Interrupted)
    }

    async fn commit(&mut self, term: &mut Leading) -> Result<(), Interruption> {
        let (mut changes, now) = (term.scheduler.take_changes(), Instant::now());
        // No standby can have taken over between two heartbeats, so a read is current without an append.
        if changes.events.is_empty() && now < term.next_beat() {
            return Ok(());
        }
        let state = term.scheduler.state();
        term.journal.append(&self.platform, state.now(), &changes.events).await?;
        self.handle.meters.appends.observe(now.elapsed().as_secs_f64());
        term.fleet.authority = term.gateways.authority_for_nodes();
        term.fleet.send_lists(&self.platform, std::mem::take(&mut changes.nodes), state, &term.journal.head).await;
        self.handle.meters.count(&changes, state);
        term.feed.tell(&changes, state, &term.fleet);
        term.gateways.touch(&changes.jobs);
        // Until the nodes have confirmed the journal, it may be wrongly empty, and would remove every route.
        if !term.is_calling_the_roll {
            term.gateways.send_routes(&self.platform, state, &term.fleet, &term.journal).await;
        }
        changes.jobs.iter().for_each(|job| drop(term.watchers.remove(job)));
        term.appended_at = now;
        self.standing.send_modify(|standing| {
            standing.journal.clone_from(&term.journal.head.id);
            standing.tokens = state.tokens().clone();
            standing.leads_until = Some(now + TAKEOVER_AFTER);
        });
        Ok(())
    }
}

impl Leading {
    fn decide(&mut self, meters: &Meters) {
        let was_calling = self.is_calling_the_roll;
        self.is_calling_the_roll &=
            self.began.0.elapsed() < ROLL_CALL && !self.fleet.has_heard_all(self.scheduler.state());
        if !self.is_calling_the_roll && (was_calling || self.scheduler.is_round_due()) {
            meters.rounds.observe_closure_duration(|| self.scheduler.round());
        }
    }

    fn next_beat(&self) -> Instant {
        self.appended_at
            + if self.fleet.has_nodes_behind() || self.gateways.has_any_behind() { EARLY_BEAT } else { BEAT }
    }

    fn next_turn(&self) -> Instant {
        if self.journal.is_writing_snapshot() {
            return Instant::now();
        }
        let wake = match self.is_calling_the_roll {
            true => Some(ROLL_CALL),
            false => self.scheduler.next_wake().map(|time| time.since(self.began.1)),
        };
        let wake = wake.and_then(|wake| self.began.0.checked_add(wake));
        wake.into_iter().fold(self.next_beat().min(self.next_tick), Instant::min)
    }
}
