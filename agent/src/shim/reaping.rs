//! Reaps a child, and learns what it has used.
#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use neap_spec::hardware::HostUse;
use nix::errno::Errno;
use nix::libc;

/// Returns a child that has exited, with the use of it and of those that it reaped. The memory is the most of any one.
///
/// `getrusage` would not do, since its peak may be that of the shim's last task.
pub fn reap_one() -> nix::Result<Option<(u32, ExitStatus, HostUse)>> {
    // SAFETY: `rusage` has only integers.
    let (mut status, mut usage): (_, libc::rusage) = (0, unsafe { std::mem::zeroed() });
    // SAFETY: both pointers are to variables that outlive the call.
    let pid = Errno::result(unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage) })?;
    let microseconds = [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec * 1_000_000 + time.tv_usec);
    let core_ms = microseconds.iter().sum::<i64>().unsigned_abs() / 1000;
    let used = HostUse { core_ms, memory: usage.ru_maxrss.unsigned_abs() * 1024 };
    Ok((pid > 0).then(|| (pid.cast_unsigned(), ExitStatus::from_raw(status), used)))
}
