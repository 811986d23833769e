//! How the GPUs are connected to each other, and to the CPUs.

use std::ffi::c_ulong;

use neap_spec::hardware::Gpu;
use nix::sched::CpuSet;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::{Device, Nvml};

/// The distances between the GPUs, with a row for each, by index.
pub fn distances(nvml: &Nvml, count: u32) -> Vec<Vec<u8>> {
    let between = |from, to| if from == to { 0 } else { distance(nvml, from, to).unwrap_or(Gpu::FARTHEST) };
    (0..count).map(|from| (0..count).map(|to| between(from, to)).collect()).collect()
}

fn distance(nvml: &Nvml, from: u32, to: u32) -> Option<u8> {
    let (from, to) = (nvml.device_by_index(from).ok()?, nvml.device_by_index(to).ok()?);
    // Unlike the links' own peers, this also sees through an NVSwitch.
    if matches!(from.p2p_status(&to, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok)) {
        return Some(0);
    }
    Some(match from.topology_common_ancestor(to).ok()? {
        TopologyLevel::Internal => 1,
        TopologyLevel::Single => 2,
        TopologyLevel::Multiple => 3,
        TopologyLevel::HostBridge => 4,
        TopologyLevel::Node => 5,
        TopologyLevel::System => Gpu::FARTHEST,
    })
}

/// The CPUs near a GPU. Empty if the driver does not say.
pub fn near_cpus(device: &Device) -> Vec<usize> {
    const BITS: usize = c_ulong::BITS as usize;
    let words = device.cpu_affinity(CpuSet::count() / BITS).unwrap_or_default();
    (0..words.len() * BITS).filter(|cpu| words[cpu / BITS] >> (cpu % BITS) & 1 == 1).collect()
}
