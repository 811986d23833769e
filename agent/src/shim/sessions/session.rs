//! One session: the buffers between its command and its client's requests.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use neap_protocol::output::{MAX_PAYLOAD_LENGTH, Stream};
use neap_protocol::session::{Action, MAX_STREAM_PIECE, Piece, Progress};
use neap_protocol::wire::OUTPUT_WAIT;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::text::OsText;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::shim::exec::{self, PendingExec};

/// The command blocks once this much output is unread. One reply can hold all of it.
const MAX_UNREAD: usize = 256 << 10;
/// The same for a stream, whose next reply should be ready by the time that the last is acknowledged.
const MAX_UNREAD_OF_STREAM: usize = 2 * MAX_STREAM_PIECE;
/// The encoding overhead of a piece of output.
const PIECE_OVERHEAD: usize = 32;
const POLL_MS: u8 = 100;

pub struct Session {
    pub hang_up_after: Duration,
    /// Otherwise the session is only the input of a command whose output is stored.
    pub has_output: bool,
    kind: Kind,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Command,
    /// A command whose input and output are a connection's bytes.
    Stream,
    /// A connection to a port, which has no command.
    Socket,
}

struct State {
    input: Option<File>,
    is_terminal: bool,
    written: u64,
    output: VecDeque<Piece>,
    /// How many pieces came before `output`.
    read: u64,
    unread_bytes: usize,
    /// The number of threads that may still add output, or report that the command could not start.
    active_threads: usize,
    exit: Option<Exit>,
    launch_failure: Option<Exit>,
    heard_at: Instant,
    is_closed: bool,
}

impl Session {
    pub fn start(
        pipes: Vec<(Stream, File)>,
        input: Option<File>,
        hang_up_after: Duration,
        kind: Kind,
    ) -> io::Result<Arc<Self>> {
        let state = State {
            input,
            is_terminal: pipes.len() == 1 && kind == Kind::Command,
            written: 0,
            output: VecDeque::new(),
            read: 0,
            unread_bytes: 0,
            active_threads: 0,
            exit: None,
            launch_failure: None,
            heard_at: Instant::now(),
            is_closed: false,
        };
        let session = Arc::new(Self {
            hang_up_after,
            has_output: !pipes.is_empty(),
            kind,
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        for (stream, pipe) in pipes {
            session.in_the_background(move |session| {
                session.collect(stream, pipe);
                if kind == Kind::Socket {
                    session.end(Exit::with_code(ExitCause::Exited, 0));
                }
            })?;
        }
        Ok(session)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    fn in_the_background(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> io::Result<()> {
        let (session, mut state) = (self.clone(), self.state());
        std::thread::Builder::new().spawn(move || {
            work(&session);
            session.change(|state| state.active_threads -= 1);
        })?;
        state.active_threads += 1;
        Ok(())
    }

    pub fn follow(self: &Arc<Self>, mut pending_exec: PendingExec) -> io::Result<()> {
        pending_exec.socket.set_nonblocking(false)?;
        self.in_the_background(move |session| {
            let failure = pending_exec.outcome().and_then(Result::err);
            session.change(|state| state.launch_failure = failure);
        })
    }

    fn collect(&self, stream: Stream, mut pipe: File) {
        let mut buffer = vec![0; MAX_PAYLOAD_LENGTH];
        let most = if self.kind == Kind::Command { MAX_UNREAD } else { MAX_UNREAD_OF_STREAM };
        loop {
            let is_full = |state: &mut State| state.unread_bytes > most && !state.is_closed;
            let state = self.changed.wait_while(self.state(), is_full).expect("a panic ends the process");
            let (is_closed, has_exited) = (state.is_closed, state.exit.is_some());
            drop(state);
            if is_closed {
                return;
            }
            match pipe.read(&mut buffer) {
                Ok(length @ 1..) => self.add_output(stream, &buffer[..length]),
                // Stop once the command has exited, since its orphans may keep the pipe open forever.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !has_exited => {
                    let _ = poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], POLL_MS);
                }
                _ => return,
            }
        }
    }

    pub fn add_output(&self, stream: Stream, bytes: &[u8]) {
        self.change(|state| {
            state.unread_bytes += bytes.len() + PIECE_OVERHEAD;
            state.output.push_back(Piece { stream, bytes: OsText(bytes.to_vec()) });
        });
    }

    pub fn note_client(&self) {
        self.state().heard_at = Instant::now();
    }

    /// Waits a few seconds for the command to read, or the client would keep sending what a full pipe refuses.
    fn wait_for_room(&self, longest: Duration) {
        let input = self.state().input.as_ref().and_then(|input| input.try_clone().ok());
        let wait = PollTimeout::try_from(longest).unwrap_or(PollTimeout::ZERO);
        input.inspect(|input| _ = poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLOUT)], wait));
    }

    /// Writes all of a piece if that takes no more than a few seconds, since each remainder costs a round trip.
    fn write_patiently(&self, offset: u64, bytes: &[u8]) -> Result<(), String> {
        let deadline = Instant::now() + self.longest_wait();
        loop {
            let mut state = self.state();
            state.write(offset, bytes, false)?;
            if state.written >= offset + bytes.len() as u64 || Instant::now() >= deadline {
                return Ok(());
            }
            drop(state);
            self.wait_for_room(deadline.saturating_duration_since(Instant::now()));
        }
    }

    fn longest_wait(&self) -> Duration {
        OUTPUT_WAIT.min(self.hang_up_after / 3)
    }

    pub fn handle(&self, action: Action) -> Result<Progress, String> {
        match &action {
            Action::Write { offset, bytes, .. } if self.kind != Kind::Command => {
                self.write_patiently(*offset, &bytes.0)?
            }
            Action::Write { bytes, .. } if !self.has_output && !bytes.0.is_empty() => {
                self.wait_for_room(self.longest_wait())
            }
            _ => {}
        }
        let mut state = self.state();
        if state.is_closed && action != Action::Close {
            return Err("the session has been closed, or its client was silent for too long".to_owned());
        }
        state.heard_at = Instant::now();
        match action {
            Action::Open { .. } | Action::Connect { .. } | Action::Ssh(_) => {}
            Action::Write { offset, bytes, is_last } => state.write(offset, &bytes.0, is_last)?,
            Action::Resize(window) => state.input.iter().for_each(|terminal| drop(exec::resize(terminal, window))),
            Action::Read { offset } => return Ok(self.read(state, offset)),
            Action::Close => {
                drop(state);
                self.close();
                return Ok(Progress::default());
            }
        }
        Ok(Progress { written: state.written, ..Progress::default() })
    }

    fn read(&self, mut state: MutexGuard<State>, offset: u64) -> Progress {
        while state.read < offset
            && let Some(piece) = state.output.pop_front()
        {
            state.read += 1;
            state.unread_bytes -= piece.bytes.0.len() + PIECE_OVERHEAD;
        }
        self.changed.notify_all();
        let has_no_news = |state: &mut State| state.output.is_empty() && state.ending().is_none() && !state.is_closed;
        let wait = self.longest_wait();
        let (state, _) = self.changed.wait_timeout_while(state, wait, has_no_news).expect("a panic ends the process");
        let mut size = 0;
        let fits = |piece: &&Piece| {
            size += piece.bytes.0.len() + PIECE_OVERHEAD;
            size <= MAX_STREAM_PIECE
        };
        let output: Vec<Piece> = state.output.iter().take_while(fits).cloned().collect();
        Progress { written: state.written, exit: state.ending().filter(|_| output.len() == state.output.len()), output }
    }

    pub fn end(&self, exit: Exit) {
        self.change(|state| state.exit = Some(exit));
    }

    pub fn close(&self) {
        self.change(|state| (state.is_closed, state.input) = (true, None));
    }

    /// Whether the session is closed. This first closes it if the client has been silent for too long.
    pub fn is_closed(&self) -> bool {
        if self.state().heard_at.elapsed() > self.hang_up_after {
            self.close();
        }
        self.state().is_closed
    }
}

impl State {
    fn ending(&self) -> Option<Exit> {
        self.exit
            .as_ref()
            .filter(|_| self.active_threads == 0)
            .map(|exit| self.launch_failure.as_ref().unwrap_or(exit).clone())
    }

    /// Writes as much input as the command accepts. Once the command has closed its input, the rest is discarded.
    fn write(&mut self, offset: u64, bytes: &[u8], is_last: bool) -> Result<(), String> {
        let repeated =
            self.written.checked_sub(offset).ok_or("input must go on from the `written` of the last reply")?;
        let new = bytes.get(usize::try_from(repeated).unwrap_or(usize::MAX)..).unwrap_or_default();
        let taken = match self.input.as_mut().map(|input| input.write(new)) {
            Some(Ok(length)) => length,
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Some(Err(_)) | None => new.len(),
        };
        self.written += taken as u64;
        // A terminal's input ends with Ctrl-D, and closing it would hang up.
        if is_last && taken == new.len() && !self.is_terminal {
            // A socket stays open for its output. For a pipe this fails, and closing it is enough.
            self.input.take().inspect(|input| _ = rustix::net::shutdown(input, rustix::net::Shutdown::Write));
        }
        Ok(())
    }
}
