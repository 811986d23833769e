//! Device numbers, links and CPUs.

use std::ffi::{c_uint, c_ulong};

use crate::{NOT_SUPPORTED, with_gpu, write_out};

const NVLINK: c_uint = 2;
const P2P_OK: c_uint = 0;
const P2P_NOT_SUPPORTED: c_uint = 5;
const ONE_SWITCH: c_uint = 10;
const ACROSS_SOCKETS: c_uint = 50;

/// Calls `answer` with whether two GPUs have the same number for `kind`, such as `nvlink=1`.
fn with_pair(one: usize, other: usize, kind: &str, answer: impl FnOnce(bool) -> c_uint) -> c_uint {
    with_gpu(one, |one| {
        with_gpu(other, |other| answer(one.number(kind).is_some() && one.number(kind) == other.number(kind)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMinorNumber(handle: usize, minor: *mut c_uint) -> c_uint {
    with_gpu(handle, |gpu| unsafe { write_out(minor, gpu.number("minor").unwrap_or(handle as c_uint - 1)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetP2PStatus(
    one: usize,
    other: usize,
    capability: c_uint,
    status: *mut c_uint,
) -> c_uint {
    let answer = |is_linked| if is_linked && capability == NVLINK { P2P_OK } else { P2P_NOT_SUPPORTED };
    with_pair(one, other, "nvlink", |is_linked| unsafe { write_out(status, answer(is_linked)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetTopologyCommonAncestor(one: usize, other: usize, level: *mut c_uint) -> c_uint {
    with_pair(one, other, "switch", |is_shared| unsafe {
        write_out(level, if is_shared { ONE_SWITCH } else { ACROSS_SOCKETS })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetCpuAffinity(handle: usize, _words: c_uint, mask: *mut c_ulong) -> c_uint {
    with_gpu(handle, |gpu| match gpu.numbers("cpu").into_iter().fold(0, |bits, cpu| bits | 1 << cpu) {
        0 => NOT_SUPPORTED,
        bits => unsafe { write_out(mask, bits) },
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetNumaNodeId(handle: usize, node: *mut c_uint) -> c_uint {
    with_gpu(handle, |gpu| if gpu.has("numa") { unsafe { write_out(node, 1) } } else { NOT_SUPPORTED })
}
