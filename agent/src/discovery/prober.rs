//! A prober: a child process that calls NVML.
//!
//! Only a new process loads an upgraded library, and only a process's exit is sure to close its GPUs.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::time::Duration;

use neap_service::frames::{self, read_blocking as receive};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use super::nvml::{self, Answer, Failure, Session};
use crate::processes;

/// The hidden subcommand that runs a prober.
pub const PROBER_VERB: &str = "probe-gpus";

#[derive(Default, Serialize, Deserialize)]
pub struct Query {
    /// The indices of the GPUs not to open. They must be the same in every query to one prober.
    pub skipped: BTreeSet<u32>,
    pub tries_cuda: bool,
}

/// The agent's handle to a prober. Dropping it ends the process.
pub struct Prober {
    process: Option<Child>,
    socket: UnixStream,
}

impl Prober {
    pub fn start() -> io::Result<Self> {
        let (socket, its_end) = UnixStream::pair()?;
        let mut command = processes::own_binary();
        command.arg(PROBER_VERB).stdin(OwnedFd::from(its_end)).stdout(Stdio::null());
        Ok(Self { process: Some(command.spawn()?), socket })
    }

    pub fn ask(&mut self, query: &Query) {
        // If the prober has died, `answer` reports that.
        let _ = send(&mut self.socket, query);
    }

    pub fn answers_within(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }

    /// Waits for the answer, however long the driver hangs.
    pub fn answer(&mut self) -> Answer {
        receive(&mut self.socket)
            .unwrap_or_else(|_| Failure::Other("the process that called it died".to_owned()).into())
    }
}

impl Drop for Prober {
    /// The prober exits when its socket closes. It is never killed, since that could hang the driver in mid-call.
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = std::thread::Builder::new().spawn(move || process.wait());
        }
    }
}

/// Runs the prober, which answers queries on standard input until that closes.
pub fn run_prober() -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Ok(mut query) = receive::<Query>(&mut socket) else { return Ok(()) };
    let nvml = nvml::start(!query.skipped.is_empty());
    let mut session = nvml.as_ref().map(Session::new);
    loop {
        let answer = match &mut session {
            Ok(session) => session.answer(&query),
            Err(failure) => failure.clone().into(),
        };
        match send(&mut socket, &answer).and_then(|()| receive(&mut socket)) {
            Ok(next) => query = next,
            Err(_) => return Ok(()),
        }
    }
}

fn send(socket: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all(&frames::encode(message))
}
