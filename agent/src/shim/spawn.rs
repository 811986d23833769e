//! Starts the job's command, by way of [`super::enter`].

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use neap_common::codec;
use neap_common::job::Exit;
use neap_common::output::Stream;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::Stage;
use super::enter::Entry;

pub struct Spawned {
    pub pid: u32,
    pub pipes: Vec<(Stream, File)>,
    pub launch: Launch,
}

/// A command that is on its way to starting.
pub struct Launch {
    pub socket: UnixStream,
    answer: Vec<u8>,
}

pub fn spawn(entry: &Entry) -> io::Result<Spawned> {
    let ((stdout, stdout_writer), (stderr, stderr_writer)) = (output_pipe()?, output_pipe()?);
    let (mut socket, its_socket) = UnixStream::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("neap").args(std::env::args_os().skip(1)).env_clear().env(Stage::VARIABLE, Stage::ENTER);
    // A group of its own, so that a script's `kill 0` does not reach the shim.
    command.process_group(0).stdin(OwnedFd::from(its_socket)).stdout(stdout_writer).stderr(stderr_writer);
    let pid = command.spawn()?.id();
    // It holds the other ends, which must close for a death to be noticed.
    drop(command);
    socket.write_all(&codec::encode(entry))?;
    socket.shutdown(Shutdown::Write)?;
    socket.set_nonblocking(true)?;
    let pipes = vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)];
    Ok(Spawned { pid, pipes, launch: Launch { socket, answer: Vec::new() } })
}

impl Launch {
    /// `None` while that is not known yet.
    pub fn outcome(&mut self) -> Option<Result<(), Exit>> {
        match self.socket.read_to_end(&mut self.answer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            _ => Some(codec::decode(&self.answer).map_or(Ok(()), Err)),
        }
    }
}

/// Reading it never blocks.
pub fn output_pipe() -> io::Result<(File, io::PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok((OwnedFd::from(reader).into(), writer))
}
