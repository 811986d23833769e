//! The one loop that owns the scheduler. It stands by, following the journal, until it can take over; it leads
//! until an append fails; and then it reads the journal again and stands by.

mod feed;
mod leader;
mod meters;
mod requests;
mod standby;

use std::sync::Arc;
use std::time::Duration;

pub use feed::News;
use meters::Meters;
use neap_protocol::wire::Position;
use neap_service::tunnel::Authority;
use requests::Request;
pub use requests::{Failure, Handle, Standing, Stored};
use tokio::sync::{mpsc, watch};

use crate::archive;
use crate::journal::Fault;
use crate::platform::{Arrival, Platform};

const LARGEST_BATCH: usize = 512;
/// The longest that a leader goes without appending.
const BEAT: Duration = Duration::from_secs(1);
/// A standby takes over after this much silence.
const TAKEOVER_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Settings {
    /// Where this coordinator runs. Only one at a time can have a seat, so its successor there need not wait.
    pub seat: String,
    pub silent_after: Duration,
    pub idle_after: Duration,
    pub snapshot_every: u64,
    pub archive_after: Duration,
    /// Signs gateways' passes.
    pub authority: Arc<Authority>,
}

pub struct Engine<P> {
    platform: P,
    settings: Settings,
    arrivals: mpsc::Receiver<Arrival>,
    requests: mpsc::Receiver<Request>,
    handle: Handle,
    standing: watch::Sender<Standing>,
    /// The furthest that this coordinator has seen the journal reach.
    reached: Option<Position>,
    /// The writer of its last term.
    own_writer: Option<String>,
}

impl<P: Platform + Clone> Engine<P> {
    pub fn new(platform: P, arrivals: mpsc::Receiver<Arrival>, settings: Settings) -> (Self, Handle) {
        let ((sender, requests), standing) = (mpsc::channel(LARGEST_BATCH), watch::Sender::default());
        let handle = Handle { requests: sender, standing: standing.subscribe(), meters: Meters::default() };
        let (reached, own_writer) = (None, None);
        (Self { platform, settings, arrivals, requests, handle: handle.clone(), standing, reached, own_writer }, handle)
    }

    /// Dropping this at any point is safe: nothing has been promised that the journal does not hold.
    pub async fn run(mut self) -> Fault {
        let sweeping = archive::keep_sweeping(self.platform.clone(), self.handle.clone(), self.settings.archive_after);
        let deciding = async {
            loop {
                let led = match self.stand_by().await {
                    Ok((journal, scheduler)) => self.lead(journal, scheduler).await,
                    Err(fault) => Err(fault),
                };
                if let Err(fault) = led {
                    return fault;
                }
            }
        };
        tokio::select! {
            biased;
            fault = deciding => fault,
            never = sweeping => match never {},
        }
    }
}
