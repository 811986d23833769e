//! A real CUDA process, through the driver's own library, so that no toolkit is needed.

use std::ffi::{c_int, c_void};

use anyhow::{Context, Result, ensure};
use libloading::Library;

pub const HELD_MIB: u64 = 1024;
const NO_DEVICE: c_int = 100;

/// Calls a driver function. Each use must give the signature in cuda.h, and pointers to live locals of those types.
macro_rules! call {
    ($driver:expr, $name:literal, $($argument:expr => $kind:ty),*) => {{
        let status = unsafe { $driver.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name.as_bytes())?($($argument),*) };
        ensure!(status == 0, "{} failed with CUDA error {status}", $name);
    }};
}

/// Loads and initialises the CUDA driver. Returns `None` if CUDA finds no GPU.
fn start() -> Result<Option<Library>> {
    // SAFETY: this is NVIDIA's library, and the signature in cuda.h.
    let driver = unsafe { Library::new("libcuda.so.1") }.context("cannot load the CUDA driver")?;
    let status = unsafe { driver.get::<unsafe extern "C" fn(u32) -> c_int>(b"cuInit")?(0) };
    ensure!(status == 0 || status == NO_DEVICE, "cuInit failed with CUDA error {status}");
    Ok((status == 0).then_some(driver))
}

/// Makes the GPU of this number the current one, takes memory on it, and returns its UUID.
fn occupy(driver: &Library, number: c_int) -> Result<String> {
    let (mut device, mut context, mut memory, mut uuid) = (0, std::ptr::null_mut(), 0, [0; 16]);
    call!(driver, "cuDeviceGet", &mut device => *mut c_int, number => c_int);
    call!(driver, "cuDeviceGetUuid", &mut uuid => *mut [u8; 16], device => c_int);
    call!(driver, "cuDevicePrimaryCtxRetain", &mut context => *mut *mut c_void, device => c_int);
    call!(driver, "cuCtxSetCurrent", context => *mut c_void);
    call!(driver, "cuMemAlloc_v2", &mut memory => *mut u64, (HELD_MIB << 20) as usize => usize);
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    Ok(format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]))
}

/// Takes memory on the first visible GPU, prints that GPU's UUID, and waits to be stopped.
pub fn hold() -> Result<()> {
    let driver = start()?.context("CUDA finds no GPU")?;
    println!("{}", occupy(&driver, 0)?);
    loop {
        std::thread::park();
    }
}

/// Prints the UUIDs of the GPUs that this process can use, in CUDA's order.
pub fn list() -> Result<()> {
    let (mut count, mut uuids) = (0, Vec::new());
    if let Some(driver) = start()? {
        call!(driver, "cuDeviceGetCount", &mut count => *mut c_int);
        uuids = (0..count).map(|number| occupy(&driver, number)).collect::<Result<_>>()?;
    }
    println!("{}", uuids.join(","));
    Ok(())
}
