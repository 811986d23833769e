//! Discovers the node's hardware, the health of its GPUs, and the processes that use them.
//!
//! NVML runs in child processes (`prober`), which a thread (`poller`) queries on a schedule (`probing`).

mod host;
mod inventory;
pub mod memory_limit;
mod mig;
mod nvml;
mod poller;
mod prober;
mod probing;
mod readiness;
mod shares;
mod topology;
mod xids;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use inventory::Inventory;
use neap_spec::hardware::{
    Fault, Gpu, GpuActivity, GpuCondition, GpuProcess, Hardware, MAX_GPUS_PER_NODE, ProcessOwner,
};
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::text::counted;
use neap_spec::units::{Time, format_size};
pub use nvml::SeenGpu;
use nvml::{Failure, Origin, SeenProcess};
use poller::Poller;
pub use poller::count_gpus;
pub use prober::{PROBER_VERB, run_prober};
use probing::{Probe, ProbeNeeds};
use readiness::Recovery;
use xids::Severity;

use crate::config::{Config, Simulated};
use crate::store::{Store, boot_id};
use crate::tasks::Tasks;

/// A node's note until its first probe.
const AWAITING_DRIVER: &str = "waiting for the NVIDIA driver";
/// How far the driver's own use of an idle GPU's memory may rise.
const MEMORY_SLACK: u64 = 1 << 30;
/// A GPU that is still dirty after this long may need a reset.
const DIRTY_TIMEOUT: Duration = Duration::from_secs(10);
/// An XID and a recovery action that are closer together than this count as one fault.
const SAME_FAULT_WINDOW: Duration = Duration::from_secs(60);
const BLOCKED_RESETS: &str =
    "this driver cannot be watched without keeping every GPU open; to reset one, drain the node";

pub struct Discovery {
    /// The hardware other than GPUs.
    pub hardware: Hardware,
    /// The GPUs, and after them their MIG instances.
    gpus: Option<Vec<SeenGpu>>,
    /// When the last probe began.
    probed: Option<Instant>,
    note: Option<String>,
    inventory: Inventory,
    /// The GPUs that have not been seen clean since their last task ended, with the time of that end.
    released: BTreeMap<String, Instant>,
    /// Each GPU's memory in use by no process, when it was last idle.
    idle_memory: BTreeMap<String, u64>,
    /// Each GPU's last XID that a recovery action would make fatal, and when it came.
    conditional_xids: BTreeMap<String, (String, Instant)>,
    /// The GPUs that the coordinator lists as drained or faulty.
    pub out_of_service: Vec<String>,
    ignore_programs: Vec<String>,
    store: Store,
    /// `None` on a simulated node.
    poller: Option<Poller>,
}

impl Discovery {
    pub fn start(config: &Config, name: &NodeName, store: &Store) -> Result<Self> {
        let simulated = config.simulate.as_ref();
        let offered = |most: Option<u64>, real: u64| match most {
            Some(most) if simulated.is_some() => most,
            most => real.min(most.unwrap_or(real)),
        };
        let hardware = Hardware {
            address: config.address()?,
            cores: offered(config.cores.map(u64::from), host::cores()) as u32,
            memory: offered(config.memory, host::memory()?),
            simulated: simulated.is_some(),
            labels: config.labels()?,
            ..Hardware::default()
        };
        let (cores, memory) = (counted(hardware.cores, "core"), format_size(hardware.memory));
        tracing::info!("{name} offers {cores} and {memory} of memory");
        Ok(Self {
            hardware,
            gpus: simulated.map(|simulated| simulated_gpus(name, simulated)).transpose()?,
            probed: None,
            note: simulated.is_none().then(|| AWAITING_DRIVER.to_owned()),
            inventory: store.read_gpus::<Inventory>().unwrap_or_default().for_boot(boot_id().to_owned()),
            released: BTreeMap::new(),
            idle_memory: BTreeMap::new(),
            conditional_xids: BTreeMap::new(),
            out_of_service: Vec::new(),
            ignore_programs: config.ignore_programs.clone(),
            store: store.clone(),
            poller: simulated.is_none().then(|| Poller::start(store.clone())),
        })
    }

    /// Whether the first probe is still under way, and has not hung.
    pub fn is_awaiting_driver(&self) -> bool {
        self.probed.is_none() && self.poller.as_ref().is_some_and(|poller| !poller.is_hung())
    }

    /// The GPUs, or `None` if they are unknown.
    fn gpus(&self) -> Option<&[SeenGpu]> {
        self.gpus.as_deref().filter(|_| !self.poller.as_ref().is_some_and(Poller::is_hung))
    }

    pub fn snapshot(&self, tasks: &Tasks) -> (Hardware, BTreeMap<String, GpuActivity>, Option<String>) {
        let gpu = |seen: &SeenGpu| Gpu {
            condition: self.condition(seen, tasks),
            fault: self.inventory.fault(seen.card()),
            ..seen.gpu.clone()
        };
        let activity = self.gpus().into_iter().flatten().map(|seen| {
            (seen.gpu.uuid.clone(), GpuActivity { processes: self.processes(seen, tasks), ..seen.activity.clone() })
        });
        let is_hung = self.poller.as_ref().is_some_and(Poller::is_hung);
        let hung = is_hung.then(|| "the NVIDIA driver is not answering, so its GPUs take no new task".to_owned());
        let (gpus, instances): (_, Option<Vec<Gpu>>) =
            self.gpus().map(|all| all.iter().map(gpu).partition(|gpu| gpu.instance.is_none())).unzip();
        let gpus = gpus.or_else(|| self.inventory.last_known_if_faulty());
        (
            Hardware { gpus, instances: instances.unwrap_or_default(), ..self.hardware.clone() },
            activity.collect(),
            hung.or_else(|| self.note.clone()),
        )
    }

    pub fn usable(&self, uuid: &str, tasks: &Tasks) -> Option<&SeenGpu> {
        self.gpus()?.iter().find(|seen| seen.gpu.uuid == uuid && self.condition(seen, tasks) == GpuCondition::Usable)
    }

    fn condition(&self, seen: &SeenGpu, tasks: &Tasks) -> GpuCondition {
        let uuid = &seen.gpu.uuid;
        let released = self.released.get(uuid).filter(|_| !tasks.is_held(uuid));
        let is_foreign = |process: &GpuProcess| process.owner == ProcessOwner::Foreign;
        match released {
            _ if seen.gpu.condition != GpuCondition::Usable => seen.gpu.condition,
            Some(&at) if self.probed < Some(at) => GpuCondition::Unknown,
            _ if self.processes(seen, tasks).iter().any(is_foreign) => GpuCondition::Foreign,
            Some(_) => GpuCondition::Dirty,
            None => GpuCondition::Usable,
        }
    }

    fn processes(&self, seen: &SeenGpu, tasks: &Tasks) -> Vec<GpuProcess> {
        let holders: Vec<TaskId> = tasks.holders(&seen.gpu.uuid).map(|(task, _)| task).collect();
        let classify = |process: &SeenProcess| {
            let owner = match process.origin {
                _ if self.is_ignored(process) => ProcessOwner::Ignored,
                // A task that has ended since the probe took its processes with it.
                Origin::Task(task) if holders.contains(&task) || !tasks.is_live(task) => ProcessOwner::Task,
                Origin::Unknown if !holders.is_empty() => ProcessOwner::Task,
                Origin::Task(_) | Origin::Foreign | Origin::Unknown => ProcessOwner::Foreign,
            };
            let task = if let Origin::Task(task) = process.origin { Some(task) } else { None };
            GpuProcess {
                pid: process.pid,
                program: process.program.clone(),
                memory_used: process.memory_used,
                owner,
                task,
            }
        };
        seen.processes.iter().flatten().map(classify).collect()
    }

    fn is_ignored(&self, process: &SeenProcess) -> bool {
        process.is_trusted && process.program.as_ref().is_some_and(|program| self.ignore_programs.contains(program))
    }

    /// Marks the GPUs of an ended task. They are usable again once a later probe shows them clean.
    pub fn release(&mut self, uuids: &[String]) {
        if self.poller.is_some() && !uuids.is_empty() {
            self.released.extend(uuids.iter().map(|uuid| (uuid.clone(), Instant::now())));
            self.probe_now();
        }
    }

    pub fn is_clean(&self, uuid: &str) -> bool {
        !self.released.contains_key(uuid)
    }

    /// Whether the driver has reported the state of each of these GPUs since that time.
    pub fn has_seen_since(&self, uuids: &[String], since: Instant) -> bool {
        let known = self.gpus.iter().flatten().filter(|seen| seen.gpu.condition != GpuCondition::Unknown);
        self.probed >= Some(since) && known.filter(|seen| uuids.contains(&seen.gpu.uuid)).count() == uuids.len()
    }

    pub fn probe_now(&self) {
        self.poller.iter().for_each(Poller::probe_now);
    }

    /// Whether to close the GPU so that it can be reset: it is idle, and is out of service or has stayed dirty.
    fn should_close(&self, seen: &SeenGpu, tasks: &Tasks) -> bool {
        let uuid = &seen.gpu.uuid;
        let is_out = self.out_of_service.contains(uuid) || seen.recovery.is_some_and(Recovery::needs_reset);
        let mut within = self.gpus.iter().flatten().filter(|each| each.card() == uuid);
        seen.gpu.instance.is_none()
            && !within.any(|each| tasks.is_held(&each.gpu.uuid))
            && match self.released.get(uuid) {
                None => is_out,
                Some(&at) if self.probed < Some(at) => false,
                Some(at) => {
                    is_out || at.elapsed() > DIRTY_TIMEOUT && self.condition(seen, tasks) == GpuCondition::Dirty
                }
            }
    }

    fn needs(&self, tasks: &Tasks) -> ProbeNeeds {
        let (to_close, watched): (Vec<_>, Vec<_>) =
            self.gpus.iter().flatten().partition(|seen| self.should_close(seen, tasks));
        let is_handed_over =
            |seen: &&SeenGpu| self.released.get(&seen.gpu.uuid).is_some_and(|at| at.elapsed() <= DIRTY_TIMEOUT);
        ProbeNeeds {
            to_close: to_close.iter().map(|seen| seen.gpu.index).collect(),
            is_busy: watched.iter().any(|seen| tasks.is_held(&seen.gpu.uuid)),
            is_urgent: watched.iter().any(is_handed_over),
        }
    }

    /// Waits for the next probe, and applies it.
    pub async fn changed(&mut self, tasks: &mut Tasks) {
        self.poller.iter().for_each(|poller| poller.set_needs(self.needs(tasks)));
        let Some(poller) = &mut self.poller else { return std::future::pending().await };
        let Probe { began, gpus, xids, blocks_resets } = poller.next().await;
        let before = self.inventory.clone();
        // The agent may have been restarted with other GPUs, as in a container.
        let missed = |uuid: &str| self.probed.is_some() || tasks.is_held(uuid);
        let (gpus, note) = match gpus {
            Ok(answers) => {
                let gpus = self.inventory.update(answers, missed);
                let gpus = self.with_instances(gpus);
                let note =
                    gpus.iter().find(|seen| seen.processes.is_none() && seen.gpu.condition == GpuCondition::Usable);
                let note = note.map(|seen| {
                    format!(
                        "the driver does not list the processes on GPU {}, so foreign ones go unseen",
                        seen.gpu.index
                    )
                });
                (Some(gpus), note.or(blocks_resets.then(|| BLOCKED_RESETS.to_owned())))
            }
            Err(Failure::NoDriver) if !self.inventory.has_gpus() => {
                (Some(Vec::new()), Some("no NVIDIA driver was found, so this is a CPU node".to_owned()))
            }
            Err(failure) => (None, Some(format!("its GPUs take no new task: {failure}"))),
        };
        if let Some(note) = note.as_ref().filter(|_| note != self.note) {
            tracing::warn!("{note}");
        }
        gpus.iter().flatten().for_each(|seen| self.note_if_clean(seen, began, tasks));
        gpus.iter().flatten().for_each(|seen| shares::stop_greedy_shares(seen, self.is_clean(&seen.gpu.uuid), tasks));
        (self.gpus, self.note, self.probed) = (gpus, note, Some(began));
        xids.into_iter().for_each(|(uuid, xid)| self.note_xid(&uuid, xid, tasks));
        self.note_recoveries();
        if self.inventory != before
            && let Err(error) = self.store.write_gpus(&self.inventory)
        {
            tracing::error!("cannot record the GPUs' faults, so a restart would forget them: {error}");
        }
    }

    /// Numbers the MIG instances after the GPUs. A GPU that did not answer keeps those that it had, in its own condition.
    fn with_instances(&self, mut gpus: Vec<SeenGpu>) -> Vec<SeenGpu> {
        let mut instances = Vec::new();
        for seen in &mut gpus {
            let (uuid, condition) = (&seen.gpu.uuid, seen.gpu.condition);
            let is_silent = matches!(condition, GpuCondition::Lost | GpuCondition::Unknown);
            let earlier = self.gpus.iter().flatten().filter(|each| each.gpu.instance.is_some() && each.card() == uuid);
            let silent = |each: &SeenGpu| SeenGpu { gpu: Gpu { condition, ..each.gpu.clone() }, ..SeenGpu::default() };
            instances.extend(earlier.filter(|_| is_silent).map(silent).chain(seen.instances.drain(..)));
        }
        for (index, mut instance) in (gpus.len()..MAX_GPUS_PER_NODE).zip(instances) {
            instance.gpu.index = index as u32;
            gpus.push(instance);
        }
        gpus
    }

    fn note_if_clean(&mut self, seen: &SeenGpu, probed: Instant, tasks: &Tasks) {
        let (uuid, used) = (&seen.gpu.uuid, seen.unowned_memory);
        let listed = seen.processes.as_deref().unwrap_or_default();
        // A process that is still below a shim is a neighbour's, since an ended task has none.
        let is_no_leftover =
            |process: &SeenProcess| self.is_ignored(process) || matches!(process.origin, Origin::Task(_));
        if seen.gpu.condition != GpuCondition::Usable || !listed.iter().all(is_no_leftover) {
            return;
        }
        let most = self.idle_memory.get(uuid).unwrap_or(&0).saturating_add(MEMORY_SLACK);
        let is_back = used.is_none_or(|used| used <= most);
        if is_back && self.released.get(uuid).is_some_and(|&ended| probed >= ended) {
            self.released.remove(uuid);
        }
        if self.is_clean(uuid) && !tasks.is_held(uuid) {
            self.idle_memory.extend(used.map(|used| (uuid.clone(), used)));
        }
    }

    fn note_xid(&mut self, uuid: &str, xid: u64, tasks: &mut Tasks) {
        match xids::classify(xid, self.inventory.reports_recovery_action(uuid)) {
            (Severity::Information, text) => tracing::info!("{uuid} reported {text}"),
            (Severity::JobError, text) => tasks.note_xid(uuid, text),
            (Severity::Conditional, text) => {
                self.conditional_xids.insert(uuid.to_owned(), (text.clone(), Instant::now()));
                tasks.note_xid(uuid, text);
            }
            (severity, text) => self.inventory.add_fault(uuid, text, severity == Severity::Lasting),
        }
    }

    /// Raises faults for new recovery actions. This runs after the XIDs are noted, since those name the cause.
    fn note_recoveries(&mut self) {
        self.conditional_xids.retain(|_, (_, at)| at.elapsed() < SAME_FAULT_WINDOW);
        for (uuid, recovery) in self.gpus.iter().flatten().filter_map(|seen| Some((&seen.gpu.uuid, seen.recovery?))) {
            if !self.inventory.note_recovery(uuid, recovery) || !recovery.needs_reset() {
                continue;
            }
            let is_known = |fault: Fault| Time::now().since(fault.at) < SAME_FAULT_WINDOW;
            let cause = self.conditional_xids.remove(uuid).map(|(xid, _)| xid);
            if let Some(reason) = cause.or(recovery.stops_work().then(|| "a fault that no XID names".to_owned()))
                && !self.inventory.fault(uuid).is_some_and(is_known)
            {
                self.inventory.add_fault(uuid, reason, false);
            }
        }
    }
}

fn simulated_gpus(node: &NodeName, simulated: &Simulated) -> Result<Vec<SeenGpu>> {
    ensure!(usize::from(simulated.gpus) <= MAX_GPUS_PER_NODE, "a node can have at most {MAX_GPUS_PER_NODE} GPUs");
    let gpu = |index: u8| Gpu {
        uuid: format!("SIMULATED-{node}-{index}"),
        index: index.into(),
        model: simulated.model.clone(),
        memory: simulated.memory,
        ..Gpu::default()
    };
    Ok((0..simulated.gpus).map(|index| SeenGpu { gpu: gpu(index), ..SeenGpu::default() }).collect())
}
