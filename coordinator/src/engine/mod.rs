//! The loop that owns the scheduler. As a standby it follows the journal until it can take over. It then leads until an
//! append fails, reloads the journal, and is a standby again.

mod feed;
mod leader;
mod metrics;
mod requests;
mod standby;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

pub use feed::Notification;
use metrics::Metrics;
use neap_protocol::wire::Position;
use neap_service::tunnel::Authority;
use requests::Request;
pub use requests::{Committed, Failure, Handle, Leadership};
use tokio::sync::{mpsc, watch};

use crate::archive;
use crate::job_credentials::JobCredentials;
use crate::journal::Fault;
use crate::platform::{Arrival, Platform};

const MAX_BATCH: usize = 512;
/// The longest that a leader goes without appending.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A standby takes over once the leader has appended nothing for this long.
const TAKEOVER_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Settings {
    /// This coordinator's URL, or its host and socket. Only one process at a time can run there, so a restarted
    /// coordinator takes over from its own predecessor without waiting.
    pub address: String,
    pub silent_after: Duration,
    pub idle_after: Duration,
    pub snapshot_every: u64,
    pub archive_after: Duration,
    /// Signs gateways' passes.
    pub authority: Arc<Authority>,
    pub credentials: Arc<JobCredentials>,
}

pub struct Engine<P> {
    platform: P,
    settings: Settings,
    arrivals: mpsc::Receiver<Arrival>,
    requests: mpsc::Receiver<Request>,
    handle: Handle,
    leadership: watch::Sender<Leadership>,
    /// The furthest that this coordinator has seen the journal reach.
    reached: Option<Position>,
    /// The writer id of this coordinator's last term as leader.
    own_writer: Option<String>,
}

impl<P: Platform + Clone> Engine<P> {
    pub fn new(platform: P, arrivals: mpsc::Receiver<Arrival>, settings: Settings) -> (Self, Handle) {
        let ((sender, requests), leadership) = (mpsc::channel(MAX_BATCH), watch::Sender::default());
        let handle = Handle { requests: sender, leadership: leadership.subscribe(), metrics: Metrics::default() };
        let (reached, own_writer) = (None, None);
        (
            Self { platform, settings, arrivals, requests, handle: handle.clone(), leadership, reached, own_writer },
            handle,
        )
    }

    /// Runs until the journal has a fault. Dropping the future is always safe, since nothing is promised before it is
    /// stored.
    pub async fn run(mut self) -> Fault {
        let sweeping = archive::sweep_forever(self.platform.clone(), self.handle.clone(), self.settings.archive_after);
        let deciding = async {
            loop {
                let (journal, scheduler) = self.stand_by().await?;
                self.lead(journal, scheduler).await?;
            }
        };
        tokio::select! {
            biased;
            Err::<Infallible, _>(fault) = deciding => fault,
            never = sweeping => match never {},
        }
    }
}
