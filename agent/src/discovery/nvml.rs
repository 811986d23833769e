//! Queries the NVIDIA driver through NVML. Any call here may hang, so this runs in a [prober](super::prober).

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use neap_spec::hardware::{Gpu, GpuActivity, GpuCondition, MAX_GPUS_PER_NODE};
use neap_spec::ids::TaskId;
use nvml_wrapper::bitmasks::InitFlags;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, EventSet, Nvml};
use serde::{Deserialize, Serialize};

use super::prober::Query;
use super::readiness::{self, Recovery};
use super::{memory_limit, mig, topology};
use crate::processes;
use crate::store::Store;

/// The most events read at once, since a faulty GPU can raise them without end.
const MAX_EVENTS: usize = 256;
const NVIDIA_MAJOR: u32 = 195;

/// The GPUs by index. One that did not answer, or was skipped, has only a condition.
pub type Answers = Vec<Result<SeenGpu, GpuCondition>>;
/// The inode and modification time of the NVML library that a new process would load.
pub type Library = (u64, i64);

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub gpus: Result<Answers, Failure>,
    /// The XIDs since the last answer, each with its GPU's UUID.
    pub xids: Vec<(String, u64)>,
    /// The N of each `/dev/nvidiaN` that the prober has open. Empty unless it was asked to skip some GPUs.
    pub open_minors: BTreeSet<u32>,
    pub library: Option<Library>,
    /// Whether CUDA is waiting for Fabric Manager, if the prober was asked to try it.
    pub awaits_fabric_manager: Option<bool>,
}

impl From<Failure> for Answer {
    fn from(failure: Failure) -> Self {
        let (xids, open_minors, library, awaits_fabric_manager) = Default::default();
        Self { gpus: Err(failure), xids, open_minors, library, awaits_fabric_manager }
    }
}

/// Why NVML cannot be used. Each message gives the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("the NVIDIA driver is gone; try `nvidia-smi` on the node")]
    NoDriver,
    #[error(
        "the NVIDIA driver's library and kernel module differ, as after an upgrade; reboot the node, or load the \
         module again"
    )]
    VersionMismatch,
    #[error("NVML failed ({0}); try `nvidia-smi` on the node")]
    Other(String),
}

impl From<NvmlError> for Failure {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound | NvmlError::DriverNotLoaded => Self::NoDriver,
            NvmlError::LibRmVersionMismatch => Self::VersionMismatch,
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(format!("no process could be started for it: {error}"))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SeenGpu {
    pub gpu: Gpu,
    pub activity: GpuActivity,
    /// The compute processes, without a desktop's graphics. `None` if the driver does not list them.
    pub processes: Option<Vec<SeenProcess>>,
    /// The memory in use by no process. `None` if the driver does not say, or the kernel also uses the memory, as on
    /// GH200.
    pub unowned_memory: Option<u64>,
    /// The count since the driver was loaded, or the GPU was reset.
    pub uncorrectable_errors: Option<u64>,
    pub recovery: Option<Recovery>,
    /// Whether NVML reports the GPU's registration with Fabric Manager.
    pub reports_fabric_state: bool,
    /// The N of `/dev/nvidiaN`, which need not be the index.
    pub minor: Option<u32>,
    /// For a MIG instance, the N of its two `/dev/nvidia-caps/nvidia-capN`.
    pub capabilities: Option<[u32; 2]>,
    pub near_cpus: Vec<usize>,
    /// Whether the driver can limit a cgroup's memory.
    pub can_limit_memory: bool,
    pub instances: Vec<Self>,
}

impl SeenGpu {
    /// The UUID of this GPU, or of this instance's parent.
    pub fn card(&self) -> &str {
        self.gpu.instance.as_ref().map_or(&self.gpu.uuid, |instance| &instance.parent)
    }

    /// The files that a task needs for it. `None` if the driver does not tell them all.
    pub fn devices(&self) -> Option<Vec<String>> {
        let capabilities = if self.gpu.instance.is_some() { Some(self.capabilities?) } else { None };
        let capabilities =
            capabilities.into_iter().flatten().map(|minor| format!("/dev/nvidia-caps/nvidia-cap{minor}"));
        Some([format!("/dev/char/{NVIDIA_MAJOR}:{}", self.minor?)].into_iter().chain(capabilities).collect())
    }

    pub fn identify_processes(&mut self, store: &Store) {
        self.processes.iter_mut().flatten().for_each(|process| process.identify(store));
        self.instances.iter_mut().for_each(|instance| instance.identify_processes(store));
    }

    pub fn note_obstacle(&mut self, obstacle: Option<String>) {
        self.instances.iter_mut().for_each(|instance| instance.note_obstacle(obstacle.clone()));
        if self.gpu.condition == GpuCondition::Usable && obstacle.is_some() {
            (self.gpu.condition, self.gpu.obstacle) = (GpuCondition::Unready, obstacle);
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SeenProcess {
    pub pid: u32,
    pub memory_used: Option<u64>,
    /// [`Self::identify`] fills in this field and the following ones.
    pub program: Option<String>,
    pub origin: Origin,
    /// Whether to believe `program`. Anyone can choose a name, so only system accounts and the agent's are trusted.
    pub is_trusted: bool,
}

impl From<&ProcessInfo> for SeenProcess {
    fn from(process: &ProcessInfo) -> Self {
        Self { pid: process.pid, memory_used: memory_of(process), ..Self::default() }
    }
}

impl SeenProcess {
    /// Finds the process's task and program. This reads `/proc`, which can block.
    fn identify(&mut self, store: &Store) {
        let pid = self.pid;
        self.origin = match processes::task_of(pid, store) {
            Some(task) => Origin::Task(task),
            None if processes::parent(pid).is_none() || processes::has_own_pid_namespace() => Origin::Unknown,
            None => Origin::Foreign,
        };
        (self.program, self.is_trusted) = (processes::program(pid), processes::is_trusted(pid));
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Origin {
    Task(TaskId),
    Foreign,
    /// The process has just exited, or its id is from outside this container.
    #[default]
    Unknown,
}

/// Initialises NVML. With `is_lazy`, it is asked to open each GPU only on first use.
pub fn start(is_lazy: bool) -> Result<Nvml, Failure> {
    Ok(if is_lazy { Nvml::init_with_flags(InitFlags::NO_ATTACH) } else { Nvml::init() }?)
}

pub struct Session<'a> {
    nvml: &'a Nvml,
    /// The path of the NVML library.
    library: Option<PathBuf>,
    /// One set for each GPU, since a failed registration frees the whole set.
    events: BTreeMap<String, EventSet<'a>>,
    /// The GPUs' UUIDs by index, and the distances that were measured between those.
    layout: (Vec<Option<String>>, Vec<Vec<u8>>),
}

impl<'a> Session<'a> {
    pub fn new(nvml: &'a Nvml) -> Self {
        let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let mapped =
            maps.lines().filter(|line| line.contains("/libnvidia-ml.so")).find_map(|line| line.get(line.find('/')?..));
        let library = mapped.map(|file| Path::new(file).with_file_name("libnvidia-ml.so.1"));
        Self { nvml, library, events: BTreeMap::new(), layout: Default::default() }
    }

    pub fn answer(&mut self, Query { skipped, tries_cuda }: &Query) -> Answer {
        let gpus = self.query_gpus(skipped).map_err(Failure::from);
        let file = self.library.as_ref().and_then(|file| fs::metadata(file).ok());
        let needs_cuda = |gpus: &Answers| !gpus.iter().flatten().any(|seen| seen.reports_fabric_state);
        let tried = gpus.as_ref().ok().filter(|_| *tries_cuda);
        Answer {
            awaits_fabric_manager: tried.map(|gpus| needs_cuda(gpus) && readiness::cuda_awaits_fabric_manager()),
            gpus,
            // Events are read last, so that they include any that ended a process which is no longer listed.
            xids: self.take_xids(),
            open_minors: if skipped.is_empty() { BTreeSet::new() } else { open_minors() },
            library: file.map(|file| (file.ino(), file.mtime())),
        }
    }

    fn query_gpus(&mut self, skipped: &BTreeSet<u32>) -> Result<Answers, NvmlError> {
        let count = self.nvml.device_count()?.min(MAX_GPUS_PER_NODE as u32);
        let condition =
            |error| if matches!(error, NvmlError::GpuLost) { GpuCondition::Lost } else { GpuCondition::Unknown };
        let query = |index| match skipped.contains(&index) {
            true => Err(GpuCondition::Unknown),
            false => self.query_gpu(index).map_err(condition),
        };
        let mut gpus: Answers = (0..count).map(query).collect();
        if !skipped.is_empty() {
            return Ok(gpus);
        }
        let uuids: Vec<_> = gpus.iter().map(|seen| Some(seen.as_ref().ok()?.gpu.uuid.clone())).collect();
        if uuids != self.layout.0 {
            self.layout = (uuids, topology::distances(self.nvml, count));
        }
        for (seen, distances) in gpus.iter_mut().zip(&self.layout.1) {
            seen.iter_mut().for_each(|seen| seen.gpu.distances.clone_from(distances));
        }
        Ok(gpus)
    }

    fn query_gpu(&mut self, index: u32) -> Result<SeenGpu, NvmlError> {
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
        let owned = owned.filter(|_| device.numa_node_id().is_err());
        let (recovery, registration) = (Recovery::of(&device), readiness::registration(&device));
        let mut seen = SeenGpu {
            gpu,
            recovery,
            reports_fabric_state: registration.is_some(),
            unowned_memory: memory
                .as_ref()
                .zip(owned)
                .map(|(all, owned)| all.used.saturating_sub(owned.values().sum())),
            activity: GpuActivity { memory_used: memory.map(|memory| memory.used), utilisation, processes: Vec::new() },
            processes: processes.map(|listed| listed.iter().map(SeenProcess::from).collect()),
            uncorrectable_errors: device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok(),
            minor: optional(device.minor_number())?,
            near_cpus: topology::near_cpus(&device),
            can_limit_memory: memory_limit::is_supported(),
            ..SeenGpu::default()
        };
        if is_split {
            seen.instances = mig::instances(&device, &seen)?;
        }
        seen.note_obstacle(recovery.and_then(Recovery::demand).or(registration.and_then(Result::err)));
        Ok(seen)
    }

    /// Subscribes to a GPU's XIDs. Some cards have no events; a failure is retried at the next probe.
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
            for event in std::iter::from_fn(|| set.wait(0).ok()).take(MAX_EVENTS) {
                if let Some(XidError::Value(xid)) = event.event_data {
                    xids.push((uuid.clone(), xid));
                }
            }
        }
        xids.dedup();
        xids
    }
}

fn open_minors() -> BTreeSet<u32> {
    let files = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().flat_map(|fd| fs::read_link(fd.path()));
    files.filter_map(|file| file.file_name()?.to_str()?.strip_prefix("nvidia")?.parse().ok()).collect()
}

fn memory_of(process: &ProcessInfo) -> Option<u64> {
    match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    }
}

/// Turns "not supported" into `None`, since a GPU whose driver lacks a call still works.
pub fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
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
