//! The thread that talks to NVML. Nothing ever waits for it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nvml_wrapper::Nvml;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::nvml::{self, Probe};
use crate::store::Store;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without an answer, the GPUs are unknown.
const PROBE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Driver {
    probes: UnboundedReceiver<Probe>,
    wake: mpsc::SyncSender<()>,
    last_answer: Instant,
}

impl Driver {
    pub fn start(store: Store) -> Self {
        let ((sender, probes), (wake, woken)) = (unbounded_channel(), mpsc::sync_channel(1));
        std::thread::spawn(move || {
            nvml::keep_probing(&store, |probe| {
                sender.send(probe).is_ok() && woken.recv_timeout(PROBE_INTERVAL) != Err(RecvTimeoutError::Disconnected)
            });
        });
        Self { probes, wake, last_answer: Instant::now() }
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
    std::thread::spawn(move || sender.send(Nvml::init().and_then(|nvml| nvml.device_count())));
    match tokio::time::timeout(PROBE_PATIENCE, answer).await {
        Ok(Ok(Ok(count))) => Ok(Some(count)),
        Ok(Ok(Err(error))) if nvml::is_driver_absent(&error) => Ok(None),
        Ok(Ok(Err(error))) => bail!("NVML fails ({error}); try `nvidia-smi`, or reboot"),
        _ => bail!("the driver does not answer; see `dmesg`, and reboot"),
    }
}
