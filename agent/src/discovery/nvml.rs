//! Asks the NVIDIA driver. Any call here may hang, so this runs on a thread of its own.

use std::collections::BTreeMap;
use std::time::Instant;

use neap_common::hardware::{Gpu, GpuActivity, GpuCondition, MOST_GPUS_PER_NODE};
use neap_common::ids::TaskId;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::topology;
use crate::processes;
use crate::store::Store;

/// A faulty GPU can raise events without end.
const MOST_EVENTS: usize = 256;

pub struct Probe {
    pub began: Instant,
    /// By index. A GPU that does not answer has only a condition.
    pub gpus: Result<Vec<Result<SeenGpu, GpuCondition>>, NvmlError>,
    /// Those since the last probe, by UUID.
    pub xids: Vec<(String, u64)>,
}

#[derive(Clone, Debug, Default)]
pub struct SeenGpu {
    pub gpu: Gpu,
    pub activity: GpuActivity,
    /// Compute processes only: a desktop's graphics do not count. `None` if the driver does not list them.
    pub processes: Option<Vec<SeenProcess>>,
    /// In use by no process. `None` if the driver does not tell.
    pub unowned_memory: Option<u64>,
    /// Since the driver was loaded, or the GPU reset.
    pub uncorrectable_errors: Option<u64>,
    /// The N of `/dev/nvidiaN`, which need not be the index.
    pub minor: Option<u32>,
    pub near_cpus: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct SeenProcess {
    pub pid: u32,
    pub program: Option<String>,
    pub memory_used: Option<u64>,
    pub origin: Origin,
    /// Anyone can choose a program's name, so it is believed only of a system account, or the agent's own.
    pub is_trusted: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Task(TaskId),
    Stranger,
    /// It has just exited, or its id is from outside this container.
    Unknown,
}

/// Probes for as long as `deliver` returns true. It is also what waits between probes.
pub fn keep_probing(store: &Store, mut deliver: impl FnMut(Probe) -> bool) {
    let mut goes_on = true;
    while goes_on {
        let began = Instant::now();
        goes_on = match Nvml::init() {
            Ok(nvml) => {
                Session { nvml: &nvml, store, events: BTreeMap::new(), layout: Default::default() }.run(&mut deliver)
            }
            Err(error) => deliver(Probe { began, gpus: Err(error), xids: Vec::new() }),
        };
    }
}

pub fn is_driver_absent(error: &NvmlError) -> bool {
    matches!(error, NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound | NvmlError::DriverNotLoaded)
}

struct Session<'a> {
    nvml: &'a Nvml,
    store: &'a Store,
    /// One set for each GPU, since a failed registration frees the whole set.
    events: BTreeMap<String, EventSet<'a>>,
    /// The GPUs' UUIDs by index, and the distances that were measured between those.
    layout: (Vec<Option<String>>, Vec<Vec<u8>>),
}

impl<'a> Session<'a> {
    /// Until NVML fails, and must be started afresh. Returns what `deliver` last did.
    fn run(mut self, deliver: &mut impl FnMut(Probe) -> bool) -> bool {
        loop {
            let (began, gpus) = (Instant::now(), self.look());
            let has_failed = gpus.is_err();
            // Events are read last, so that they include any that ended a process which is no longer listed.
            let goes_on = deliver(Probe { began, gpus, xids: self.take_xids() });
            if has_failed || !goes_on {
                return goes_on;
            }
        }
    }

    fn look(&mut self) -> Result<Vec<Result<SeenGpu, GpuCondition>>, NvmlError> {
        let count = self.nvml.device_count()?.min(MOST_GPUS_PER_NODE as u32);
        let condition =
            |error| if matches!(error, NvmlError::GpuLost) { GpuCondition::Lost } else { GpuCondition::Unknown };
        let mut gpus: Vec<_> = (0..count).map(|index| self.look_at(index).map_err(condition)).collect();
        let uuids: Vec<_> = gpus.iter().map(|seen| Some(seen.as_ref().ok()?.gpu.uuid.clone())).collect();
        if uuids != self.layout.0 {
            self.layout = (uuids, topology::distances(self.nvml, count));
        }
        for (seen, distances) in gpus.iter_mut().zip(&self.layout.1) {
            seen.iter_mut().for_each(|seen| seen.gpu.distances.clone_from(distances));
        }
        Ok(gpus)
    }

    fn look_at(&mut self, index: u32) -> Result<SeenGpu, NvmlError> {
        let device = self.nvml.device_by_index(index)?;
        let is_split = optional(device.mig_mode())?.is_some_and(|mode| mode.current == 1);
        let memory = optional(device.memory_info())?;
        let gpu = Gpu {
            uuid: device.uuid()?,
            index,
            model: optional(device.name())?.unwrap_or_else(|| "unknown model".to_owned()),
            memory: memory.as_ref().map(|memory| memory.total),
            condition: if is_split { GpuCondition::Mig } else { GpuCondition::Usable },
            ..Gpu::default()
        };
        self.listen_to(&gpu.uuid, &device);
        let utilisation = optional(device.utilization_rates())?.map(|rates| rates.gpu);
        let processes = optional(device.running_compute_processes())?;
        let graphics = device.running_graphics_processes().unwrap_or_default();
        // A process may be in both lists.
        let owned: Option<BTreeMap<u32, u64>> =
            processes.iter().flatten().chain(&graphics).map(|each| Some((each.pid, memory_of(each)?))).collect();
        Ok(SeenGpu {
            gpu,
            unowned_memory: memory
                .as_ref()
                .zip(owned)
                .map(|(all, owned)| all.used.saturating_sub(owned.values().sum())),
            activity: GpuActivity { memory_used: memory.map(|memory| memory.used), utilisation, processes: Vec::new() },
            processes: processes.map(|listed| listed.iter().map(|process| self.identify(process)).collect()),
            uncorrectable_errors: device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok(),
            minor: optional(device.minor_number())?,
            near_cpus: topology::near_cpus(&device),
        })
    }

    /// Some cards have no events. One that fails to register is tried again at the next probe.
    fn listen_to(&mut self, uuid: &str, device: &Device<'a>) {
        if !self.events.contains_key(uuid)
            && let Ok(set) = self.nvml.create_event_set()
            && let Ok(set) = device.register_events(EventTypes::CRITICAL_XID_ERROR, set)
        {
            self.events.insert(uuid.to_owned(), set);
        }
    }

    fn take_xids(&self) -> Vec<(String, u64)> {
        let mut xids = Vec::new();
        for (uuid, set) in &self.events {
            for event in std::iter::from_fn(|| set.wait(0).ok()).take(MOST_EVENTS) {
                if let Some(XidError::Value(xid)) = event.event_data {
                    xids.push((uuid.clone(), xid));
                }
            }
        }
        xids.dedup();
        xids
    }

    fn identify(&self, process: &ProcessInfo) -> SeenProcess {
        let pid = process.pid;
        let origin = match processes::task_of(pid, self.store) {
            Some(task) => Origin::Task(task),
            None if processes::parent(pid).is_none() || processes::has_own_pid_namespace() => Origin::Unknown,
            None => Origin::Stranger,
        };
        SeenProcess {
            pid,
            program: processes::program(pid),
            memory_used: memory_of(process),
            origin,
            is_trusted: processes::is_trusted(pid),
        }
    }
}

fn memory_of(process: &ProcessInfo) -> Option<u64> {
    match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    }
}

/// A card or driver that lacks a call is still a working GPU.
fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(
            NvmlError::NotSupported
            | NvmlError::NoPermission
            | NvmlError::FunctionNotFound
            | NvmlError::FailedToLoadSymbol(_),
        ) => Ok(None),
        other => other.map(Some),
    }
}
