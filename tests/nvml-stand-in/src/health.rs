//! Events, ECC counts and MIG.

use std::ffi::c_uint;

use crate::{SUCCESS, gpus, put, with_gpu};

const TIMEOUT: c_uint = 10;
const UNCORRECTED: c_uint = 1;
const XID_EVENT: u64 = 8;

/// For one GPU.
#[derive(Default)]
pub struct EventSet {
    uuid: String,
    delivered: usize,
}

#[repr(C)]
pub struct Event {
    device: usize,
    kind: u64,
    xid: u64,
    gpu_instance: c_uint,
    compute_instance: c_uint,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlEventSetCreate(set: *mut *mut EventSet) -> c_uint {
    unsafe { put(set, Box::into_raw(Box::default())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlEventSetFree(set: *mut EventSet) -> c_uint {
    drop(unsafe { Box::from_raw(set) });
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceRegisterEvents(handle: usize, kinds: u64, set: *mut EventSet) -> c_uint {
    with_gpu(handle, |gpu| {
        if kinds & XID_EVENT != 0 {
            unsafe { *set = EventSet { uuid: gpu.uuid().to_owned(), delivered: gpu.numbers("xid").len() } };
        }
        SUCCESS
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlEventSetWait_v2(set: *mut EventSet, event: *mut Event, _timeout: c_uint) -> c_uint {
    let (set, gpus) = (unsafe { &mut *set }, gpus().unwrap_or_default());
    let Some(index) = gpus.iter().position(|gpu| gpu.uuid() == set.uuid) else { return TIMEOUT };
    let Some(&xid) = gpus[index].numbers("xid").get(set.delivered) else { return TIMEOUT };
    set.delivered += 1;
    let next = Event { device: index + 1, kind: XID_EVENT, xid: xid.into(), gpu_instance: !0, compute_instance: !0 };
    unsafe { put(event, next) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetTotalEccErrors(
    handle: usize,
    kind: c_uint,
    _counter: c_uint,
    count: *mut u64,
) -> c_uint {
    with_gpu(handle, |gpu| unsafe { put(count, gpu.number("ecc").filter(|_| kind == UNCORRECTED).unwrap_or(0).into()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMigMode(handle: usize, current: *mut c_uint, pending: *mut c_uint) -> c_uint {
    with_gpu(handle, |gpu| unsafe { put(current, gpu.has("mig").into()) | put(pending, gpu.has("mig").into()) })
}
