//! Runs [`super::enter`] in a fork of the shim, which is much faster than executing neap again.
#![allow(unsafe_code)]

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, signal};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setpgid};

use super::enter::{self, ExecSpec};
use crate::shim::signals::HANDLED;

/// Whether this process has one thread. `/proc/self/task` has two links, plus one for each thread.
pub fn is_only_thread() -> bool {
    fs::metadata("/proc/self/task").is_ok_and(|folder| folder.nlink() == 3)
}

/// Returns the child's id, or `None` if this process has other threads and so cannot fork safely.
pub fn enter(spec: &ExecSpec, streams: &[OwnedFd; 3], is_group_leader: bool) -> io::Result<Option<u32>> {
    if !is_only_thread() {
        return Ok(None);
    }
    // Block signals, so that the shim's handlers cannot swallow a stop that is meant for the child.
    let mask = SigSet::from_iter(HANDLED).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: this is the only thread, so no lock is held, and the copy may do whatever this process could.
    let child = match unsafe { fork() } {
        Ok(ForkResult::Parent { child }) => Ok(Some(child.as_raw().cast_unsigned())),
        Err(error) => Err(error.into()),
        Ok(ForkResult::Child) => {
            let _ = set_up_child(streams, is_group_leader, mask).map(|()| enter::run(Some(spec)));
            // SAFETY: it only ends the process. Nothing is dropped, so no file that `enter` has closed is closed again.
            unsafe { libc::_exit(1) }
        }
    };
    mask.thread_set_mask()?;
    child
}

fn set_up_child([input, output, error]: &[OwnedFd; 3], is_group_leader: bool, mask: SigSet) -> nix::Result<()> {
    if is_group_leader {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    }
    dup2_stdin(input).and(dup2_stdout(output)).and(dup2_stderr(error))?;
    for handled in HANDLED {
        // SAFETY: the default action runs none of this process's code.
        unsafe { signal(handled, SigHandler::SigDfl) }?;
    }
    mask.thread_set_mask()
}

/// Closes every descriptor but the standard streams. Their owners must never be used or dropped afterwards.
pub fn close_inherited() -> io::Result<()> {
    // SAFETY: it takes only numbers. Linux has had it since 5.9.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) } == 0 {
        return Ok(());
    }
    let open = fs::read_dir("/proc/self/fd")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for descriptor in open.filter(|&descriptor| descriptor > 2).collect::<Vec<libc::c_int>>() {
        // One of them was the listing's own.
        let _ = nix::unistd::close(descriptor);
    }
    Ok(())
}
