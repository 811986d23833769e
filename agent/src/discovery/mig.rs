//! Lists a GPU's MIG instances. It changes nothing about them.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::fs;

use neap_spec::amount::Amount;
use neap_spec::hardware::{Gpu, GpuActivity, GpuCondition, Instance};
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_try};

use super::nvml::{SeenGpu, SeenProcess, optional};

/// The minor number of each file in `/dev/nvidia-caps`, by the name of what it gives access to.
const CAPABILITIES: &str = "/proc/driver/nvidia-caps/mig-minors";

pub fn instances(device: &Device, parent: &SeenGpu) -> Result<Vec<SeenGpu>, NvmlError> {
    let (mut all, minors) = (Vec::new(), fs::read_to_string(CAPABILITIES).unwrap_or_default());
    for index in 0..optional(device.mig_device_count())?.unwrap_or(0) {
        match device.mig_device_by_index(index).and_then(|instance| query(&instance, parent, &minors)) {
            Ok(instance) => all.push(instance),
            // Instances need not have consecutive numbers, and one may be destroyed meanwhile.
            Err(NvmlError::NotFound | NvmlError::InvalidArg | NvmlError::NoPermission) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(all)
}

fn query(device: &Device, parent: &SeenGpu, minors: &str) -> Result<SeenGpu, NvmlError> {
    // Such as `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
    let (name, memory) = (device.name()?, device.memory_info()?);
    let instance = Instance {
        profile: name.rsplit(' ').next().unwrap_or_default().to_owned(),
        parent: parent.gpu.uuid.clone(),
        size: parent.gpu.memory.map_or(Amount::ONE, |all| Amount::ratio(memory.total, all)).min(Amount::ONE),
    };
    let gpu = Gpu {
        uuid: device.uuid()?,
        model: parent.gpu.model.clone(),
        memory: Some(memory.total),
        condition: GpuCondition::Usable,
        instance: Some(instance),
        ..Gpu::default()
    };
    let library = device.nvml().lib();
    let id = |call: Option<&unsafe extern "C" fn(_, *mut c_uint) -> _>| {
        let mut id = 0;
        // SAFETY: the handle is live, and the call only writes the number.
        nvml_try(unsafe { call?(device.handle(), &raw mut id) }).ok().map(|()| id)
    };
    let ids = id(library.nvmlDeviceGetGpuInstanceId.as_ref().ok())
        .zip(id(library.nvmlDeviceGetComputeInstanceId.as_ref().ok()));
    Ok(SeenGpu {
        gpu,
        activity: GpuActivity { memory_used: Some(memory.used), ..GpuActivity::default() },
        processes: optional(device.running_compute_processes())?.map(|all| all.iter().map(SeenProcess::from).collect()),
        minor: parent.minor,
        capabilities: parent.minor.zip(ids).and_then(|(minor, ids)| capabilities(minors, minor, ids)),
        near_cpus: parent.near_cpus.clone(),
        ..SeenGpu::default()
    })
}

/// The minor numbers that give access to a GPU instance, and to a compute instance in it.
fn capabilities(minors: &str, gpu: u32, (outer, inner): (u32, u32)) -> Option<[u32; 2]> {
    let find = |name: String| minors.lines().find_map(|line| line.strip_prefix(&name)?.trim().parse().ok());
    Some([find(format!("gpu{gpu}/gi{outer}/access "))?, find(format!("gpu{gpu}/gi{outer}/ci{inner}/access "))?])
}
