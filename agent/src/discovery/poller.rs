//! The thread that polls the GPUs, so that a hung driver never blocks the agent.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::watch;

use super::nvml::{self, Failure};
use super::probing::{Probe, ProbeNeeds, Probing, SPOT_CHECK_INTERVAL};
use crate::store::Store;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without an answer, the GPUs are unknown.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Poller {
    probes: UnboundedReceiver<Probe>,
    wake: mpsc::SyncSender<()>,
    needs: watch::Sender<ProbeNeeds>,
    last_answer: Instant,
}

impl Poller {
    pub fn start(store: Store) -> Self {
        let ((sender, probes), (wake, woken)) = (unbounded_channel(), mpsc::sync_channel(1));
        let (needs, current_needs) = watch::channel(ProbeNeeds::default());
        std::thread::spawn(move || {
            let mut probing = Probing::default();
            loop {
                let needs = current_needs.borrow().clone();
                let mut probe = probing.probe(&needs);
                probe.gpus.iter_mut().flatten().flatten().for_each(|seen| seen.identify_processes(&store));
                // Retry these two failures slowly: each try costs a process, and they last until an administrator acts.
                let is_lasting = matches!(probe.gpus, Err(Failure::NoDriver | Failure::VersionMismatch));
                let pause = if is_lasting { SPOT_CHECK_INTERVAL } else { PROBE_INTERVAL };
                if sender.send(probe).is_err() || woken.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected) {
                    return;
                }
            }
        });
        Self { probes, wake, needs, last_answer: Instant::now() }
    }

    pub fn set_needs(&self, needs: ProbeNeeds) {
        let to_close = needs.to_close.clone();
        let before = self.needs.send_replace(needs);
        if before.to_close != to_close || !to_close.is_empty() && before.is_busy != self.needs.borrow().is_busy {
            self.probe_now();
        }
    }

    pub fn is_hung(&self) -> bool {
        self.last_answer.elapsed() > PROBE_TIMEOUT
    }

    pub fn probe_now(&self) {
        let _ = self.wake.try_send(());
    }

    pub async fn next(&mut self) -> Probe {
        let Some(probe) = self.probes.recv().await else { return std::future::pending().await };
        self.last_answer = Instant::now();
        probe
    }
}

/// Counts the GPUs, or returns `None` if there is no driver. The thread that asks is abandoned if the driver hangs.
pub async fn count_gpus() -> Result<Option<u32>> {
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(nvml::start(false).and_then(|nvml| Ok(nvml.device_count()?))));
    match tokio::time::timeout(PROBE_TIMEOUT, answer).await {
        Ok(Ok(Ok(count))) => Ok(Some(count)),
        Ok(Ok(Err(Failure::NoDriver))) => Ok(None),
        Ok(Ok(Err(failure))) => bail!("{failure}"),
        _ => bail!("the driver does not answer; see `dmesg`, and reboot"),
    }
}
