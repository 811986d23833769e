//! MIG instances, and the driver's limit on a cgroup's memory.

use std::ffi::{CStr, c_char, c_uint};
use std::io::Write;

use crate::{GIB, Gpu, SUCCESS, UNKNOWN, gpus, with_gpu, write_out};

/// An instance's handle is its parent's, plus this times one more than its index.
pub const INSTANCE_STEP: usize = 256;
const MAX_INSTANCES: c_uint = 7;
const NOT_FOUND: c_uint = 6;

impl Gpu {
    pub fn instance(&self, index: usize) -> Option<Self> {
        let profile = self.values("instance").nth(index)?;
        Some(Self(format!("MIG-{}-{index} profile={profile} number={index}", self.uuid())))
    }

    pub fn name(&self) -> String {
        self.values("profile").fold("Stand-in GPU".to_owned(), |name, profile| format!("{name} MIG {profile}"))
    }

    pub fn memory(&self) -> u64 {
        let of_profile =
            self.values("profile").find_map(|name| name.split_once('.')?.1.strip_suffix("gb")?.parse().ok());
        of_profile.unwrap_or(80) * GIB
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMaxMigDeviceCount(handle: usize, count: *mut c_uint) -> c_uint {
    with_gpu(handle, |_| unsafe { write_out(count, MAX_INSTANCES) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(handle: usize, index: c_uint, its: *mut usize) -> c_uint {
    let (index, found) = (index as usize, |index: usize| handle + INSTANCE_STEP * (index + 1));
    with_gpu(handle, |gpu| gpu.instance(index).map_or(NOT_FOUND, |_| unsafe { write_out(its, found(index)) }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetGpuInstanceId(handle: usize, id: *mut c_uint) -> c_uint {
    with_gpu(handle, |gpu| gpu.number("number").map_or(UNKNOWN, |number| unsafe { write_out(id, number + 1) }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeInstanceId(handle: usize, id: *mut c_uint) -> c_uint {
    with_gpu(handle, |_| unsafe { write_out(id, 0) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: *mut usize) -> c_uint {
    let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
    let found = gpus().unwrap_or_default().iter().position(|gpu| gpu.uuid() == uuid);
    found.map_or(NOT_FOUND, |index| unsafe { write_out(handle, index + 1) })
}

#[repr(C)]
pub struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

/// It limits nothing. It appends the request to the file that `limits=PATH` names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceSetMemoryLimits_v1(handle: usize, limits: *const Limits) -> c_uint {
    with_gpu(handle, |gpu| {
        let Limits { cgroup, soft, hard } = unsafe { limits.read() };
        let line = format!("{} {} {soft} {hard}\n", gpu.uuid(), unsafe { CStr::from_ptr(cgroup) }.to_string_lossy());
        let file =
            gpu.values("limits").find_map(|path| std::fs::File::options().create(true).append(true).open(path).ok());
        file.and_then(|mut file| file.write_all(line.as_bytes()).ok()).map_or(UNKNOWN, |()| SUCCESS)
    })
}
