//! The node's tasks: spawning their shims, adopting them after a restart, and learning of their ends.

use std::collections::BTreeMap;
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_common::ids::TaskId;
use neap_common::job::{Exit, ExitCause};
use neap_common::wire::TaskStatus;
use nix::sys::signal::Signal;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::mpsc::UnboundedSender;

use crate::control::{self, Control, StopOrder};
use crate::store::{Store, TaskRecord, boot_id};
use crate::{environment, processes};

pub type StatusChange = (TaskId, TaskStatus);

struct Live {
    gpus: Vec<String>,
    grace: Duration,
    /// `None` once the shim is known to be gone, while what it left is being killed.
    control: Option<Arc<Control>>,
    last_order: Option<StopOrder>,
}

pub struct Tasks {
    store: Store,
    statuses: BTreeMap<TaskId, TaskStatus>,
    live: BTreeMap<TaskId, Live>,
    changes: UnboundedSender<StatusChange>,
}

impl Tasks {
    /// Also returns the newest version of the list that one of the tasks came from.
    pub fn adopt(store: Store, changes: UnboundedSender<StatusChange>) -> Result<(Self, u64)> {
        let mut tasks = Self { store, statuses: BTreeMap::new(), live: BTreeMap::new(), changes };
        let mut version = 0;
        for task in tasks.store.tasks().context("cannot list the recorded tasks")? {
            let record = tasks.store.read_task(task);
            version = record.as_ref().map_or(version, |record| record.version.max(version));
            if let Ok(exit) = tasks.store.read_exit(task) {
                tasks.statuses.insert(task, TaskStatus::Ended(exit));
            } else {
                let failed = || format!("cannot adopt task {task} from {}", tasks.store.root().display());
                let record = record.with_context(failed)?;
                let control = Control::connect(&tasks.store.control(task)).with_context(failed)?;
                tasks.watch(record, control, None);
            }
        }
        Ok((tasks, version))
    }

    pub fn statuses(&self) -> &BTreeMap<TaskId, TaskStatus> {
        &self.statuses
    }

    pub fn has_live(&self) -> bool {
        !self.live.is_empty()
    }

    pub fn is_live(&self, task: TaskId) -> bool {
        self.live.contains_key(&task)
    }

    /// The live task that was given this GPU.
    pub fn holder(&self, uuid: &str) -> Option<TaskId> {
        self.live.iter().find(|(_, live)| live.gpus.iter().any(|gpu| gpu == uuid)).map(|(&task, _)| task)
    }

    pub fn start(&mut self, record: TaskRecord) {
        match self.spawn_shim(&record) {
            Ok((control, child)) => self.watch(record, control, Some(child)),
            Err(error) => {
                let exit = Exit::without_code(ExitCause::LaunchFailed, format!("the agent cannot start it: {error}"));
                self.answer(&record.journal, record.assignment.task, exit);
            }
        }
    }

    fn spawn_shim(&self, record: &TaskRecord) -> io::Result<(Option<Control>, Child)> {
        let task = record.assignment.task;
        self.store.write_task(record)?;
        let shim_end = control::create(&self.store.control(task))?;
        let control = Control::connect(&self.store.control(task))?;
        // This path works even after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("neap").arg("shim").arg(self.store.root()).arg(task.to_string()).env_clear().current_dir("/");
        Ok((control, command.stdin(shim_end).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?))
    }

    fn watch(&mut self, record: TaskRecord, control: Option<Control>, child: Option<Child>) {
        let TaskRecord { journal, boot, assignment, .. } = record;
        let (task, control) = (assignment.task, control.map(Arc::new));
        let is_running = child.is_none() && control.is_some();
        self.statuses.insert(task, if is_running { TaskStatus::Running } else { TaskStatus::Launching });
        let live = Live { gpus: assignment.gpus, grace: assignment.grace, control: control.clone(), last_order: None };
        self.live.insert(task, live);
        let (store, changes) = (self.store.clone(), self.changes.clone());
        tokio::spawn(async move {
            if let Some(mut child) = child {
                // The shim writes one byte once the command has started.
                if let Some(mut stdout) = child.stdout.take()
                    && stdout.read_u8().await.is_ok()
                {
                    let _ = changes.send((task, TaskStatus::Running));
                }
                let _ = child.wait().await;
            } else if let Some(control) = control {
                control.closed().await;
            }
            let exit = match store.read_exit(task) {
                Ok(exit) => exit,
                Err(_) => clean_up_after_shim(&store, &journal, &boot, task).await,
            };
            let _ = changes.send((task, TaskStatus::Ended(exit)));
        });
    }

    pub fn set_status(&mut self, task: TaskId, status: TaskStatus) {
        if matches!(status, TaskStatus::Ended(_)) {
            self.live.remove(&task);
        }
        self.statuses.insert(task, status);
    }

    pub fn answer(&mut self, journal: &str, task: TaskId, exit: Exit) {
        record_exit(&self.store, journal, task, &exit);
        self.set_status(task, TaskStatus::Ended(exit));
    }

    pub fn stop(&mut self, task: TaskId, grace: Option<Duration>) {
        if let Some(live) = self.live.get_mut(&task) {
            live.order(StopOrder { grace: grace.unwrap_or(live.grace), is_return: false });
        }
    }

    pub fn give_all_back(&mut self, longest_grace: Duration) {
        for live in self.live.values_mut() {
            live.order(StopOrder { grace: live.grace.min(longest_grace), is_return: true });
        }
    }

    pub fn forget(&mut self, task: TaskId) {
        self.store.forget(task);
        self.statuses.remove(&task);
    }
}

impl Live {
    fn order(&mut self, order: StopOrder) {
        if let Some(control) = self.control.as_ref().filter(|_| self.last_order != Some(order)) {
            control.stop(order);
            self.last_order = Some(order);
        }
    }
}

/// The shim left no exit record, so the task's processes may still hold its GPUs.
async fn clean_up_after_shim(store: &Store, journal: &str, boot: &str, task: TaskId) -> Exit {
    loop {
        let survivors = processes::marked_with(&environment::marker(journal, task));
        if survivors.is_empty() {
            break;
        }
        processes::signal(&survivors, Signal::SIGKILL);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let exit = if boot != boot_id() {
        Exit::without_code(ExitCause::Lost, "the node restarted")
    } else if store.output(journal, task).exists() {
        Exit::without_code(ExitCause::Lost, "its shim was killed, so its processes were too")
    } else {
        Exit::without_code(ExitCause::Returned, "its shim died before starting it")
    };
    record_exit(store, journal, task, &exit);
    exit
}

fn record_exit(store: &Store, journal: &str, task: TaskId, exit: &Exit) {
    if let Err(error) = store.write_exit(journal, task, exit.clone()) {
        tracing::error!("cannot record the end of task {task} in {}: {error}", store.root().display());
    }
}
