//! Starting NVML and CUDA, and opening GPUs.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;

use crate::{Gpu, SUCCESS, gpus, with_gpu, write_out};

const NO_ATTACH: c_uint = 2;
const VERSION_MISMATCH: c_uint = 18;

static OPEN: Mutex<BTreeMap<c_uint, Option<File>>> = Mutex::new(BTreeMap::new());

fn open(index: c_uint, gpu: &Gpu) {
    let minor = gpu.number("minor").unwrap_or(index);
    OPEN.lock().unwrap().entry(minor).or_insert_with(|| {
        let device = PathBuf::from(std::env::var_os("NVML_STAND_IN")?).with_file_name(format!("nvidia{minor}"));
        File::create(device).ok().filter(|file| file.lock_shared().is_ok())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInitWithFlags(flags: c_uint) -> c_uint {
    let gpus = gpus().unwrap_or_default();
    if gpus.iter().any(|gpu| gpu.has("mismatch")) {
        return VERSION_MISMATCH;
    }
    if flags & NO_ATTACH == 0 || gpus.iter().any(|gpu| gpu.has("eager")) {
        (0..).zip(&gpus).for_each(|(index, gpu)| open(index, gpu));
    }
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> c_uint {
    nvmlInitWithFlags(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> c_uint {
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, handle: *mut usize) -> c_uint {
    with_gpu(index as usize + 1, |gpu| {
        open(index, gpu);
        unsafe { write_out(handle, index as usize + 1) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: c_uint) -> c_uint {
    gpus().unwrap_or_default().iter().find_map(|gpu| gpu.number("cuda")).unwrap_or(SUCCESS)
}
