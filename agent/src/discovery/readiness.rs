//! Whether CUDA would work on a GPU that answers: the driver's recovery action, and Fabric Manager.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use nix::libc;
use nvml_wrapper::Device;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::nvml_try;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use serde::{Deserialize, Serialize};

pub const AWAITS_FABRIC_MANAGER: &str =
    "Fabric Manager has not registered it; start nvidia-fabricmanager, of the same version as the driver";

/// The recovery action that the driver requests for a GPU: `nvmlDeviceGpuRecoveryAction_t`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Recovery(u64);

impl Recovery {
    const NONE: u64 = 0;
    const GPU_RESET: u64 = 1;
    const NODE_REBOOT: u64 = 2;
    const DRAIN_P2P: u64 = 3;
    const DRAIN_AND_RESET: u64 = 4;
    const RECOVER_IMEX_DOMAIN: u64 = 5;

    /// Reads the action, or returns `None` if the driver is too old to report it.
    pub fn of(device: &Device) -> Option<Self> {
        let sample = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).ok()?.pop()?.ok()?;
        match sample.value.ok()? {
            SampleValue::U32(action) => Some(Self(action.into())),
            SampleValue::U64(action) => Some(Self(action)),
            SampleValue::I64(action) => action.try_into().ok().map(Self),
            SampleValue::F64(_) => None,
        }
    }

    pub fn needs_reset(self) -> bool {
        !matches!(self.0, Self::NONE | Self::RECOVER_IMEX_DOMAIN)
    }

    /// Whether running work must stop too. Under the other actions it may finish.
    pub fn stops_work(self) -> bool {
        self.needs_reset() && self.0 != Self::DRAIN_AND_RESET
    }

    pub fn demand(self) -> Option<String> {
        let demand = match self.0 {
            Self::NONE => return None,
            Self::GPU_RESET => "a reset, with `nvidia-smi -r`",
            Self::NODE_REBOOT => "a reboot of the node",
            Self::DRAIN_P2P => "an end to traffic between the GPUs; drain the node",
            Self::DRAIN_AND_RESET => "a reset once it is idle, with `nvidia-smi -r`",
            Self::RECOVER_IMEX_DOMAIN => "its IMEX domain to be recovered; see nvidia-imex",
            other => return Some(format!("the driver asks for recovery action {other}; see `nvidia-smi -q`")),
        };
        Some(format!("the driver asks for {demand}"))
    }
}

/// The outcome of the GPU's registration with Fabric Manager, with the remedy on failure. `None` if it needs none, or
/// is older than Hopper.
pub fn registration(device: &Device) -> Option<Result<(), String>> {
    const NOT_SUPPORTED: u8 = 0;
    const COMPLETED: u8 = 3;
    // nvml-wrapper lacks this call. Its successor, which takes a version, is only in newer drivers.
    let get = device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    // SAFETY: `nvmlGpuFabricInfo_t` is plain numbers, and the handle is live.
    let info = unsafe {
        let mut info = std::mem::zeroed();
        nvml_try(get(device.handle(), &raw mut info)).ok()?;
        info
    };
    match info.state {
        NOT_SUPPORTED => None,
        COMPLETED => Some(nvml_try(info.status).map_err(|error| {
            format!("Fabric Manager could not register it ({error}); see /var/log/fabricmanager.log")
        })),
        _ => Some(Err(AWAITS_FABRIC_MANAGER.to_owned())),
    }
}

/// Asks CUDA whether it waits for Fabric Manager, which NVML cannot tell before Hopper. This leaves every GPU open
/// until the process exits.
pub fn cuda_awaits_fabric_manager() -> bool {
    const CUDA_ERROR_SYSTEM_NOT_READY: c_int = 802;
    // SAFETY: this is NVIDIA's library, which is never unloaded, and the signature in cuda.h.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            return false;
        }
        let init: Option<unsafe extern "C" fn(c_uint) -> c_int> =
            std::mem::transmute(libc::dlsym(library, c"cuInit".as_ptr()));
        init.is_some_and(|init| init(0) == CUDA_ERROR_SYSTEM_NOT_READY)
    }
}
