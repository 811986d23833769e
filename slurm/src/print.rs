//! Output, notes and errors, in the form that Slurm's commands print them.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use neap_spec::text::printable;

/// The release of Slurm whose behaviour the commands follow. Tools choose their options by it.
pub const SLURM_VERSION: &str = "22.05.8";

static COMMAND: OnceLock<&str> = OnceLock::new();
static IS_QUIET: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_command(name: &'static str) {
    COMMAND.get_or_init(|| name);
}

/// The name of the running command, such as `sbatch`.
pub fn command() -> &'static str {
    COMMAND.get().unwrap_or(&"neap")
}

/// Silences notes, as `--quiet` does. Errors are still printed.
pub fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Ordering::Relaxed);
}

/// Writes to standard output. Unlike `print!`, it returns an error if the reader has gone.
pub fn text(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    Ok(output.write_all(text.as_bytes()).and_then(|()| output.flush())?)
}

pub fn line(line: impl Display) -> Result<()> {
    text(&format!("{line}\n"))
}

/// Prints `sbatch: MESSAGE` on standard error, unless the command is quiet.
pub fn note(message: impl Display) {
    if !IS_QUIET.load(Ordering::Relaxed) {
        to_standard_error("", message);
    }
}

/// Prints `sbatch: error: MESSAGE` on standard error.
pub fn error(message: impl Display) {
    to_standard_error("error: ", message);
}

fn to_standard_error(level: &str, message: impl Display) {
    let lines: String =
        message.to_string().lines().map(|line| format!("{}: {level}{}\n", command(), printable(line))).collect();
    // One write, so that the lines of commands that share a log do not mix.
    let _ = io::stderr().write_all(lines.as_bytes());
}

/// Reports the error that ended a command, and returns its exit code.
pub(crate) fn failure(cause: &anyhow::Error) -> ExitCode {
    if cause.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    error(format_args!("{cause:#}"));
    ExitCode::FAILURE
}

/// Prints the version. Tools parse the whole line, so only a person at a terminal is told about neap.
pub fn version() -> Result<()> {
    line(format_args!("slurm {SLURM_VERSION}"))?;
    if io::stdout().is_terminal() {
        note(format_args!("this is neap {}, which follows that release of Slurm", env!("CARGO_PKG_VERSION")));
    }
    Ok(())
}
