//! Events, ECC counts, MIG, recovery actions and the fabric.

use std::ffi::c_uint;

use crate::{NOT_SUPPORTED, SUCCESS, gpus, with_gpu, write_out};

const TIMEOUT: c_uint = 10;
const UNCORRECTED: c_uint = 1;
const XID_EVENT: u64 = 8;
const RECOVERY_ACTION: c_uint = 230;
const UNSIGNED_INT: c_uint = 1;

/// An event set, which holds the XID events of one GPU.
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
    unsafe { write_out(set, Box::into_raw(Box::default())) }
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
    unsafe { write_out(event, next) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetTotalEccErrors(
    handle: usize,
    kind: c_uint,
    _counter: c_uint,
    count: *mut u64,
) -> c_uint {
    with_gpu(handle, |gpu| unsafe {
        write_out(count, gpu.number("ecc").filter(|_| kind == UNCORRECTED).unwrap_or(0).into())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMigMode(handle: usize, current: *mut c_uint, pending: *mut c_uint) -> c_uint {
    with_gpu(handle, |gpu| unsafe {
        write_out(current, gpu.has("mig").into()) | write_out(pending, gpu.has("mig").into())
    })
}

#[repr(C)]
pub struct Field {
    id: c_uint,
    scope: c_uint,
    timestamp: i64,
    latency: i64,
    value_type: c_uint,
    status: c_uint,
    value: u64,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetFieldValues(handle: usize, count: c_uint, fields: *mut Field) -> c_uint {
    with_gpu(handle, |gpu| {
        for field in unsafe { std::slice::from_raw_parts_mut(fields, count as usize) } {
            match gpu.number("recovery").filter(|_| field.id == RECOVERY_ACTION) {
                Some(action) => (field.status, field.value_type, field.value) = (SUCCESS, UNSIGNED_INT, action.into()),
                None => field.status = NOT_SUPPORTED,
            }
        }
        SUCCESS
    })
}

#[repr(C)]
pub struct Fabric {
    cluster: [u8; 16],
    status: c_uint,
    clique: c_uint,
    state: u8,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetGpuFabricInfo(handle: usize, fabric: *mut Fabric) -> c_uint {
    with_gpu(handle, |gpu| {
        let (state, status) = (gpu.number("fabric").unwrap_or(0) as u8, gpu.number("fabric-error").unwrap_or(SUCCESS));
        unsafe { write_out(fabric, Fabric { cluster: [0; 16], status, clique: 0, state }) }
    })
}
