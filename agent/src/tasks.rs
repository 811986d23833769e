//! The node's tasks: spawning their shims, adopting them after a restart, and giving them orders.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_common::hardware::Fault;
use neap_common::ids::TaskId;
use neap_common::job::{Exit, ExitCause};
use neap_common::wire::{Role, TaskStatus, Uptime};
use tokio::process::Command;
use tokio::sync::mpsc::UnboundedSender;

use crate::control::{self, Control, Order, StopOrder};
use crate::health::Prober;
use crate::reconcile::KnownTask;
use crate::store::{Store, TaskRecord};
use crate::watcher::{Change, Starter, Watcher, record_exit};

struct Live {
    gpus: Vec<String>,
    cpus: Vec<usize>,
    grace: Duration,
    has_lease: bool,
    is_stuck: bool,
    /// `None` once the shim is known to be gone, while what it left is being killed.
    control: Option<Arc<Control>>,
    last_stop: Option<StopOrder>,
    /// The time limit that this agent last gave the shim.
    last_limit: Option<Duration>,
    /// Why the agent stopped it by itself.
    verdict: Option<String>,
    /// The first error that the driver laid at its door. Later ones mostly follow from it.
    xid: Option<String>,
}

pub struct Tasks {
    /// The latest failure of a script.
    pub alarm: Option<Fault>,
    store: Store,
    address: String,
    known: BTreeMap<TaskId, KnownTask>,
    live: BTreeMap<TaskId, Live>,
    changes: UnboundedSender<(TaskId, Change)>,
}

impl Tasks {
    /// Also returns the newest version of the list that one of the tasks came from.
    pub fn adopt(store: Store, address: String, changes: UnboundedSender<(TaskId, Change)>) -> Result<(Self, u64)> {
        let mut tasks = Self { alarm: None, store, address, known: BTreeMap::new(), live: BTreeMap::new(), changes };
        let mut version = 0;
        for task in tasks.store.tasks().context("cannot list the recorded tasks")? {
            let record = tasks.store.read_task(task);
            version = record.as_ref().map_or(version, |record| record.version.max(version));
            if let Ok(exit) = tasks.store.read_exit(task) {
                tasks.alarm = tasks.store.read_alarm(task).or(tasks.alarm);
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

    pub fn gpus_of(&self, task: TaskId) -> &[String] {
        self.live.get(&task).map_or(&[], |live| &live.gpus)
    }

    /// The coordinator counts a stuck task's cores as free, and it uses none.
    pub fn cpus_taken(&self) -> BTreeSet<usize> {
        self.live.values().filter(|live| !live.is_stuck).flat_map(|live| live.cpus.iter().copied()).collect()
    }

    pub fn note_xid(&mut self, uuid: &str, xid: String) {
        let holder = self.holder(uuid);
        tracing::info!("{uuid} reported {xid}{}", holder.map(|task| format!(" under task {task}")).unwrap_or_default());
        if let Some(live) = holder.and_then(|task| self.live.get_mut(&task)) {
            live.xid.get_or_insert(xid);
        }
    }

    pub fn start(&mut self, record: TaskRecord) {
        match self.spawn_shim(&record) {
            Ok((control, starter)) => self.watch(record, control, Some(starter)),
            Err(error) => {
                let exit = Exit::without_code(ExitCause::NodeFault, format!("the agent cannot start it: {error}"));
                self.answer(&record.journal, record.assignment.task, exit);
            }
        }
    }

    fn spawn_shim(&self, record: &TaskRecord) -> io::Result<(Option<Control>, Starter)> {
        let task = record.assignment.task;
        self.store.write_task(record)?;
        self.store.reserve_exit(task)?;
        let shim_end = control::create(&self.store.control(task))?;
        let control = Control::connect(&self.store.control(task))?;
        if let Some(unit) = &record.unit {
            return Ok((control, Starter::SystemdRun(unit.starter(record, &self.store).spawn()?, shim_end)));
        }
        // This path works even after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("neap").arg("shim").arg(self.store.root()).arg(task.to_string()).env_clear().current_dir("/");
        Ok((control, Starter::Shim(command.stdin(shim_end).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?)))
    }

    fn watch(&mut self, record: TaskRecord, control: Option<Control>, starter: Option<Starter>) {
        let TaskRecord { journal, boot, assignment, lease, stuck_after, cpus, unit, .. } = record;
        let (task, control) = (assignment.task, control.map(Arc::new));
        let status = if starter.is_none() && control.is_some() { TaskStatus::Running } else { TaskStatus::Launching };
        self.known.insert(task, KnownTask::live(status, &assignment));
        let prober = match assignment.role {
            Role::Replica { port, .. } => {
                let (store, address) = (self.store.clone(), self.address.clone());
                Some(Prober { task, store, address, port, probe: assignment.probe.unwrap_or_default() })
            }
            Role::Rank { .. } => None,
        };
        let live = Live {
            gpus: assignment.gpus,
            cpus,
            grace: assignment.grace,
            has_lease: lease.is_some(),
            is_stuck: false,
            control: control.clone(),
            last_stop: None,
            last_limit: None,
            verdict: None,
            xid: None,
        };
        self.live.insert(task, live);
        let watcher = Watcher { store: self.store.clone(), changes: self.changes.clone(), task, journal, boot, unit };
        tokio::spawn(watcher.run(control, starter, stuck_after, prober));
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
            Change::Alarm(fault) => self.raise_alarm(fault),
            Change::Ended(exit) => {
                let message = self.live.remove(&task).and_then(|live| live.explain(&exit)).or(exit.message);
                self.known.insert(task, KnownTask::ended(Exit { message, ..exit }));
            }
        }
    }

    pub fn raise_alarm(&mut self, fault: Fault) {
        tracing::error!("the node is to be drained: {}", fault.reason);
        self.alarm = Some(fault);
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

    pub fn limit(&mut self, task: TaskId, limit: Duration) {
        if let Some(live) = self.live.get_mut(&task).filter(|live| live.last_limit != Some(limit))
            && live.control.as_ref().is_some_and(|control| control.send(Order::Limit(limit)))
        {
            live.last_limit = Some(limit);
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
    /// What the agent knows of an end, and the shim could not.
    fn explain(self, exit: &Exit) -> Option<String> {
        let has_failed = exit.is_own_failure();
        let end = exit.message.clone().or(exit.code.map(|code| format!("exited with code {code}")));
        let after_xid = self.xid.zip(end).map(|(xid, end)| format!("{end}, after its GPU reported {xid}"));
        self.verdict.or(after_xid.filter(|_| has_failed))
    }

    fn stop(&mut self, order: StopOrder) {
        if self.last_stop != Some(order)
            && self.control.as_ref().is_some_and(|control| control.send(Order::Stop(order)))
        {
            self.last_stop = Some(order);
        }
    }
}
