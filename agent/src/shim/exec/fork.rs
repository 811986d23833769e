//! Starts [`super::enter`] in a fork of the shim, inside the task's cgroup.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, signal};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setpgid, write};

use super::enter::{self, ExecSpec};
use crate::isolation::task_cgroup::Entrance;
use crate::shim::Stage;
use crate::shim::signals::HANDLED;

/// Whether this process has one thread. `/proc/self/task` has two links, plus one for each thread.
pub fn is_only_thread() -> bool {
    fs::metadata("/proc/self/task").is_ok_and(|folder| folder.nlink() == 3)
}

/// Whether the fork may run the stage itself, which is much faster than executing neap again.
pub fn may_enter_directly(spec: &ExecSpec) -> bool {
    // The fork has the shim's memory, with other users' variables. So its user must be unable to trace it, which holds
    // after a change of user unless the host is set up for debugging. An image is the user's too.
    let stays_private =
        || spec.image.is_none() && fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|mode| mode != b"1\n");
    is_only_thread() && (spec.account.is_none() || stays_private())
}

/// Returns the child's id. Unless `enters_directly`, the child executes neap, which reads the spec from its input.
pub fn start(spec: &ExecSpec, streams: &[OwnedFd; 3], is_group_leader: bool, enters_directly: bool) -> io::Result<u32> {
    let entrance = spec.cgroup.as_ref().map(|cgroup| cgroup.entrance()).transpose()?;
    let words = ["neap".into()].into_iter().chain(std::env::args_os().skip(1));
    let words = words.map(|word| CString::new(word.into_vec())).collect::<Result<Vec<_>, _>>()?;
    let arguments = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]));
    let variable = CString::new(format!("{}={}", Stage::VARIABLE, Stage::ENTER))?;
    // Block signals, so that the shim's handlers cannot swallow a stop that is meant for the child.
    let mask = SigSet::from_iter(HANDLED).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: with other threads, the child makes only system calls until it executes neap. Without, no lock is held, so
    // it may do whatever this process could.
    let forked = unsafe { fork_into(entrance.as_ref()) };
    if let Ok((0, unjoined)) = &forked {
        let legacy = entrance.iter().flat_map(|entrance| &entrance.legacy).map(File::as_fd);
        let joined =
            legacy.chain(unjoined.as_ref().map(OwnedFd::as_fd)).try_for_each(|file| write(file, b"0").map(drop));
        match joined.and_then(|()| set_up_child(streams, is_group_leader, mask)) {
            Ok(()) if enters_directly => drop(enter::run(Some(spec))),
            // SAFETY: both lists end in a null pointer, and what they point to outlives the call.
            Ok(()) => unsafe {
                libc::execve(
                    c"/proc/self/exe".as_ptr(),
                    arguments.as_ptr(),
                    [variable.as_ptr(), std::ptr::null()].as_ptr(),
                );
            },
            Err(_) => {}
        }
        // SAFETY: it only ends the process. Nothing is dropped, so no file that `enter` has closed is closed again.
        unsafe { libc::_exit(1) }
    }
    mask.thread_set_mask()?;
    Ok(forked?.0)
}

/// Forks. The child begins in the cgroup, since moving there takes milliseconds. Before Linux 5.7 it cannot, and so gets
/// the file to write to.
unsafe fn fork_into(entrance: Option<&Entrance>) -> nix::Result<(u32, Option<OwnedFd>)> {
    const INTO_CGROUP: u64 = 1 << 33;
    let unified = entrance.and_then(|entrance| entrance.unified.as_ref());
    if let Some(folder) = unified {
        // The kernel's `clone_args`: the flags, the signal at exit, and the cgroup.
        let request: [u64; 11] = [INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, folder.as_raw_fd() as u64];
        // SAFETY: this is a fork, whose conditions are the caller's to meet.
        match Errno::result(unsafe { libc::syscall(libc::SYS_clone3, &raw const request, size_of_val(&request)) }) {
            Err(Errno::ENOSYS | Errno::E2BIG | Errno::EINVAL) => {}
            pid => return Ok((pid? as u32, None)),
        }
    }
    let members =
        unified.map(|folder| openat(folder, "cgroup.procs", OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty()));
    let members = members.transpose()?;
    // SAFETY: likewise.
    Ok((Errno::result(unsafe { libc::fork() })?.cast_unsigned(), members))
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
