//! The leader's loop: take a batch of inputs, run a round, append to the journal, and only then act and reply.

use std::time::Duration;

use bytes::Bytes;
use neap_protocol::wire::subject;
use neap_scheduler::Scheduler;
use neap_spec::units::Time;
use tokio::time::{Instant, sleep_until};

use super::feed::Feed;
use super::metrics::Metrics;
use super::requests::{Committed, Failure, PendingReply, Request, Watchers};
use super::{Engine, HEARTBEAT_INTERVAL, MAX_BATCH, TAKEOVER_AFTER};
use crate::agents::Agents;
use crate::gateways::Gateways;
use crate::journal::{Fault, Journal, WriteError};
use crate::platform::{Arrival, Platform};

/// A new leader decides nothing until every node has reported or this time has passed, since a report may reveal that
/// the journal was rolled back.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// Commands are sent only after an append, which proves leadership. When some are due, the heartbeat comes this early.
const EARLY_HEARTBEAT: Duration = Duration::from_millis(50);

struct LeaderState {
    journal: Journal,
    scheduler: Scheduler,
    agents: Agents,
    gateways: Gateways,
    watchers: Watchers,
    feed: Feed,
    /// When the term began, on this process's clock and on the scheduler's. The latter continues from the journal's
    /// last entry, so it never jumps.
    began: (Instant, Time),
    is_awaiting_reports: bool,
    /// When the last append was sent.
    appended_at: Instant,
    next_tick: Instant,
}

enum End {
    Interrupted(WriteError),
    Suspected(Fault),
}

impl<P: Platform> Engine<P> {
    /// Leads until leadership is lost, and then returns `Ok`.
    pub(super) async fn lead(&mut self, journal: Journal, mut scheduler: Scheduler) -> Result<(), Fault> {
        let (id, now) = (&journal.head.id, Instant::now());
        tracing::info!("leading; journal {id} is at entry {}", journal.sequence);
        scheduler.set_port_offset(id.get(..4).and_then(|hex| u16::from_str_radix(hex, 16).ok()).unwrap_or(0));
        self.own_writer = journal.head.history.position().map(|position| position.writer);
        let mut term = LeaderState {
            agents: Agents::new(&self.settings, scheduler.state(), &journal.head),
            gateways: Gateways::new(&self.settings, scheduler.state()),
            watchers: Watchers::new(),
            feed: Feed::default(),
            began: (now, scheduler.state().now()),
            is_awaiting_reports: true,
            // Another coordinator may have taken over since, so the first step appends a heartbeat.
            appended_at: now - HEARTBEAT_INTERVAL,
            next_tick: now,
            journal,
            scheduler,
        };
        // Ask for reports now, instead of waiting for the agents' next heartbeats.
        self.platform.publish(subject::ROLL_CALL.into(), Bytes::new()).await;
        let (mut arrivals, mut requests) = (Vec::new(), Vec::new());
        let end = loop {
            if let Err(end) = self.step(&mut term, arrivals, requests).await {
                break end;
            }
            (arrivals, requests) = self.next_batch(&term).await;
        };
        self.leadership.send_modify(|leadership| leadership.leads_until = None);
        self.reached = term.journal.head.history.position();
        let interruption = match end {
            End::Interrupted(interruption) => interruption,
            // The node may be ahead only because another coordinator leads, in which case this append fails.
            End::Suspected(fault) => match term.journal.halt(&self.platform, &fault).await {
                Ok(()) => return Err(fault),
                Err(interruption) => interruption,
            },
        };
        tracing::warn!("no longer leading: {interruption}");
        Ok(())
    }

    async fn next_batch(&mut self, term: &LeaderState) -> (Vec<Arrival>, Vec<Request>) {
        let (mut arrivals, mut requests) = (Vec::new(), Vec::new());
        tokio::select! {
            biased;
            Some(arrival) = self.arrivals.recv() => arrivals.push(arrival),
            Some(request) = self.requests.recv(), if !term.is_awaiting_reports => requests.push(request),
            () = sleep_until(term.next_step()) => {}
        }
        arrivals.extend(std::iter::from_fn(|| self.arrivals.try_recv().ok()).take(MAX_BATCH));
        if !term.is_awaiting_reports {
            requests.extend(std::iter::from_fn(|| self.requests.try_recv().ok()).take(MAX_BATCH));
        }
        (arrivals, requests)
    }

    async fn step(
        &mut self,
        term: &mut LeaderState,
        arrivals: Vec<Arrival>,
        requests: Vec<Request>,
    ) -> Result<(), End> {
        let now = Instant::now();
        term.scheduler.advance(term.began.1 + (now - term.began.0));
        term.scheduler.read_wall_clock(self.platform.wall_clock());
        // Reports may have been missed during a stall or a reconnection, so silence is counted afresh.
        if now - term.appended_at > TAKEOVER_AFTER || arrivals.iter().any(|each| matches!(each, Arrival::Connected)) {
            term.agents.reset_silence();
            term.gateways.reset_silence();
            self.platform.publish(subject::ROLL_CALL.into(), Bytes::new()).await;
        }
        for arrival in &arrivals {
            let (scheduler, head) = (&mut term.scheduler, &term.journal.head);
            match arrival {
                Arrival::Report { subject, body } => {
                    term.agents.receive(subject, body, scheduler, head).map_err(End::Suspected)?
                }
                Arrival::GatewayReport { subject, body } => term.gateways.receive(subject, body, scheduler, &head.id),
                Arrival::Connected => {}
            }
        }
        if now >= term.next_tick {
            term.next_tick = now + HEARTBEAT_INTERVAL;
            term.scheduler.record_measurements();
            if arrivals.len() < MAX_BATCH {
                term.agents.check_silence(&mut term.scheduler);
                term.gateways.check_silence(&mut term.scheduler);
            }
        }
        term.gateways.report_load(&mut term.scheduler);
        let replies: Vec<PendingReply> =
            requests.into_iter().filter_map(|each| each.act(&mut term.scheduler, &term.agents)).collect();
        term.decide(&self.handle.metrics);
        if let Err(interruption) = self.commit(term).await {
            let failure = match interruption {
                WriteError::Full(_) => Failure::Full(interruption.to_string()),
                WriteError::Overtaken => Failure::Stalled,
            };
            replies.into_iter().for_each(|each| each.fail(failure.clone()));
            return Err(End::Interrupted(interruption));
        }
        let LeaderState { journal, scheduler, agents, gateways, watchers, feed, .. } = term;
        replies
            .into_iter()
            .for_each(|each| each.answer(&mut Committed { scheduler, agents, gateways, journal, watchers, feed }));
        journal.plan_snapshot(&self.platform, scheduler, self.settings.snapshot_every);
        journal.write_snapshot_part(&self.platform, scheduler.state().now()).await.map_err(End::Interrupted)
    }

    async fn commit(&mut self, term: &mut LeaderState) -> Result<(), WriteError> {
        let (mut changes, now) = (term.scheduler.take_changes(), Instant::now());
        // No standby can have taken over between two heartbeats, so a read is current without an append.
        if changes.events.is_empty() && now < term.next_heartbeat() {
            return Ok(());
        }
        let state = term.scheduler.state();
        term.journal.append(&self.platform, state.now(), &changes.events).await?;
        self.handle.metrics.appends.observe(now.elapsed().as_secs_f64());
        term.agents.authority = term.gateways.authority_for_nodes();
        term.agents.send_commands(&self.platform, std::mem::take(&mut changes.nodes), state, &term.journal.head).await;
        self.handle.metrics.count(&changes, state);
        term.feed.publish(&changes, state, &term.agents);
        term.gateways.mark_dirty(&changes);
        // Until the nodes have confirmed the journal, it may be wrongly empty, and would remove every route.
        if !term.is_awaiting_reports {
            term.gateways.send_routes(&self.platform, state, &term.agents, &term.journal).await;
        }
        changes.jobs.iter().for_each(|job| drop(term.watchers.remove(job)));
        term.appended_at = now;
        self.leadership.send_modify(|leadership| {
            leadership.journal.clone_from(&term.journal.head.id);
            leadership.tokens = state.tokens().clone();
            leadership.login_nodes = state.access().login_nodes.clone();
            leadership.last_notice = state.outbox().last_number;
            leadership.leads_until = Some(now + TAKEOVER_AFTER);
        });
        Ok(())
    }
}

impl LeaderState {
    fn decide(&mut self, metrics: &Metrics) {
        let was_awaiting = self.is_awaiting_reports;
        self.is_awaiting_reports &=
            self.began.0.elapsed() < ROLL_CALL_TIMEOUT && !self.agents.have_all_reported(self.scheduler.state());
        if !self.is_awaiting_reports && (was_awaiting || self.scheduler.is_round_due()) {
            metrics.rounds.observe_closure_duration(|| self.scheduler.round());
        }
    }

    fn next_heartbeat(&self) -> Instant {
        self.appended_at
            + if self.agents.has_commands_due() || self.gateways.has_routes_due() {
                EARLY_HEARTBEAT
            } else {
                HEARTBEAT_INTERVAL
            }
    }

    fn next_step(&self) -> Instant {
        if self.journal.is_writing_snapshot() {
            return Instant::now();
        }
        let wake = match self.is_awaiting_reports {
            true => Some(ROLL_CALL_TIMEOUT),
            false => self.scheduler.next_wake().map(|time| time.since(self.began.1)),
        };
        let wake = wake.and_then(|wake| self.began.0.checked_add(wake));
        wake.into_iter().fold(self.next_heartbeat().min(self.next_tick), Instant::min)
    }
}
