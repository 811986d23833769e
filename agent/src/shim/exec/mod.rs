//! Spawns the job's command, or a session's, through the [`enter`] stage.

pub mod enter;
pub mod fork;
mod job_script;
pub mod streams;

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use enter::ExecSpec;
use neap_protocol::codec;
use neap_protocol::output::Stream;
use neap_spec::exit::Exit;
use neap_spec::program::Window;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
use streams::Input;

const USUAL_PIPE_SIZE: i32 = 64 << 10;

pub struct Spawned {
    pub pid: u32,
    /// The command's output. A terminal has only standard output.
    pub pipes: Vec<(Stream, File)>,
    /// The command's input, in non-blocking mode.
    pub input: Option<File>,
    pub pending_exec: PendingExec,
}

pub enum StdioMode {
    NoInput,
    Pipes,
    Terminal(Window),
    /// Pipes, except that standard output is a terminal that changes no byte.
    Unbuffered {
        has_input: bool,
    },
}

/// A command that has been spawned, and may not have reached `exec` yet.
pub struct PendingExec {
    pub socket: UnixStream,
    answer: Vec<u8>,
    /// The read end of the command's input, kept open until the command has opened it.
    _input: Option<io::PipeReader>,
}

pub fn spawn(spec: &mut ExecSpec, stdio_mode: StdioMode) -> io::Result<Spawned> {
    let (socket, its_socket) = UnixStream::pair()?;
    let (mut input, mut its_input) = (None, None);
    let (pipes, its_output, its_error) = if let StdioMode::Terminal(window) = stdio_mode {
        let (terminal, its_side) = open_terminal(window)?;
        (spec.input, input) = (Input::Terminal, Some(terminal.try_clone()?));
        (vec![(Stream::Stdout, terminal)], its_side.try_clone()?, its_side)
    } else if let StdioMode::Unbuffered { .. } = stdio_mode {
        let ((terminal, its_side), (stderr, stderr_writer)) =
            (open_terminal(Window { rows: 24, columns: 80 })?, output_pipe()?);
        let mut modes = tcgetattr(&its_side)?;
        modes.make_raw();
        tcsetattr(&its_side, OptionalActions::Now, &modes)?;
        (vec![(Stream::Stdout, terminal), (Stream::Stderr, stderr)], its_side, stderr_writer.into())
    } else {
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (output_pipe()?, output_pipe()?);
        (vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)], stdout_writer.into(), stderr_writer.into())
    };
    if let StdioMode::Pipes | StdioMode::Unbuffered { has_input: true } = stdio_mode {
        let (reader, writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        spec.input = Input::Pipe(format!("/proc/{}/fd/{}", std::process::id(), reader.as_raw_fd()).into());
        (input, its_input) = (Some(OwnedFd::from(writer).into()), Some(reader));
    }
    // The command gets its own process group, so that a script's `kill 0` spares the shim. With a terminal it calls
    // `setsid` instead.
    let is_group_leader = !matches!(stdio_mode, StdioMode::Terminal(_));
    let pid = start(spec, &socket, [its_socket.into(), its_output, its_error], is_group_leader)?;
    socket.set_nonblocking(true)?;
    Ok(Spawned { pid, pipes, input, pending_exec: PendingExec { socket, answer: Vec::new(), _input: its_input } })
}

/// Starts the `enter` stage. The shim's copies of `streams` are closed here, or it would never see their end.
fn start(spec: &ExecSpec, mut socket: &UnixStream, streams: [OwnedFd; 3], is_group_leader: bool) -> io::Result<u32> {
    let enters_directly = fork::may_enter_directly(spec);
    let pid = fork::start(spec, &streams, is_group_leader, enters_directly)?;
    // The child is queued on this CPU, and the shim's remaining work can wait.
    std::thread::yield_now();
    drop(streams);
    if !enters_directly {
        socket.write_all(&codec::encode(spec))?;
        socket.shutdown(Shutdown::Write)?;
    }
    Ok(pid)
}

/// Opens a pseudo-terminal. Returns the shim's side, which is non-blocking, and the command's.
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

impl PendingExec {
    /// Whether the command has started, or `None` if that is not known yet.
    pub fn outcome(&mut self) -> Option<Result<(), Exit>> {
        match self.socket.read_to_end(&mut self.answer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            _ => Some(codec::decode(&self.answer).map_or(Ok(()), Err)),
        }
    }
}

/// Writes a command's first input, after making room for all of it, since the shim must not wait for the command.
pub fn write_at_once(input: &mut File, bytes: &[u8]) -> io::Result<()> {
    if let Some(size) = i32::try_from(bytes.len()).ok().filter(|&size| size > USUAL_PIPE_SIZE / 2) {
        fcntl(&input, FcntlArg::F_SETPIPE_SZ(size.saturating_add(4096)))?;
    }
    input.write_all(bytes)
}

/// A pipe whose read end is non-blocking.
pub fn output_pipe() -> io::Result<(File, io::PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok((OwnedFd::from(reader).into(), writer))
}
