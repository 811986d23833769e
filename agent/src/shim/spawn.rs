//! Starts the job's command, with its arguments and environment exactly as given.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use neap_common::job::{Exit, ExitCause, Program};
use neap_common::output::Stream;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{Mode, umask};

pub fn spawn(program: &Program) -> Result<(u32, Vec<(Stream, File)>), Exit> {
    let Some((name, arguments)) = program.command.split_first() else {
        return Err(Exit::without_code(ExitCause::LaunchFailed, "the command is empty"));
    };
    if let Some(directory) = &program.directory {
        // Entered here, because a failed spawn does not say whether the folder or the program was missing.
        std::env::set_current_dir(Path::new(directory.as_os_str())).map_err(|error| {
            let advice = "submit from a folder that this node has";
            failure(&error, 126, format!("cannot enter the working directory {}: {error}; {advice}", directory.lossy()))
        })?;
    }
    if let Some(mask) = program.umask {
        // The owner's own bits are left alone: the shim must still read what it writes.
        umask(Mode::from_bits_truncate(mask & 0o077));
    }
    let start = || -> io::Result<_> {
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (pipe()?, pipe()?);
        let variables = program.environment.iter().flatten().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
        let mut command = Command::new(name.as_os_str());
        command.args(arguments.iter().map(|argument| argument.as_os_str())).env_clear().envs(variables);
        // A group of its own, so that a script's `kill 0` does not reach the shim.
        command.process_group(0).stdin(Stdio::null()).stdout(stdout_writer).stderr(stderr_writer);
        Ok((command.spawn()?.id(), vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)]))
    };
    // The codes that a shell would give.
    start().map_err(|error| {
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        let advice = match code {
            127 if Path::new(name.as_os_str()).is_file() => {
                "; the file exists, so check its #! line, and for Windows line ends"
            }
            _ => "",
        };
        failure(&error, code, format!("cannot start {}: {error}{advice}", name.lossy()))
    })
}

fn failure(error: &io::Error, code: i32, message: String) -> Exit {
    // The node is short of something, or one of its filesystems is broken.
    let faults = [Errno::EAGAIN, Errno::ENOMEM, Errno::EMFILE, Errno::ENFILE, Errno::EIO, Errno::ESTALE];
    let is_the_nodes = error.raw_os_error().is_some_and(|number| faults.contains(&Errno::from_raw(number)));
    let cause = if is_the_nodes { ExitCause::NodeFault } else { ExitCause::LaunchFailed };
    // A report carries this, and must stay far smaller than a NATS message.
    Exit { cause, code: Some(code), message: Some(message.chars().take(1000).collect()) }
}

fn pipe() -> io::Result<(File, io::PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok((OwnedFd::from(reader).into(), writer))
}
