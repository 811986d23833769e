//! Slurm's commands and variables, over neap's HTTP client. No other crate uses Slurm's words.
//!
//! The binary acts as one of the commands when it is started through a link with that command's name.

mod allocation;
mod cluster;
pub mod export;
pub mod getopt;
pub mod hostlist;
pub mod job;
pub mod link;
pub mod options;
pub mod pattern;
pub mod print;
mod queries;
mod salloc;
mod sbatch;
pub mod script;
mod srun;
pub mod units;
pub mod variables;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

/// The partition of a job that is in no queue.
pub const NO_QUEUE: &str = "default";

/// A command's entry point, which takes the arguments after the command's name.
type Main = fn(Vec<OsString>) -> Result<ExitCode>;

const COMMANDS: [(&str, Main); 9] = [
    ("sacct", queries::sacct::main),
    ("sacctmgr", queries::sacctmgr::main),
    ("scancel", queries::scancel::main),
    ("scontrol", queries::scontrol::main),
    ("sinfo", queries::sinfo::main),
    ("squeue", queries::squeue::main),
    ("salloc", salloc::main),
    ("sbatch", sbatch::main),
    ("srun", srun::main),
];

/// Runs the command that the process is named after. Returns `None` if the name is not one of Slurm's.
pub fn run_as_named() -> Option<ExitCode> {
    let mut words = std::env::args_os();
    let program = words.next()?;
    let called = Path::new(&program).file_name()?;
    let &(name, main) = COMMANDS.iter().find(|(name, _)| called == *name)?;
    print::set_command(name);
    Some(main(words.collect()).unwrap_or_else(|error| print::failure(&error)))
}
