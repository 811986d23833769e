//! Asks the NVIDIA driver. Any call here may hang, so this runs on a thread of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use neap_common::hardware::{Gpu, GpuActivity, GpuCondition, MOST_GPUS_PER_NODE};
use neap_common::ids::TaskId;
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;

use crate::processes;

#[derive(Clone, Debug)]
pub struct Probe {
    /// `None` means unknown, not none.
    pub gpus: Option<Vec<SeenGpu>>,
    pub note: Option<String>,
}

#[derive(Clone, Debug)]
pub struct SeenGpu {
    pub gpu: Gpu,
    pub activity: GpuActivity,
    /// Compute processes only: a desktop's graphics do not count.
    pub processes: Vec<SeenProcess>,
}

#[derive(Clone, Debug)]
pub struct SeenProcess {
    pub pid: u32,
    pub program: Option<String>,
    pub memory_used: Option<u64>,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Task(TaskId),
    Stranger,
    /// It has just exited, or its id is from outside this container.
    Unknown,
}

pub struct Prober {
    state_dir: PathBuf,
    nvml: Option<Nvml>,
    /// A GPU that has fallen off the bus no longer tells its UUID.
    last_seen: BTreeMap<u32, Gpu>,
}

impl Prober {
    pub fn new(state_dir: PathBuf) -> Self {
        Self { state_dir, nvml: None, last_seen: BTreeMap::new() }
    }

    pub fn probe(&mut self) -> Probe {
        match self.probe_all() {
            Ok(probe) => probe,
            Err(NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound | NvmlError::DriverNotLoaded)
                if self.last_seen.is_empty() =>
            {
                Probe {
                    gpus: Some(Vec::new()),
                    note: Some("no NVIDIA driver was found, so this is a CPU node".to_owned()),
                }
            }
            Err(error) => {
                let note = format!("NVML failed ({error}), so its GPUs take no new task; try `nvidia-smi` on the node");
                Probe { gpus: None, note: Some(note) }
            }
        }
    }

    fn probe_all(&mut self) -> Result<Probe, NvmlError> {
        let nvml = self.nvml.take().map_or_else(Nvml::init, Ok)?;
        let mut note = None;
        let count = nvml.device_count()?.min(MOST_GPUS_PER_NODE as u32);
        let probe_gpu =
            |index| self.probe_gpu(&nvml, index, &mut note).unwrap_or_else(|error| self.failed(index, &error));
        let gpus: Vec<SeenGpu> = (0..count).map(probe_gpu).collect();
        self.last_seen = gpus.iter().map(|seen| (seen.gpu.index, seen.gpu.clone())).collect();
        self.nvml = Some(nvml);
        Ok(Probe { gpus: Some(gpus), note })
    }

    fn probe_gpu(&self, nvml: &Nvml, index: u32, note: &mut Option<String>) -> Result<SeenGpu, NvmlError> {
        let device = nvml.device_by_index(index)?;
        let memory = optional(device.memory_info())?;
        let gpu = Gpu {
            uuid: device.uuid()?,
            index,
            model: optional(device.name())?.unwrap_or_else(|| "unknown model".to_owned()),
            memory: memory.as_ref().map(|memory| memory.total),
            condition: GpuCondition::Usable,
        };
        let utilisation = optional(device.utilization_rates())?.map(|rates| rates.gpu);
        let processes = optional(device.running_compute_processes())?.unwrap_or_else(|| {
            *note = Some(format!("the driver does not list the processes on GPU {index}, so foreign ones go unseen"));
            Vec::new()
        });
        Ok(SeenGpu {
            gpu,
            activity: GpuActivity { memory_used: memory.map(|memory| memory.used), utilisation, processes: Vec::new() },
            processes: processes.iter().map(|process| self.identify(process)).collect(),
        })
    }

    fn failed(&self, index: u32, error: &NvmlError) -> SeenGpu {
        let condition = if matches!(error, NvmlError::GpuLost) { GpuCondition::Lost } else { GpuCondition::Unknown };
        let gpu = match self.last_seen.get(&index) {
            Some(known) => Gpu { condition, ..known.clone() },
            None => Gpu {
                uuid: format!("unknown-{index}"),
                index,
                model: "unknown model".to_owned(),
                memory: None,
                condition,
            },
        };
        SeenGpu { gpu, activity: GpuActivity::default(), processes: Vec::new() }
    }

    fn identify(&self, process: &ProcessInfo) -> SeenProcess {
        let pid = process.pid;
        let origin = match processes::task_of(pid, &self.state_dir) {
            Some(task) => Origin::Task(task),
            None if processes::parent(pid).is_none() || processes::has_own_pid_namespace() => Origin::Unknown,
            None => Origin::Stranger,
        };
        let memory_used = match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        };
        SeenProcess { pid, program: processes::program(pid), memory_used, origin }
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
