//! What the node has, and who is using its GPUs.

mod host;
mod nvml;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use neap_common::hardware::{Gpu, GpuActivity, GpuCondition, GpuProcess, Hardware, MOST_GPUS_PER_NODE, ProcessOwner};
use neap_common::ids::NodeName;
use neap_common::text::counted;
use neap_common::units::format_size;
use nvml::{Origin, Probe, Prober, SeenProcess};
use tokio::sync::watch;

use crate::config::{Config, Simulated};
use crate::tasks::Tasks;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// NVML calls can hang. After this long without an answer, the GPUs are unknown.
const PROBE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Discovery {
    hardware: Hardware,
    activity: BTreeMap<String, GpuActivity>,
    note: Option<String>,
    ignore_programs: Vec<String>,
    /// `None` on a simulated node.
    driver: Option<DriverThread>,
}

struct DriverThread {
    probes: watch::Receiver<Probe>,
    wake: mpsc::SyncSender<()>,
    last_answer: Instant,
}

impl Discovery {
    pub async fn start(config: &Config, name: &NodeName, state_dir: &Path) -> Result<Self> {
        let simulated = config.simulate.as_ref();
        let offered = |most: Option<u64>, real: u64| match most {
            Some(most) if simulated.is_some() => most,
            most => real.min(most.unwrap_or(real)),
        };
        let hardware = Hardware {
            address: config.address()?,
            cores: offered(config.cores.map(u64::from), host::cores()) as u32,
            memory: offered(config.memory, host::memory()?),
            gpus: simulated.map(|simulated| simulated_gpus(name, simulated)).transpose()?,
            simulated: simulated.is_some(),
        };
        let (cores, memory) = (counted(hardware.cores, "core"), format_size(hardware.memory));
        tracing::info!("{name} offers {cores} and {memory} of memory");
        let driver = if simulated.is_some() { None } else { Some(DriverThread::start(state_dir).await) };
        let ignore_programs = config.ignore_programs.clone();
        Ok(Self { hardware, activity: BTreeMap::new(), note: None, ignore_programs, driver })
    }

    pub fn snapshot(&self) -> (Hardware, BTreeMap<String, GpuActivity>, Option<String>) {
        if self.driver.as_ref().is_some_and(|driver| driver.last_answer.elapsed() > PROBE_PATIENCE) {
            let note = "the NVIDIA driver is not answering, so its GPUs take no new task".to_owned();
            return (Hardware { gpus: None, ..self.hardware.clone() }, BTreeMap::new(), Some(note));
        }
        (self.hardware.clone(), self.activity.clone(), self.note.clone())
    }

    pub fn look_again(&self) {
        if let Some(driver) = &self.driver {
            let _ = driver.wake.try_send(());
        }
    }

    /// Waits for the next probe, and takes it in.
    pub async fn changed(&mut self, tasks: &Tasks) {
        let Some(driver) = &mut self.driver else { return std::future::pending().await };
        if driver.probes.changed().await.is_err() {
            return std::future::pending().await;
        }
        driver.last_answer = Instant::now();
        self.take_latest(tasks);
    }

    pub fn take_latest(&mut self, tasks: &Tasks) {
        let Some(driver) = &mut self.driver else { return };
        let Probe { gpus, note } = driver.probes.borrow_and_update().clone();
        if let Some(note) = note.as_ref().filter(|_| note != self.note) {
            tracing::warn!("{note}");
        }
        self.note = note;
        self.activity.clear();
        self.hardware.gpus = gpus.map(|gpus| {
            let judged = gpus.into_iter().map(|mut seen| {
                let judge = |process| judge(process, &seen.gpu.uuid, tasks, &self.ignore_programs);
                seen.activity.processes = seen.processes.into_iter().map(judge).collect();
                if seen.activity.processes.iter().any(|process| process.owner == ProcessOwner::Foreign) {
                    seen.gpu.condition = GpuCondition::Foreign;
                }
                self.activity.insert(seen.gpu.uuid.clone(), seen.activity);
                seen.gpu
            });
            judged.collect()
        });
    }
}

fn judge(process: SeenProcess, uuid: &str, tasks: &Tasks, ignore_programs: &[String]) -> GpuProcess {
    let holder = tasks.holder(uuid);
    let owner = match process.origin {
        _ if process.program.as_ref().is_some_and(|program| ignore_programs.contains(program)) => ProcessOwner::Ignored,
        // A task that has ended since the probe took its processes with it.
        Origin::Task(task) if holder == Some(task) || !tasks.is_live(task) => ProcessOwner::Task,
        Origin::Unknown if holder.is_some() => ProcessOwner::Task,
        Origin::Task(_) | Origin::Stranger | Origin::Unknown => ProcessOwner::Foreign,
    };
    GpuProcess { pid: process.pid, program: process.program, memory_used: process.memory_used, owner }
}

impl DriverThread {
    /// Waits for the first probe, unless that hangs.
    async fn start(state_dir: &Path) -> Self {
        let (sender, mut probes) = watch::channel(Probe { gpus: None, note: None });
        let (wake, woken) = mpsc::sync_channel(1);
        let mut prober = Prober::new(state_dir.to_owned());
        std::thread::spawn(move || {
            while sender.send(prober.probe()).is_ok() {
                if woken.recv_timeout(PROBE_INTERVAL) == Err(RecvTimeoutError::Disconnected) {
                    break;
                }
            }
        });
        let mut last_answer = Instant::now();
        if tokio::time::timeout(PROBE_PATIENCE, probes.changed()).await.is_ok() {
            last_answer = Instant::now();
        }
        Self { probes, wake, last_answer }
    }
}

fn simulated_gpus(node: &NodeName, simulated: &Simulated) -> Result<Vec<Gpu>> {
    ensure!(usize::from(simulated.gpus) <= MOST_GPUS_PER_NODE, "a node can have at most {MOST_GPUS_PER_NODE} GPUs");
    let gpu = |index: u8| Gpu {
        uuid: format!("SIMULATED-{node}-{index}"),
        index: index.into(),
        model: simulated.model.clone(),
        memory: None,
        condition: GpuCondition::Usable,
    };
    Ok((0..simulated.gpus).map(gpu).collect())
}
