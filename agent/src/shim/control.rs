//! The FIFO between an agent and a shim.
//!
//! The shim is its only reader. So it carries orders, and it also shows whether that very shim still has the task, and
//! when it ends it or dies, to any later agent, with no process id that could have been reused.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use neap_protocol::wire::Uptime;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use tokio::io::Interest;
use tokio::net::unix::pipe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StopOrder {
    pub grace: Duration,
    /// The node is giving the task back, and the coordinator did not ask.
    pub is_return: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Stop(StopOrder),
    Renew(Uptime),
    /// The time limit, from the command's start.
    Limit(Duration),
    /// The stop that follows does not end the job, so its `--signal` comes first.
    Warn,
}

/// A kind, and a number of milliseconds. A shim outlives upgrades, so these bytes are a format too.
impl Order {
    fn to_bytes(self) -> Vec<u8> {
        let (kind, number) = match self {
            Self::Stop(StopOrder { grace, is_return }) => (is_return.into(), (Uptime(0) + grace).0),
            Self::Renew(heard) => (2, heard.0),
            Self::Limit(limit) => (3, (Uptime(0) + limit).0),
            Self::Warn => (4, 0),
        };
        [&[kind][..], &number.to_le_bytes()].concat()
    }

    /// `None` when no order is waiting. One of a kind that a later agent has added is passed over.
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
                4 => return Some(Self::Warn),
                _ => {}
            }
        }
    }
}

/// Makes the FIFO, and returns a shim's end.
pub fn create(path: &Path) -> io::Result<File> {
    nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    open(path)
}

/// The shim's end. It is open for writing too, so that it sees no end of file while there is no agent.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)
}

/// The agent's end.
pub struct Control {
    orders: File,
    watched: pipe::Sender,
}

impl Control {
    /// `None` if the shim is gone.
    pub fn connect(path: &Path) -> io::Result<Option<Self>> {
        match File::options().write(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path) {
            Ok(file) => Ok(Some(Self { orders: file.try_clone()?, watched: pipe::Sender::from_file(file)? })),
            Err(error) if matches!(error.raw_os_error(), Some(nix::libc::ENXIO | nix::libc::ENOENT)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fails if the shim is gone, which `closed` reports, or has been frozen for hours.
    pub fn send(&self, order: Order) -> bool {
        (&self.orders).write_all(&order.to_bytes()).is_ok()
    }

    pub async fn closed(&self) {
        let _ = self.watched.ready(Interest::ERROR).await;
    }
}
