//! Starts the job's command, or a session's, by way of [`super::enter`].

pub mod enter;
pub mod fork;
mod job_script;
pub mod streams;

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use enter::Entry;
use neap_protocol::codec;
use neap_protocol::output::Stream;
use neap_spec::exit::Exit;
use neap_spec::program::Window;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use streams::Input;

use super::Stage;

pub struct Spawned {
    pub pid: u32,
    /// A terminal has only the first.
    pub pipes: Vec<(Stream, File)>,
    /// Writing to it never blocks.
    pub input: Option<File>,
    pub launch: Launch,
}

pub enum Wiring {
    NoInput,
    Pipes,
    Terminal(Window),
}

/// A command that is on its way to starting.
pub struct Launch {
    pub socket: UnixStream,
    answer: Vec<u8>,
    /// The command's end of its input, until it has opened that.
    _input: Option<io::PipeReader>,
}

pub fn spawn(entry: &mut Entry, wiring: Wiring) -> io::Result<Spawned> {
    let (socket, its_socket) = UnixStream::pair()?;
    let (mut input, mut its_input) = (None, None);
    let (pipes, its_output, its_error) = if let Wiring::Terminal(window) = wiring {
        let (terminal, its_side) = open_terminal(window)?;
        (entry.input, input) = (Input::Terminal, Some(terminal.try_clone()?));
        (vec![(Stream::Stdout, terminal)], its_side.try_clone()?, its_side)
    } else {
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (output_pipe()?, output_pipe()?);
        (vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)], stdout_writer.into(), stderr_writer.into())
    };
    if let Wiring::Pipes = wiring {
        let (reader, writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        entry.input = Input::Pipe(format!("/proc/{}/fd/{}", std::process::id(), reader.as_raw_fd()).into());
        (input, its_input) = (Some(OwnedFd::from(writer).into()), Some(reader));
    }
    // A group of its own, so that a script's `kill 0` does not reach the shim. With a terminal it makes a session.
    let is_group_leader = !matches!(wiring, Wiring::Terminal(_));
    let pid = start(entry, &socket, [its_socket.into(), its_output, its_error], is_group_leader)?;
    socket.set_nonblocking(true)?;
    Ok(Spawned { pid, pipes, input, launch: Launch { socket, answer: Vec::new(), _input: its_input } })
}

/// The `streams` are closed here, or a death would go unnoticed.
fn start(entry: &Entry, mut socket: &UnixStream, streams: [OwnedFd; 3], is_group_leader: bool) -> io::Result<u32> {
    // What is to become another user starts afresh, with none of the shim's memory.
    if entry.account.is_none()
        && let Some(pid) = fork::enter(entry, &streams, is_group_leader)?
    {
        return Ok(pid);
    }
    let (mut command, [input, output, error]) = (Command::new("/proc/self/exe"), streams);
    command.arg0("neap").args(std::env::args_os().skip(1)).env_clear().env(Stage::VARIABLE, Stage::ENTER);
    if is_group_leader {
        command.process_group(0);
    }
    let pid = command.stdin(input).stdout(output).stderr(error).spawn()?.id();
    drop(command);
    socket.write_all(&codec::encode(entry))?;
    socket.shutdown(Shutdown::Write).map(|()| pid)
}

/// The shim's side, which never blocks, and the command's.
fn open_terminal(window: Window) -> io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = File::from(pty::openpt(flags)?);
    pty::unlockpt(&terminal)?;
    fcntl(&terminal, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    resize(&terminal, window)?;
    let its_side = pty::ioctl_tiocgptpeer(&terminal, flags)?;
    Ok((terminal, its_side))
}

pub fn resize(terminal: &File, Window { rows, columns }: Window) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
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
