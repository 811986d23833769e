//! The node's tasks: spawning their shims, adopting them after a restart, and giving them orders.

use std::collections::BTreeMap;
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_common::ids::TaskId;
use neap_common::job::{Exit, ExitCause};
use neap_common::wire::{Role, TaskStatus, Uptime};
use tokio::process::{Child, Command};
use tokio::sync::mpsc::UnboundedSender;

use crate::control::{self, Control, Order, StopOrder};
use crate::health::Prober;
use crate::reconcile::KnownTask;
use crate::store::{Store, TaskRecord};
use crate::watcher::{Change, Watcher, record_exit};

struct Live {
    gpus: Vec<String>,
    grace: Duration,
    has_lease: bool,
    is_stuck: bool,
    /// `None` once the shim is known to be gone, while what it left is being killed.
    control: Option<Arc<Control>>,
    last_stop: Option<StopOrder>,
    /// Why the agent stopped it by itself.
    verdict: Option<String>,
}

pub struct Tasks {
    store: Store,
    address: String,
    known: BTreeMap<TaskId, KnownTask>,
    live: BTreeMap<TaskId, Live>,
    changes: UnboundedSender<(TaskId, Change)>,
}

impl Tasks {
    /// Also returns the newest version of the list that one of the tasks came from.
    pub fn adopt(store: Store, address: String, changes: UnboundedSender<(TaskId, Change)>) -> Result<(Self, u64)> {
        let mut tasks = Self { store, address, known: BTreeMap::new(), live: BTreeMap::new(), changes };
        let mut version = 0;
        for task in tasks.store.tasks().context("cannot list the recorded tasks")? {
            let record = tasks.store.read_task(task);
            version = record.as_ref().map_or(version, |record| record.version.max(version));
            if let Ok(exit) = tasks.store.read_exit(task) {
                tasks.note(task, Change::Ended(exit));
                continue;
            }
            let files = tasks.store.control(task).with_extension("*");
            let failed = || format!("cannot adopt task {task}; if it is over, remove {}", files.display());
            let record = record.with_context(failed)?;
            let control = Control::connect(&tasks.store.control(task)).with_context(failed)?;
            tasks.watch(record, control, None);
            if let Ok(exit) = tasks.store.read_stuck(task) {
                tasks.note(task, Change::Stuck(exit));
            }
        }
        Ok((tasks, version))
    }

    pub fn known(&self) -> &BTreeMap<TaskId, KnownTask> {
        &self.known
    }

    pub fn has_live(&self) -> bool {
        !self.live.is_empty()
    }

    pub fn is_live(&self, task: TaskId) -> bool {
        self.live.contains_key(&task)
    }

    pub fn stuck(&self) -> impl Iterator<Item = TaskId> {
        self.live.iter().filter(|(_, live)| live.is_stuck).map(|(&task, _)| task)
    }

    /// The live task that was given this GPU.
    pub fn holder(&self, uuid: &str) -> Option<TaskId> {
        self.live.iter().find(|(_, live)| live.gpus.iter().any(|gpu| gpu == uuid)).map(|(&task, _)| task)
    }

    pub fn start(&mut self, record: TaskRecord) {
        match self.spawn_shim(&record) {
            Ok((control, child)) => self.watch(record, control, Some(child)),
            Err(error) => {
                let exit = Exit::without_code(ExitCause::NodeFault, format!("the agent cannot start it: {error}"));
                self.answer(&record.journal, record.assignment.task, exit);
            }
        }
    }

    fn spawn_shim(&self, record: &TaskRecord) -> io::Result<(Option<Control>, Child)> {
        let task = record.assignment.task;
        self.store.write_task(record)?;
        self.store.reserve_exit(task)?;
        let shim_end = control::create(&self.store.control(task))?;
        let control = Control::connect(&self.store.control(task))?;
        // This path works even after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("neap").arg("shim").arg(self.store.root()).arg(task.to_string()).env_clear().current_dir("/");
        Ok((control, command.stdin(shim_end).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?))
    }

    fn watch(&mut self, record: TaskRecord, control: Option<Control>, child: Option<Child>) {
        let TaskRecord { journal, boot, assignment, lease, stuck_after, .. } = record;
        let (task, control) = (assignment.task, control.map(Arc::new));
        let status = if child.is_none() && control.is_some() { TaskStatus::Running } else { TaskStatus::Launching };
        self.known.insert(task, KnownTask::live(status, &assignment));
        let prober = match assignment.role {
            Role::Replica { port, .. } => {
                let (state_dir, address) = (self.store.root().to_owned(), self.address.clone());
                Some(Prober { task, state_dir, address, port, probe: assignment.probe.unwrap_or_default() })
            }
            Role::Rank { .. } => None,
        };
        let live = Live {
            gpus: assignment.gpus,
            grace: assignment.grace,
            has_lease: lease.is_some(),
            is_stuck: false,
            control: control.clone(),
            last_stop: None,
            verdict: None,
        };
        self.live.insert(task, live);
        let watcher = Watcher { store: self.store.clone(), changes: self.changes.clone(), task, journal, boot };
        tokio::spawn(watcher.run(control, child, stuck_after, prober));
    }

    pub fn note(&mut self, task: TaskId, change: Change) {
        match change {
            Change::Running => _ = self.known.entry(task).and_modify(|known| known.status = TaskStatus::Running),
            Change::Health(health) => _ = self.known.entry(task).and_modify(|known| known.health = Some(health)),
            Change::Unhealthy(reason) => {
                if let Some(live) = self.live.get_mut(&task).filter(|live| live.last_stop.is_none()) {
                    live.verdict = Some(reason);
                    self.stop(task, None);
                }
            }
            Change::Stuck(exit) => {
                self.live.entry(task).and_modify(|live| live.is_stuck = true);
                self.known.insert(task, KnownTask::ended(exit));
            }
            Change::Ended(exit) => {
                let message = self.live.remove(&task).and_then(|live| live.verdict).or(exit.message);
                self.known.insert(task, KnownTask::ended(Exit { message, ..exit }));
            }
        }
    }

    pub fn answer(&mut self, journal: &str, task: TaskId, exit: Exit) {
        record_exit(&self.store, journal, task, &exit);
        self.note(task, Change::Ended(exit));
    }

    pub fn stop(&mut self, task: TaskId, grace: Option<Duration>) {
        if let Some(live) = self.live.get_mut(&task) {
            live.stop(StopOrder { grace: grace.unwrap_or(live.grace), is_return: false });
        }
    }

    pub fn renew(&self, task: TaskId, heard: Uptime) {
        if let Some(control) = self.live.get(&task).filter(|live| live.has_lease).and_then(|live| live.control.as_ref())
        {
            control.send(Order::Renew(heard));
        }
    }

    pub fn give_all_back(&mut self, longest_grace: Duration) {
        for live in self.live.values_mut() {
            live.stop(StopOrder { grace: live.grace.min(longest_grace), is_return: true });
        }
    }

    /// A stuck task keeps its files, so that a later agent too knows what holds its GPUs.
    pub fn forget(&mut self, task: TaskId) {
        if !self.is_live(task) {
            self.store.forget(task);
        }
        self.known.remove(&task);
    }
}

impl Live {
    fn stop(&mut self, order: StopOrder) {
        if self.last_stop != Some(order)
            && self.control.as_ref().is_some_and(|control| control.send(Order::Stop(order)))
        {
            self.last_stop = Some(order);
        }
    }
}
