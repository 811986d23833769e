//! The control FIFO, which carries orders from the agent to a task's shim.
//!
//! The shim is the only reader, and closes the FIFO when the task ends. So any later agent can tell whether the task
//! still runs, without trusting a process id that may have been reused.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use neap_protocol::wire::Uptime;
use neap_spec::exit::StopReason;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use tokio::io::Interest;
use tokio::net::unix::pipe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StopOrder {
    pub grace: Duration,
    /// The node is stopping the task on its own, so the job is to be placed again.
    pub is_return: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Stop(StopOrder),
    /// Renews the lease, from this time.
    Renew(Uptime),
    /// Sets the time limit, counted from the command's start.
    Limit(Duration),
    /// The coordinator's reason for the next stop, which decides the stop message and whether `--signal` goes first.
    Reason(StopReason),
    /// Wakes a shim that waits for its image's digest, which is in the store now.
    ImagePinned,
}

/// A reason is sent as its place in this list, so new ones go at the end.
const REASONS: [StopReason; 7] = [
    StopReason::Cancelled,
    StopReason::TimeLimit,
    StopReason::Preempted,
    StopReason::Paused,
    StopReason::Requeued,
    StopReason::GpuFailed,
    StopReason::NodeFailed,
];

/// An order is one byte for its kind and eight for a number, such as of milliseconds. A shim outlives upgrades of the
/// agent, so this encoding must not change.
impl Order {
    fn to_bytes(self) -> Vec<u8> {
        let (kind, number) = match self {
            Self::Stop(StopOrder { grace, is_return }) => (is_return.into(), (Uptime(0) + grace).0),
            Self::Renew(heard) => (2, heard.0),
            Self::Limit(limit) => (3, (Uptime(0) + limit).0),
            Self::Reason(reason) => (4, REASONS.iter().position(|&each| each == reason).unwrap_or(usize::MAX) as u64),
            Self::ImagePinned => (5, 0),
        };
        [&[kind][..], &number.to_le_bytes()].concat()
    }

    /// Returns the next order, or `None` if none is waiting. Unknown kinds, from a newer agent, are skipped.
    pub fn read(mut fifo: &File) -> Option<Self> {
        loop {
            let mut bytes = [0; 9];
            fifo.read_exact(&mut bytes).ok()?;
            let [kind, number @ ..] = bytes;
            let number = u64::from_le_bytes(number);
            match kind {
                0 | 1 => {
                    return Some(Self::Stop(StopOrder { grace: Duration::from_millis(number), is_return: kind == 1 }));
                }
                2 => return Some(Self::Renew(Uptime(number))),
                3 => return Some(Self::Limit(Duration::from_millis(number))),
                4 if number < REASONS.len() as u64 => return Some(Self::Reason(REASONS[number as usize])),
                5 => return Some(Self::ImagePinned),
                _ => {}
            }
        }
    }
}

/// Creates the FIFO, and returns the shim's end.
pub fn create(path: &Path) -> io::Result<File> {
    nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    // It is open for writing too, so that the shim sees no end of file while the agent is down.
    File::options().read(true).write(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)
}

/// The agent's end of the FIFO.
pub struct Control {
    orders: File,
    watched: pipe::Sender,
}

impl Control {
    /// Opens the FIFO, or returns `None` if the shim is gone.
    pub fn connect(path: &Path) -> io::Result<Option<Self>> {
        match File::options().write(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path) {
            Ok(file) => Ok(Some(Self { orders: file.try_clone()?, watched: pipe::Sender::from_file(file)? })),
            Err(error) if matches!(error.raw_os_error(), Some(nix::libc::ENXIO | nix::libc::ENOENT)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns whether the order was sent. Sending fails if the shim is gone, or has been frozen until the FIFO is
    /// full.
    pub fn send(&self, order: Order) -> bool {
        (&self.orders).write_all(&order.to_bytes()).is_ok()
    }

    pub async fn closed(&self) {
        let _ = self.watched.ready(Interest::ERROR).await;
    }
}
