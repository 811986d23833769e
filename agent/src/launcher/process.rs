//! The launcher that runs a shim as a plain child process. It works everywhere, and confines nothing.

use std::collections::BTreeSet;
use std::fs::File;
use std::future::ready;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;

use neap_protocol::wire::Assignment;
use neap_spec::capability::Capabilities;
use neap_spec::ids::TaskId;
use nix::unistd::getuid;
use tokio::process::Command;

use super::pool::Pool;
use super::{Availability, Launcher, Launching, OnStart, Registration, TaskHandle};
use crate::isolation::Protection;
use crate::shim::environment;
use crate::store::{LauncherState, Store, TaskRecord};
use crate::{processes, shim};

pub const REGISTRATION: Registration = Registration {
    probe: |node| {
        let store = node.store.clone();
        let start =
            move || Box::pin(ready(start_shim(&store).map_err(|error| format!("cannot start its shim: {error}")))) as _;
        Box::pin(ready(Ok(Availability::Available(Arc::new(ProcessLauncher(Pool::new(0, Arc::new(start))))))))
    },
    recover,
};

struct ProcessLauncher(Pool);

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

    fn launch(&self, record: &TaskRecord, fifo: File, on_start: OnStart) -> Launching {
        self.0.launch(record, fifo, on_start)
    }

    fn forget(&self, task: TaskId) {
        self.0.forget(task);
    }
}

fn start_shim(store: &Store) -> io::Result<tokio::net::UnixStream> {
    let (socket, its_end) = UnixStream::pair()?;
    socket.set_nonblocking(true)?;
    let mut command = Command::from(processes::own_binary());
    command.arg("shim").arg(store.root()).env_clear().current_dir("/");
    let mut shim = command.stdin(OwnedFd::from(its_end)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    tokio::spawn(async move { shim.wait().await });
    tokio::net::UnixStream::from_std(socket)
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

    fn set_cpus(&self, _: &[usize]) {}
}
