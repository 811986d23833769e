//! The driver's own limit on the GPU memory of a cgroup, which it has from R615. nvml-wrapper lacks the call.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::libc;
use nvml_wrapper::error::nvml_try;

/// `nvmlSetMemoryLimits_v1_t`.
#[repr(C)]
struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

type SetLimits = unsafe extern "C" fn(device: *mut c_void, limits: *mut Limits) -> c_uint;

/// The call, if NVML is loaded and has it.
fn find() -> Option<SetLimits> {
    // SAFETY: nothing new is loaded, and the signature is that in nvml.h.
    unsafe {
        let library = libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let call = (!library.is_null()).then(|| libc::dlsym(library, c"nvmlDeviceSetMemoryLimits_v1".as_ptr()))?;
        libc::dlclose(library);
        std::mem::transmute::<*mut c_void, Option<SetLimits>>(call)
    }
}

pub fn is_supported() -> bool {
    find().is_some()
}

pub fn set(uuid: &str, cgroup: &Path, bytes: u64) -> Result<()> {
    let nvml = super::nvml::start(true)?;
    let (device, cgroup) = (nvml.device_by_uuid(uuid)?, CString::new(cgroup.as_os_str().as_bytes())?);
    let set = find().context("the driver has no such limit")?;
    // The driver adds a soft limit to the cgroup's ancestors, and leaves it there when the cgroup is removed.
    let mut limits = Limits { cgroup: cgroup.as_ptr(), soft: 0, hard: bytes };
    // SAFETY: the handle and the path are live, and NVML stays loaded.
    Ok(nvml_try(unsafe { set(device.handle().cast(), &raw mut limits) })?)
}
