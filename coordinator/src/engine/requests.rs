//! How the API and the archive reach the scheduler, which only the engine's loop may touch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::api::{JobDetail, NodeView};
use neap_scheduler::{LoginNodes, Refusal, Scheduler, State, Tokens, view};
use neap_spec::ids::JobId;
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::time::Instant;

use super::feed::{Feed, Notification};
use super::metrics::Metrics;
use crate::agents::Agents;
use crate::gateways::Gateways;
use crate::journal::Journal;

/// How long a request waits for the engine's loop, which blocks while NATS is unreachable.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

/// The part of a request that runs before the round. It returns the part that replies once the round is stored.
type Action = Box<dyn FnOnce(&mut Scheduler, &Agents) -> Answer + Send>;
type Answer = Box<dyn FnOnce(&mut Committed) + Send>;

pub struct Request {
    pub is_change: bool,
    act: Action,
    failure: oneshot::Sender<Failure>,
}

pub struct PendingReply {
    answer: Answer,
    failure: oneshot::Sender<Failure>,
}

impl Request {
    pub fn act(self, scheduler: &mut Scheduler, agents: &Agents) -> Option<PendingReply> {
        // Skip a request whose caller has given up, since nobody would learn of its effect.
        (!self.failure.is_closed())
            .then(|| PendingReply { answer: (self.act)(scheduler, agents), failure: self.failure })
    }

    pub fn fail(self, failure: Failure) {
        let _ = self.failure.send(failure);
    }
}

impl PendingReply {
    pub fn answer(self, committed: &mut Committed) {
        (self.answer)(committed);
    }

    pub fn fail(self, failure: Failure) {
        let _ = self.failure.send(failure);
    }
}

pub type Watchers = BTreeMap<JobId, watch::Sender<()>>;

/// The state that a request may read. All of it is in the journal by then.
pub struct Committed<'a> {
    pub scheduler: &'a Scheduler,
    pub agents: &'a Agents,
    pub gateways: &'a Gateways,
    pub journal: &'a Journal,
    pub(super) watchers: &'a mut Watchers,
    pub(super) feed: &'a mut Feed,
}

impl Committed<'_> {
    pub fn node_views(&self) -> Vec<NodeView> {
        view::node_views(self.scheduler.state()).into_iter().map(|view| self.agents.with_live_data(view)).collect()
    }

    pub fn job_detail(&self, job: JobId) -> JobDetail {
        let mut detail = view::job_detail(self.scheduler.state(), job);
        detail.gpu_use =
            detail.tasks.iter().flat_map(|task| self.agents.gpu_use(task, self.scheduler.state())).collect();
        detail
    }

    /// Subscribes to all changes. The channel closes when leadership is lost.
    pub fn subscribe(&mut self) -> broadcast::Receiver<Arc<Notification>> {
        self.feed.subscribe(self.scheduler.state())
    }

    /// Returns a channel that closes when the job next changes.
    pub fn watch(&mut self, job: JobId) -> watch::Receiver<()> {
        self.watchers.entry(job).or_default().subscribe()
    }
}

#[derive(Clone, Debug)]
pub enum Failure {
    Refused(Refusal),
    /// This coordinator is a standby, and nothing was changed. The text is the leader's URL, or its host and socket.
    Standby(String),
    /// NATS's disk is full, and nothing was changed. The text is NATS's error.
    Full(String),
    /// The journal could not be written. A change may or may not have been made.
    Stalled,
}

#[derive(Clone, Default)]
pub struct Leadership {
    /// The journal's id. It is empty until the journal has been read and has an entry.
    pub journal: String,
    /// The users' tokens. On a standby they may be slightly out of date.
    pub tokens: Arc<Tokens>,
    pub login_nodes: Arc<LoginNodes>,
    /// The number of the latest notice that is in the journal.
    pub last_notice: u64,
    /// The time before which no standby can take over.
    pub(super) leads_until: Option<Instant>,
}

impl Leadership {
    pub fn is_leading(&self) -> bool {
        self.leads_until.is_some_and(|until| Instant::now() < until)
    }
}

#[derive(Clone)]
pub struct Handle {
    pub(super) requests: mpsc::Sender<Request>,
    pub leadership: watch::Receiver<Leadership>,
    pub metrics: Metrics,
}

impl Handle {
    pub async fn change<T: Send + 'static, R: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Scheduler, &Agents) -> Result<T, Refusal> + Send + 'static,
        answer: impl FnOnce(&mut Committed, T) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Failure> {
        self.ask(true, act, answer).await
    }

    pub async fn read<R: Send + 'static>(
        &self,
        answer: impl FnOnce(&mut Committed) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Failure> {
        self.ask(false, |_, _| Ok(()), |committed, ()| answer(committed)).await
    }

    pub async fn read_state<R: Send + 'static>(
        &self,
        answer: impl FnOnce(&State) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Failure> {
        self.read(|committed| answer(committed.scheduler.state())).await
    }

    async fn ask<T: Send + 'static, R: Send + 'static>(
        &self,
        is_change: bool,
        act: impl FnOnce(&mut Scheduler, &Agents) -> Result<T, Refusal> + Send + 'static,
        answer: impl FnOnce(&mut Committed, T) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Failure> {
        let ((reply, replied), (failure, failed)) = (oneshot::channel(), oneshot::channel());
        let act: Action = Box::new(move |scheduler, agents| {
            let acted = act(scheduler, agents);
            Box::new(move |committed| drop(reply.send(acted.and_then(|acted| answer(committed, acted)))))
        });
        let exchange = async {
            self.requests.send(Request { is_change, act, failure }).await.map_err(|_| Failure::Stalled)?;
            match replied.await {
                Ok(answered) => answered.map_err(Failure::Refused),
                Err(_) => Err(failed.await.unwrap_or(Failure::Stalled)),
            }
        };
        tokio::time::timeout(REQUEST_TIMEOUT, exchange).await.unwrap_or(Err(Failure::Stalled))
    }
}
