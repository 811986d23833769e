//! A fake `libnvidia-ml.so.1`, so that tests run the agent's real discovery code without a GPU.
//!
//! Every call reads the file named by `NVML_STAND_IN`. Each line is a GPU: a UUID, then any of these words.
//!
//! | Word | Effect |
//! |---|---|
//! | `compute=PID`, `graphics=PID` | a process uses it, and 1 GiB of its memory |
//! | `unsupported` | the calls for memory and utilisation answer NotSupported |
//! | `lost` | every call answers GpuLost |
//! | `broken` | counting the GPUs fails |
//! | `hang` | every call waits until the word is gone, including the one that starts NVML |
//! | `xid=N` | each one that is appended is an event for the event sets that are registered by then |
//! | `ecc=N` | its count of uncorrectable errors |
//! | `leaked=N` | GiB of memory in use by no process |
//! | `mig` | MIG is enabled |
//! | `instance=1g.10gb` | it has a MIG instance with this profile |
//! | `limits=PATH` | the limits that are set on cgroups' memory are appended to this file |
//! | `minor=N` | it is `/dev/nvidiaN`; the default is its index |
//! | `nvlink=N`, `switch=N` | it has NVLink to, or shares a PCIe switch with, the others of that number |
//! | `cpu=N` | a CPU below 64 that it is near |
//! | `recovery=N` | its recovery action; without this word the driver is too old to tell |
//! | `fabric=N`, `fabric-error=N` | the state and the status of its registration with Fabric Manager |
//! | `numa` | its memory is a NUMA node |
//! | `mismatch` | starting NVML fails with a version mismatch; one that has started goes on working |
//! | `eager` | starting NVML opens every GPU, whatever the flags |
//! | `cuda=N` | what `cuInit` returns, where this library is `libcuda.so.1` too |
//!
//! A process that has opened a GPU keeps a shared lock on `nvidiaN`, beside that file, until it ends. So a test
//! knows that a GPU could be reset when it can take an exclusive lock.

// nvml.h documents the safety requirements.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod fractions;
mod health;
mod init;
mod topology;

use std::ffi::{c_char, c_uint};

use fractions::INSTANCE_STEP;

const SUCCESS: c_uint = 0;
const NOT_SUPPORTED: c_uint = 3;
const INSUFFICIENT_SIZE: c_uint = 7;
const GPU_IS_LOST: c_uint = 15;
const UNKNOWN: c_uint = 999;
const GIB: u64 = 1 << 30;

#[repr(C)]
pub struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct Process {
    pid: c_uint,
    used_memory: u64,
    gpu_instance: c_uint,
    compute_instance: c_uint,
}

struct Gpu(String);

impl Gpu {
    fn uuid(&self) -> &str {
        self.0.split(' ').next().unwrap_or_default()
    }

    fn number(&self, kind: &str) -> Option<c_uint> {
        self.numbers(kind).pop()
    }

    fn has(&self, flag: &str) -> bool {
        self.0.split_whitespace().any(|word| word == flag)
    }

    fn numbers(&self, kind: &str) -> Vec<c_uint> {
        self.values(kind).filter_map(|value| value.parse().ok()).collect()
    }

    fn values(&self, kind: &str) -> impl Iterator<Item = &str> {
        self.0.split_whitespace().filter_map(move |word| word.strip_prefix(kind)?.strip_prefix('='))
    }
}

fn gpus() -> Option<Vec<Gpu>> {
    loop {
        let text = std::fs::read_to_string(std::env::var_os("NVML_STAND_IN")?).ok()?;
        let gpus: Vec<Gpu> = text.lines().map(|line| Gpu(line.to_owned())).collect();
        if !gpus.iter().any(|gpu| gpu.has("hang")) {
            return Some(gpus);
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// A handle is the GPU's index plus one.
fn with_gpu(handle: usize, answer: impl FnOnce(&Gpu) -> c_uint) -> c_uint {
    match gpus().unwrap_or_default().get(handle % INSTANCE_STEP - 1) {
        None => UNKNOWN,
        Some(gpu) if gpu.has("lost") => GPU_IS_LOST,
        Some(gpu) if handle < INSTANCE_STEP => answer(gpu),
        Some(gpu) => gpu.instance(handle / INSTANCE_STEP - 1).map_or(UNKNOWN, |instance| answer(&instance)),
    }
}

unsafe fn write_out<T>(destination: *mut T, value: T) -> c_uint {
    unsafe { destination.write(value) };
    SUCCESS
}

unsafe fn write_text(destination: *mut c_char, capacity: c_uint, text: &str) -> c_uint {
    let bytes = [text.as_bytes(), &[0]].concat();
    if bytes.len() > capacity as usize {
        return INSUFFICIENT_SIZE;
    }
    unsafe { destination.copy_from(bytes.as_ptr().cast(), bytes.len()) };
    SUCCESS
}

unsafe fn write_processes(handle: usize, kind: &str, count: *mut c_uint, list: *mut Process) -> c_uint {
    with_gpu(handle, |gpu| {
        let pids = gpu.numbers(kind);
        if pids.len() > unsafe { count.replace(pids.len() as c_uint) } as usize {
            return INSUFFICIENT_SIZE;
        }
        for (at, pid) in pids.into_iter().enumerate() {
            unsafe {
                write_out(list.add(at), Process { pid, used_memory: GIB, gpu_instance: !0, compute_instance: !0 })
            };
        }
        SUCCESS
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetCount_v2(count: *mut c_uint) -> c_uint {
    gpus()
        .filter(|gpus| !gpus.iter().any(|gpu| gpu.has("broken")))
        .map_or(UNKNOWN, |gpus| unsafe { write_out(count, gpus.len() as c_uint) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(handle: usize, uuid: *mut c_char, capacity: c_uint) -> c_uint {
    with_gpu(handle, |gpu| unsafe { write_text(uuid, capacity, gpu.uuid()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(handle: usize, name: *mut c_char, capacity: c_uint) -> c_uint {
    with_gpu(handle, |gpu| unsafe { write_text(name, capacity, &gpu.name()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: *mut Memory) -> c_uint {
    with_gpu(handle, |gpu| {
        let processes = (gpu.numbers("compute").len() + gpu.numbers("graphics").len()) as u64;
        let (total, used) = (gpu.memory(), (processes + u64::from(gpu.number("leaked").unwrap_or(0))) * GIB);
        let answer = Memory { version: 0, total, reserved: 0, free: total - used, used };
        if gpu.has("unsupported") { NOT_SUPPORTED } else { unsafe { write_out(memory, answer) } }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUtilizationRates(handle: usize, rates: *mut [c_uint; 2]) -> c_uint {
    with_gpu(handle, |gpu| {
        let percent = if gpu.numbers("compute").is_empty() { 0 } else { 97 };
        if gpu.has("unsupported") { NOT_SUPPORTED } else { unsafe { write_out(rates, [percent, 0]) } }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: usize,
    count: *mut c_uint,
    list: *mut Process,
) -> c_uint {
    unsafe { write_processes(handle, "compute", count, list) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    handle: usize,
    count: *mut c_uint,
    list: *mut Process,
) -> c_uint {
    unsafe { write_processes(handle, "graphics", count, list) }
}
