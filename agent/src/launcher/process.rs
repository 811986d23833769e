//! The shims that are plain processes, as the agent sees them. One that has seen a task through may be given another,
//! which saves starting a program for each.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use neap_spec::ids::TaskId;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::shim::agent_socket::{self, Word};
use crate::store::Store;

const MOST_IDLE: usize = 16;

/// Dropping this ends the shim, once it has no task.
pub struct Shim {
    process: Child,
    line: tokio::net::UnixStream,
}

impl Shim {
    fn spawn(store: &Store) -> io::Result<Self> {
        let (line, its_end) = UnixStream::pair()?;
        line.set_nonblocking(true)?;
        // This path works even after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("neap").arg("shim").arg(store.root()).env_clear().current_dir("/");
        let process = command.stdin(OwnedFd::from(its_end)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { process, line: tokio::net::UnixStream::from_std(line)? })
    }

    /// `None` once it has exited.
    pub async fn next_word(&mut self) -> Option<Word> {
        let word = self.line.read_u8().await.ok().and_then(Word::from_byte);
        if word.is_none() {
            let _ = self.process.wait().await;
        }
        word
    }
}

/// Each with its last task.
#[derive(Default)]
pub struct IdleShims(Vec<(TaskId, Shim)>);

impl IdleShims {
    pub fn add(&mut self, last_task: TaskId, shim: Shim) {
        if self.0.len() < MOST_IDLE {
            self.0.push((last_task, shim));
        }
    }

    /// A shim has its last exit record to sync until that task `is_forgotten`.
    pub fn hand_over(
        &mut self,
        store: &Store,
        task: TaskId,
        control: &File,
        is_forgotten: impl Fn(TaskId) -> bool,
    ) -> io::Result<Shim> {
        while let Some(at) = self.0.iter().rposition(|&(last, _)| is_forgotten(last)) {
            let (_, shim) = self.0.remove(at);
            // It may have been killed.
            if agent_socket::send_task(&shim.line, task, control).is_ok() {
                return Ok(shim);
            }
        }
        let shim = Shim::spawn(store)?;
        agent_socket::send_task(&shim.line, task, control).map(|()| shim)
    }
}
