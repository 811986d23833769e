//! NVML runs in child processes. Only a new process loads an upgraded library, and only a process's end is sure to let
//! go of its GPUs.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use neap_protocol::codec;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::nvml::{self, Answer, Failure, Session};

/// The word after `neap` that makes it a prober.
pub const PROBER_VERB: &str = "probe-gpus";

#[derive(Default, Serialize, Deserialize)]
pub struct Question {
    /// The indices of GPUs not to open. It is the same for each question to one prober.
    pub skipped: BTreeSet<u32>,
    pub tries_cuda: bool,
}

/// Dropping it ends the process.
pub struct Prober {
    process: Option<Child>,
    line: UnixStream,
}

impl Prober {
    pub fn start() -> io::Result<Self> {
        let (line, its_end) = UnixStream::pair()?;
        // This path works even after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("neap").arg(PROBER_VERB).stdin(OwnedFd::from(its_end)).stdout(Stdio::null());
        Ok(Self { process: Some(command.spawn()?), line })
    }

    pub fn ask(&mut self, question: &Question) {
        // If it has died, `answer` says so.
        let _ = send(&mut self.line, question);
    }

    pub fn answers_within(&self, patience: Duration) -> bool {
        let patience = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.line.as_fd(), PollFlags::POLLIN)], patience) == Ok(1)
    }

    /// Waits for as long as the driver hangs.
    pub fn answer(&mut self) -> Answer {
        receive(&mut self.line).unwrap_or_else(|_| Failure::Other("the process that called it died".to_owned()).into())
    }
}

impl Drop for Prober {
    /// It ends when its line closes, unless the driver hangs. Killing it in the middle of a call could hang the driver.
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = std::thread::Builder::new().spawn(move || process.wait());
        }
    }
}

/// The prober's side: answers on standard input until that closes.
pub fn run_prober() -> io::Result<()> {
    let mut line = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Ok(mut question) = receive::<Question>(&mut line) else { return Ok(()) };
    let nvml = nvml::start(!question.skipped.is_empty());
    let mut session = nvml.as_ref().map(Session::new);
    loop {
        let answer = match &mut session {
            Ok(session) => session.answer(&question),
            Err(failure) => failure.clone().into(),
        };
        match send(&mut line, &answer).and_then(|()| receive(&mut line)) {
            Ok(next) => question = next,
            Err(_) => return Ok(()),
        }
    }
}

fn send(line: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = codec::encode(message);
    line.write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat())
}

fn receive<T: DeserializeOwned>(line: &mut UnixStream) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 4], Vec::new());
    line.read_exact(&mut length)?;
    line.take(u32::from_le_bytes(length).into()).read_to_end(&mut bytes)?;
    codec::decode(&bytes).map_err(io::Error::other)
}
