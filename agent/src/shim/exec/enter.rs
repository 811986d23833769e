//! The step between the shim and the job's command: it drops privileges, and only then takes on anything of the job's.
//!
//! It is a process of its own, started with no environment, so that nothing the user chose ever reaches a privileged
//! one, and so that a working directory which hangs holds up no timer.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use neap_protocol::codec;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::program::Program;
use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

use super::streams::{self, Input};
use super::{fork, job_script};
use crate::isolation::{Account, Cpus, join_namespaces};

/// When the whole node is short of memory, the kernel is to take first from tasks that reserved none.
const UNRESERVED_OOM_SCORE: &str = "500";

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub program: Program,
    /// `None` stays the shim's.
    pub account: Option<Account>,
    pub cpus: Vec<usize>,
    pub has_reserved_memory: bool,
    pub input: Input,
    /// The task's own, to join.
    pub namespaces: Vec<PathBuf>,
}

/// Standard input is a socket: the [`Entry`] comes in unless it is `known`, and an [`Exit`] goes back unless the command
/// starts.
pub fn run(known: Option<&Entry>) -> Result<()> {
    // Libraries in the agent, and whatever started it, may have left some open across `exec`.
    fork::close_inherited()?;
    let mut shim = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Err(exit) = match known {
        Some(entry) => enter(entry),
        None => {
            let mut bytes = Vec::new();
            shim.read_to_end(&mut bytes)?;
            enter(&codec::decode(&bytes)?)
        }
    };
    Ok(shim.write_all(&codec::encode(&exit))?)
}

fn enter(entry: &Entry) -> Result<Infallible, Exit> {
    let Entry { program, account, .. } = entry;
    let input = entry
        .input
        .open(account.as_ref().map(|account| account.uid))
        .map_err(|error| failure(entry, &error, 126, format!("cannot open its input: {error}")))?;
    if let Some(account) = account {
        let failed = |error| format!("cannot become the user {}: {error}", account.name);
        drop_privileges(entry, account).map_err(|error| Exit::without_code(ExitCause::NodeFault, failed(error)))?;
    }
    let mut words: Vec<OsString> = program.command.iter().map(|word| word.as_os_str().to_owned()).collect();
    if let Some(script) = &program.script {
        let failed = |error| failure(entry, &error, 126, format!("cannot copy the script: {error}"));
        words.splice(..words.len().min(1), job_script::command_for(&script.0).map_err(failed)?);
    }
    let Some((name, arguments)) = words.split_first() else {
        return Err(Exit::without_code(ExitCause::LaunchFailed, "the command is empty"));
    };
    if let Some(directory) = &program.directory {
        std::env::set_current_dir(Path::new(directory.as_os_str())).map_err(|error| {
            let advice = match (error.kind(), account) {
                (io::ErrorKind::PermissionDenied, Some(account)) => format!("that {} may enter", account.name),
                _ => "that this node has".to_owned(),
            };
            let problem = format!("cannot enter the working directory {}: {error}", directory.lossy());
            failure(entry, &error, 126, format!("{problem}; submit from a folder {advice}"))
        })?;
    } else if let Some((_, home)) = program.variables().find(|(name, _)| name.0 == b"HOME") {
        // Without a home, it stays in `/`.
        let _ = std::env::set_current_dir(home.as_os_str());
    }
    if let Some(mask) = program.umask {
        umask(Mode::from_bits_truncate(mask & 0o777));
    }
    let variables = program.variables().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
    let mut command = Command::new(name);
    streams::redirect(program, &mut command).map_err(|(file, error)| {
        let advice = "give --output a place that you may write to, on every node";
        failure(entry, &error, 126, format!("cannot write to {}: {error}; {advice}", file.lossy()))
    })?;
    let error = command.args(arguments).env_clear().envs(variables).stdin(input).exec();
    // The codes that a shell would give.
    let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    let advice = match code {
        127 if program.script.is_some() => "; check the script's #! line",
        127 if Path::new(name).is_file() => "; the file exists, so check its #! line, and for Windows line ends",
        _ => "",
    };
    Err(failure(entry, &error, code, format!("cannot start {}: {error}{advice}", name.display())))
}

fn drop_privileges(entry: &Entry, account: &Account) -> io::Result<()> {
    join_namespaces(&entry.namespaces)?;
    if !entry.cpus.is_empty() {
        Cpus(entry.cpus.clone()).pin_this_process()?;
    }
    // The job must not inherit the shim's shelter. Lowering the score may be refused, and then there is none.
    let _ = fs::write("/proc/self/oom_score_adj", if entry.has_reserved_memory { "0" } else { UNRESERVED_OOM_SCORE });
    // Or the job could not open `/dev/stdout`.
    fchown(io::stdout(), Some(account.uid), None)?;
    fchown(io::stderr(), Some(account.uid), None)?;
    Ok(account.assume()?)
}

fn failure(entry: &Entry, error: &io::Error, code: i32, message: String) -> Exit {
    // The node is short of something, or one of its filesystems is broken.
    let faults = [Errno::EAGAIN, Errno::ENOMEM, Errno::EMFILE, Errno::ENFILE, Errno::EIO, Errno::ESTALE];
    let is_the_nodes = error.raw_os_error().is_some_and(|number| faults.contains(&Errno::from_raw(number)));
    // A user can bring those about, with a filesystem of their own, and must not drain a node by it.
    let cause = if is_the_nodes && entry.account.is_none() { ExitCause::NodeFault } else { ExitCause::LaunchFailed };
    // A report carries this, and must stay far smaller than a NATS message.
    Exit { message: Some(message.chars().take(1000).collect()), ..Exit::with_code(cause, code) }
}
