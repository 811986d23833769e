//! The launcher that runs a shim as a plain child process. It works everywhere, and confines nothing.
//!
//! A shim that has finished a task may be given another, which saves starting a process for each.

use std::collections::BTreeSet;
use std::fs::File;
use std::future::ready;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::future::BoxFuture;
use neap_protocol::wire::Assignment;
use neap_spec::capability::Capabilities;
use neap_spec::ids::TaskId;
use nix::unistd::getuid;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::{Availability, Launcher, Launching, OnStart, Registration, TaskHandle};
use crate::isolation::Protection;
use crate::shim::agent_socket::{self, ShimMessage};
use crate::shim::environment;
use crate::store::{LauncherState, Store, TaskRecord};
use crate::{processes, shim};

pub const REGISTRATION: Registration = Registration {
    probe: |node| {
        let launcher = ProcessLauncher { store: node.store.clone(), idle: IdleShims::default() };
        Box::pin(ready(Ok(Availability::Available(Arc::new(launcher)))))
    },
    recover,
};

const MAX_IDLE_SHIMS: usize = 16;

struct ProcessLauncher {
    store: Store,
    idle: IdleShims,
}

impl Launcher for ProcessLauncher {
    fn capabilities(&self) -> Capabilities {
        shim::CAPABILITIES
    }

    fn enforces(&self, _: Protection) -> bool {
        false
    }

    fn prepare(&self, _: &Assignment, _: &[String]) -> LauncherState {
        LauncherState::Null
    }

    fn launch(&self, record: &TaskRecord, fifo: File, on_start: OnStart) -> io::Result<Launching> {
        let (task, idle) = (record.assignment.task, self.idle.clone());
        let mut shim = self.send_to_a_shim(task, &fifo)?;
        Ok(Box::pin(async move {
            while let Some(message) = shim.next_message().await {
                match message {
                    ShimMessage::Started => on_start(),
                    ShimMessage::Idle => {
                        idle.add(shim, task);
                        break;
                    }
                }
            }
            Ok(())
        }))
    }

    fn forget(&self, task: TaskId) {
        self.idle.lock().iter_mut().for_each(|idle| _ = idle.unsynced_exit.take_if(|last| *last == task));
    }
}

impl ProcessLauncher {
    fn send_to_a_shim(&self, task: TaskId, fifo: &File) -> io::Result<Shim> {
        while let Some(shim) = self.idle.take() {
            // An idle shim may have been killed.
            if agent_socket::send_task(&shim.socket, task, fifo).is_ok() {
                return Ok(shim);
            }
        }
        let shim = Shim::spawn(&self.store)?;
        agent_socket::send_task(&shim.socket, task, fifo).map(|()| shim)
    }
}

/// A shim's process. Dropping this ends it, once it has no task.
struct Shim {
    process: Child,
    socket: tokio::net::UnixStream,
}

impl Shim {
    fn spawn(store: &Store) -> io::Result<Self> {
        let (socket, its_end) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let mut command = Command::from(processes::own_binary());
        command.arg("shim").arg(store.root()).env_clear().current_dir("/");
        let process = command.stdin(OwnedFd::from(its_end)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { process, socket: tokio::net::UnixStream::from_std(socket)? })
    }

    /// Returns the shim's next message, or `None` once it has exited.
    async fn next_message(&mut self) -> Option<ShimMessage> {
        let message = self.socket.read_u8().await.ok().and_then(ShimMessage::from_byte);
        if message.is_none() {
            let _ = self.process.wait().await;
        }
        message
    }
}

#[derive(Clone, Default)]
struct IdleShims(Arc<Mutex<Vec<IdleShim>>>);

struct IdleShim {
    shim: Shim,
    /// The shim's last task, until that is forgotten. The shim may still have to sync its exit, so it gets no other.
    unsynced_exit: Option<TaskId>,
}

impl IdleShims {
    fn lock(&self) -> MutexGuard<'_, Vec<IdleShim>> {
        self.0.lock().expect("a panic ends the process")
    }

    fn add(&self, shim: Shim, last_task: TaskId) {
        let mut idle = self.lock();
        if idle.len() < MAX_IDLE_SHIMS {
            idle.push(IdleShim { shim, unsynced_exit: Some(last_task) });
        }
    }

    fn take(&self) -> Option<Shim> {
        let mut idle = self.lock();
        let at = idle.iter().rposition(|idle| idle.unsynced_exit.is_none())?;
        Some(idle.remove(at).shim)
    }
}

struct ProcessHandle {
    store: Store,
    task: TaskId,
    /// The variable that marks the task's processes.
    marker: String,
}

fn recover(store: &Store, record: &TaskRecord) -> Option<Arc<dyn TaskHandle>> {
    record.launcher_state.as_null()?;
    let task = record.assignment.task;
    Some(Arc::new(ProcessHandle { store: store.clone(), task, marker: environment::marker(&record.journal, task) }))
}

impl TaskHandle for ProcessHandle {
    fn processes(&self) -> BTreeSet<u32> {
        processes::marked_with(&self.marker, self.store.read_uid(self.task).unwrap_or(getuid().as_raw()))
    }

    fn has_own_cgroup(&self) -> bool {
        false
    }

    fn set_cpus(&self, _: &[usize]) -> BoxFuture<'static, ()> {
        Box::pin(ready(()))
    }
}
