//! The shim's signal handlers, which wake its `poll`.

use std::cell::Cell;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;

pub const HANDLED: [Signal; 5] = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];

pub struct Signals {
    wakeups: UnixStream,
    terminated: Arc<AtomicBool>,
    has_been_told: Cell<bool>,
}

impl Signals {
    /// Installs the handlers. This also gives the command the default action for each, even if the agent inherited them
    /// as ignored.
    pub fn listen() -> io::Result<Self> {
        let (wakeups, sender) = UnixStream::pair()?;
        wakeups.set_nonblocking(true)?;
        let terminated = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(Signal::SIGTERM as i32, terminated.clone())?;
        for signal in HANDLED {
            signal_hook::low_level::pipe::register(signal as i32, sender.try_clone()?)?;
        }
        Ok(Self { wakeups, terminated, has_been_told: Cell::new(false) })
    }

    /// Whether SIGTERM has come since the last call.
    pub fn take(&self) -> bool {
        while (&self.wakeups).read(&mut [0; 64]).is_ok_and(|length| length == 64) {}
        let is_terminated = self.terminated.swap(false, Ordering::SeqCst);
        self.has_been_told.set(self.has_been_told.get() || is_terminated);
        is_terminated
    }

    /// Whether SIGTERM has ever come.
    pub fn must_exit(&self) -> bool {
        self.take() || self.has_been_told.get()
    }

    /// Waits for a signal, a readable source or the deadline. Returns whether a source is readable.
    pub fn wait<'a>(
        &'a self,
        sources: impl IntoIterator<Item = BorrowedFd<'a>>,
        deadline: Option<Instant>,
    ) -> io::Result<bool> {
        let sources = [self.wakeups.as_fd()].into_iter().chain(sources);
        let mut sources: Vec<PollFd> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        let timeout = deadline.map_or(PollTimeout::NONE, |deadline| {
            let milliseconds = deadline.saturating_duration_since(Instant::now()).as_nanos().div_ceil(1_000_000);
            PollTimeout::try_from(milliseconds).unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut sources, timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(sources[1..].iter().any(|source| source.any() == Some(true))),
            Err(error) => Err(error.into()),
        }
    }
}
