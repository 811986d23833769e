//! The thread that asks the probers. Nothing ever waits for it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::watch;

use super::nvml::{self, Failure};
use super::probing::{GLANCE_INTERVAL, Probe, Probing, Wishes};
use crate::store::Store;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without an answer, the GPUs are unknown.
const PROBE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Driver {
    probes: UnboundedReceiver<Probe>,
    wake: mpsc::SyncSender<()>,
    wishes: watch::Sender<Wishes>,
    last_answer: Instant,
}

impl Driver {
    pub fn start(store: Store) -> Self {
        let ((sender, probes), (wake, woken)) = (unbounded_channel(), mpsc::sync_channel(1));
        let (wishes, wished) = watch::channel(Wishes::default());
        std::thread::spawn(move || {
            let mut probing = Probing::default();
            loop {
                let wishes = wished.borrow().clone();
                let mut probe = probing.probe(&wishes);
                let listed = probe.gpus.iter_mut().flatten().flatten().flat_map(|seen| &mut seen.processes);
                listed.flatten().for_each(|process| process.identify(&store));
                // Each try takes a new process, and these two last until an administrator acts.
                let is_lasting = matches!(probe.gpus, Err(Failure::NoDriver | Failure::VersionMismatch));
                let pause = if is_lasting { GLANCE_INTERVAL } else { PROBE_INTERVAL };
                if sender.send(probe).is_err() || woken.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected) {
                    return;
                }
            }
        });
        Self { probes, wake, wishes, last_answer: Instant::now() }
    }

    pub fn wish(&self, wishes: Wishes) {
        let resting = wishes.resting.clone();
        let before = self.wishes.send_replace(wishes);
        if before.resting != resting || !resting.is_empty() && before.is_busy != self.wishes.borrow().is_busy {
            self.look_again();
        }
    }

    pub fn is_hung(&self) -> bool {
        self.last_answer.elapsed() > PROBE_PATIENCE
    }

    pub fn look_again(&self) {
        let _ = self.wake.try_send(());
    }

    pub async fn next(&mut self) -> Probe {
        let Some(probe) = self.probes.recv().await else { return std::future::pending().await };
        self.last_answer = Instant::now();
        probe
    }
}

/// Asks once, on a thread that is left behind if the driver hangs. `None` means that there is no driver.
pub async fn count_gpus() -> Result<Option<u32>> {
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(nvml::start(false).and_then(|nvml| Ok(nvml.device_count()?))));
    match tokio::time::timeout(PROBE_PATIENCE, answer).await {
        Ok(Ok(Ok(count))) => Ok(Some(count)),
        Ok(Ok(Err(Failure::NoDriver))) => Ok(None),
        Ok(Ok(Err(failure))) => bail!("{failure}"),
        _ => bail!("the driver does not answer; see `dmesg`, and reboot"),
    }
}
