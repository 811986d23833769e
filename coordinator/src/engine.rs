//! The one loop that owns the scheduler: take a batch of inputs, run a round, append, and only then act and answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::connection::State as Connection;
use async_nats::{Client, Subscriber};
use futures_util::{FutureExt, StreamExt};
use neap_common::ids::JobId;
use neap_common::units::Time;
use neap_common::wire::subject;
use neap_scheduler::{Refusal, Scheduler};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, MissedTickBehavior};

use crate::fleet::Fleet;
use crate::journal::Journal;

const LARGEST_BATCH: usize = 512;
/// How long a request waits for the loop, which stands still while NATS is away.
const PATIENCE: Duration = Duration::from_secs(20);

/// A request acts before the round, and returns what answers it once the round is stored.
type Request = Box<dyn FnOnce(&mut Scheduler) -> Answer + Send>;
type Answer = Box<dyn FnOnce(&mut Stored) + Send>;

/// What a request may read. By the time it does, the journal holds all of it.
pub struct Stored<'a> {
    pub scheduler: &'a Scheduler,
    pub fleet: &'a Fleet,
    watchers: &'a mut BTreeMap<JobId, watch::Sender<()>>,
}

impl Stored<'_> {
    /// Closes when the job next changes.
    pub fn watch(&mut self, job: JobId) -> watch::Receiver<()> {
        self.watchers.entry(job).or_default().subscribe()
    }
}

pub enum Failure {
    Refused(Refusal),
    /// The loop did not answer in time. A change may or may not have been made.
    Stalled,
}

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Request>);

impl Handle {
    pub async fn change<T: Send + 'static, R: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Scheduler) -> Result<T, Refusal> + Send + 'static,
        answer: impl FnOnce(&mut Stored, T) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Failure> {
        let (reply, replied) = oneshot::channel();
        let request: Request = Box::new(move |scheduler| {
            // Its caller has given up, and would never learn of the effect.
            if reply.is_closed() {
                return Box::new(|_| {});
            }
            let acted = act(scheduler);
            Box::new(move |stored| drop(reply.send(acted.and_then(|acted| answer(stored, acted)))))
        });
        let exchange = async {
            self.0.send(request).await.ok()?;
            replied.await.ok()
        };
        tokio::time::timeout(PATIENCE, exchange).await.ok().flatten().ok_or(Failure::Stalled)?.map_err(Failure::Refused)
    }

    pub async fn read<R: Send + 'static>(
        &self,
        answer: impl FnOnce(&mut Stored) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Failure> {
        self.change(|_| Ok(()), |stored, ()| answer(stored)).await
    }
}

pub struct Engine {
    scheduler: Scheduler,
    journal: Journal,
    fleet: Fleet,
    watchers: BTreeMap<JobId, watch::Sender<()>>,
    nats: Client,
    reports: Subscriber,
    requests: mpsc::Receiver<Request>,
}

impl Engine {
    pub async fn recover(nats: Client, silent_after: Duration) -> Result<(Self, Handle)> {
        let mut scheduler = Scheduler::default();
        let journal = Journal::open(nats.clone(), |at, events| scheduler.replay(at, events)).await?;
        tracing::info!("journal {} is at entry {}", journal.id(), journal.sequence());
        scheduler.set_port_offset(journal.id().get(..4).and_then(|hex| u16::from_str_radix(hex, 16).ok()).unwrap_or(0));
        let fleet = Fleet::new(journal.id().to_owned(), journal.sequence(), silent_after);
        let reports = nats.subscribe(subject::ALL_REPORTS).await?;
        let (handle, requests) = mpsc::channel(LARGEST_BATCH);
        Ok((Self { scheduler, journal, fleet, watchers: BTreeMap::new(), nats, reports, requests }, Handle(handle)))
    }

    pub fn journal_id(&self) -> &str {
        self.journal.id()
    }

    /// `connected` is notified at each connection to NATS, the first included.
    pub async fn run(mut self, connected: Arc<Notify>) -> Result<()> {
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.scheduler.advance(Time::now());
        self.scheduler.round();
        self.commit().await?;
        loop {
            let wake = self.scheduler.next_wake().map(|time| time.since(Time::now()).min(Duration::from_secs(60)));
            let (mut requests, mut reports, mut is_tick) = (Vec::new(), Vec::new(), false);
            tokio::select! {
                Some(request) = self.requests.recv() => requests.push(request),
                Some(report) = self.reports.next() => reports.push(report),
                () = tokio::time::sleep_until(Instant::now() + wake.unwrap_or_default()), if wake.is_some() => {}
                () = connected.notified() => self.call_the_roll().await,
                _ = ticks.tick() => is_tick = true,
            }
            requests.extend(std::iter::from_fn(|| self.requests.try_recv().ok()).take(LARGEST_BATCH));
            reports.extend(std::iter::from_fn(|| self.reports.next().now_or_never()?).take(LARGEST_BATCH));

            self.scheduler.advance(Time::now());
            reports.iter().for_each(|report| self.fleet.receive(report, &mut self.scheduler));
            if is_tick && reports.len() < LARGEST_BATCH && self.nats.connection_state() == Connection::Connected {
                self.fleet.mark_silent_nodes(&mut self.scheduler);
            }
            let answers: Vec<Answer> = requests.into_iter().map(|request| request(&mut self.scheduler)).collect();
            if self.scheduler.is_round_due() {
                self.scheduler.round();
            }
            self.commit().await?;
            let mut stored = Stored { scheduler: &self.scheduler, fleet: &self.fleet, watchers: &mut self.watchers };
            answers.into_iter().for_each(|answer| answer(&mut stored));
        }
    }

    async fn commit(&mut self) -> Result<()> {
        let changes = self.scheduler.take_changes();
        let state = self.scheduler.state();
        if !changes.events.is_empty() {
            self.journal.append(state.now(), &changes.events).await?;
        }
        for (subject, list) in self.fleet.lists(changes.nodes, state, self.journal.sequence()) {
            // The node's next report shows it behind, and the list is sent again.
            if let Err(error) = self.nats.publish(subject.clone(), list.into()).await {
                tracing::warn!("cannot publish on {subject}: {error}");
            }
        }
        changes.jobs.iter().for_each(|job| drop(self.watchers.remove(job)));
        Ok(())
    }

    async fn call_the_roll(&mut self) {
        self.fleet.listen_afresh();
        // Without it, the heartbeats bring the same a little later.
        let _ = self.nats.publish(subject::ROLL_CALL, Default::default()).await;
    }
}
