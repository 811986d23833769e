//! The FIFO between an agent and a shim.
//!
//! The shim is its only reader. So it carries stop orders, and it also shows whether that very shim is alive and
//! when it dies, to any later agent, with no process id that could have been reused.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use neap_common::job::ExitCause;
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

impl StopOrder {
    pub fn cause(self) -> ExitCause {
        if self.is_return { ExitCause::Returned } else { ExitCause::Stopped }
    }

    /// `None` when no order is waiting.
    pub fn read(mut fifo: &File) -> Option<Self> {
        let mut bytes = [0; 9];
        fifo.read_exact(&mut bytes).ok()?;
        let [is_return, grace @ ..] = bytes;
        Some(Self { grace: Duration::from_millis(u64::from_le_bytes(grace)), is_return: is_return == 1 })
    }
}

/// Makes the FIFO, and returns the end for the shim to inherit.
pub fn create(path: &Path) -> io::Result<File> {
    nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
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

    pub fn stop(&self, order: StopOrder) {
        let grace = u64::try_from(order.grace.as_millis()).unwrap_or(u64::MAX);
        // This fails only if the shim is gone, which `closed` reports.
        let _ = (&self.orders).write_all(&[&[order.is_return.into()][..], &grace.to_le_bytes()].concat());
    }

    pub async fn closed(&self) {
        let _ = self.watched.ready(Interest::ERROR).await;
    }
}
