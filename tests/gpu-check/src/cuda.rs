//! A real CUDA process, through the driver's own library, so that no toolkit is needed.

use std::ffi::{c_int, c_void};

use anyhow::{Context, Result, ensure};
use libloading::Library;

pub const HELD_MIB: u64 = 1024;

/// Takes memory on the first visible GPU, prints that GPU's UUID, and waits to be stopped.
pub fn hold() -> Result<()> {
    // SAFETY: each signature is the one in cuda.h, and each pointer is to a live local of that type.
    let (_driver, uuid) = unsafe {
        let driver = Library::new("libcuda.so.1").context("cannot load the CUDA driver")?;
        macro_rules! call {
            ($name:literal, $($argument:expr => $kind:ty),*) => {{
                let status = driver.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name.as_bytes())?($($argument),*);
                ensure!(status == 0, "{} failed with CUDA error {status}", $name);
            }};
        }
        let (mut device, mut context, mut memory, mut uuid) = (0, std::ptr::null_mut(), 0, [0; 16]);
        call!("cuInit", 0 => u32);
        call!("cuDeviceGet", &mut device => *mut c_int, 0 => c_int);
        call!("cuDeviceGetUuid", &mut uuid => *mut [u8; 16], device => c_int);
        call!("cuDevicePrimaryCtxRetain", &mut context => *mut *mut c_void, device => c_int);
        call!("cuCtxSetCurrent", context => *mut c_void);
        call!("cuMemAlloc_v2", &mut memory => *mut u64, (HELD_MIB << 20) as usize => usize);
        (driver, uuid)
    };
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    println!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
    loop {
        std::thread::park();
    }
}
