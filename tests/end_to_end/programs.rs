//! Puts programs on disk for a test to run.
//!
//! A child does the writing. If this process did, another test's fork would inherit the open file, and until that fork
//! reached its exec, running the program would fail with "Text file busy".

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

/// Copies a program. As in an upgrade, any file at `to` is unlinked first, so it may be a running program.
pub fn copy_program(from: impl AsRef<Path>, to: &Path) {
    assert!(Command::new("install").arg("-D").arg(from.as_ref()).arg(to).status().unwrap().success());
}

pub fn write_script(to: &Path, script: &str) {
    let mut install = Command::new("install").args(["-D", "/dev/stdin"]).arg(to).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(install.stdin.take().unwrap(), "#!/bin/sh\n{script}").unwrap();
    assert!(install.wait().unwrap().success());
}
