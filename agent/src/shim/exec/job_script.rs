//! Runs a job's script, as submitted, from a memory file, so there is no copy to clean up.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{MemfdFlags, memfd_create};

/// This is above the descriptors that scripts redirect, and below the shell's own.
const LOWEST_DESCRIPTOR: i32 = 100;

/// The command that runs the script. Its last argument names a descriptor, which is left open.
pub fn command_for(script: &[u8]) -> io::Result<Vec<OsString>> {
    let mut copy = File::from(memfd_create("script", MemfdFlags::CLOEXEC)?);
    copy.write_all(script)?;
    let descriptor = fcntl(&copy, FcntlArg::F_DUPFD(LOWEST_DESCRIPTOR))?;
    let mut words = interpreter(script);
    words.push(format!("/proc/self/fd/{descriptor}").into());
    Ok(words)
}

/// Parses `#!` as the kernel does: a path, and the rest of the line as one argument.
fn interpreter(script: &[u8]) -> Vec<OsString> {
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let Some(line) = first_line.strip_prefix(b"#!").map(<[u8]>::trim_ascii).filter(|line| !line.is_empty()) else {
        return vec![if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }.into()];
    };
    line.splitn(2, u8::is_ascii_whitespace).map(|word| OsString::from_vec(word.trim_ascii().to_vec())).collect()
}
