//! What a task can change of its shim's state, and the next task would inherit.
#![allow(unsafe_code)]

use std::{fs, io};

use nix::errno::Errno;
use nix::libc;

/// Call this before each task, on the thread that starts its processes.
pub fn reset() -> io::Result<()> {
    // Any member of a session may lower the share of the processor that all of it gets.
    if fs::read("/proc/self/autogroup").is_ok_and(|group| !group.is_empty() && !group.ends_with(b" nice 0\n")) {
        fs::write("/proc/self/autogroup", "0")?;
    }
    // Whoever has a session keyring may use its keys, such as Kerberos tickets, whatever their user.
    // SAFETY: a null name asks for a new keyring.
    let joined = unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>()) };
    match Errno::result(joined) {
        // Where the call is missing or forbidden, a task cannot use a keyring either.
        Ok(_) | Err(Errno::ENOSYS | Errno::EPERM) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
