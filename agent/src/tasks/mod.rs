//! The node's tasks: spawning their shims, adopting them after a restart, and giving them orders.

pub mod environment;
pub mod watcher;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_protocol::wire::{Role, TaskStatus, Uptime};
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::Fault;
use neap_spec::ids::TaskId;
use tokio::sync::mpsc::UnboundedSender;

use crate::health::Prober;
use crate::launcher::process::IdleShims;
use crate::launcher::systemd::Unit;
use crate::node::reconcile::KnownTask;
use crate::shim::control::{self, Control, Order, StopOrder};
use crate::store::start_log::Starts;
use crate::store::{Store, TaskRecord, cause_of};
use crate::tasks::watcher::{Change, RESTARTED, Starter, Watcher, record_exit};

/// The CPUs of a live task.
pub struct Pinning {
    pub own: Vec<usize>,
    /// `None` unless it may borrow.
    pub borrowed: Option<Vec<usize>>,
    pub unit: Option<Unit>,
}

struct Live {
    gpus: Vec<String>,
    cpus: Pinning,
    grace: Duration,
    has_lease: bool,
    is_stuck: bool,
    /// It is a replica without a tunnel, so anyone can reach its port.
    is_open: bool,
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
    /// Each with its shim's end of the FIFO.
    unlaunched: Vec<(TaskRecord, File)>,
    starts: Starts,
    idle_shims: IdleShims,
    changes: UnboundedSender<(TaskId, Change)>,
}

impl Tasks {
    /// Also returns the newest version of the list that one of the tasks came from.
    pub fn adopt(store: Store, address: String, changes: UnboundedSender<(TaskId, Change)>) -> Result<(Self, u64)> {
        let (starts, idle_shims) = (Starts::new(store.clone()), IdleShims::default());
        let (known, live, unlaunched) = Default::default();
        let mut tasks = Self { alarm: None, store, address, known, live, unlaunched, starts, idle_shims, changes };
        let (journal, mut version) = (tasks.store.journal().unwrap_or_default(), 0);
        let before_reboot = tasks.starts.before_reboot(&journal);
        let mut ids = tasks.store.tasks().context("cannot list the recorded tasks")?;
        ids.extend(before_reboot.iter().flatten());
        for task in ids {
            let record = tasks.store.read_task(task);
            version = record.as_ref().map_or(version, |record| record.version.max(version));
            match (tasks.store.read_exit(task), record) {
                (Ok((exit, alarm)), _) => {
                    tasks.alarm = alarm.or(tasks.alarm);
                    tasks.note(task, Change::Ended(exit));
                }
                (_, Err(_)) if before_reboot.is_some() => {
                    tasks.answer(&journal, task, Exit::without_code(ExitCause::Lost, RESTARTED));
                }
                (_, record) => record.and_then(|record| tasks.adopt_live(record)).with_context(|| {
                    let files = tasks.store.control(task).with_extension("*");
                    format!("cannot adopt task {task}; if it is over, remove {}", files.display())
                })?,
            }
        }
        // Now, so that a later agent can tell a reboot. If the disk is full, the first start tries again.
        let _ = tasks.starts.write(&journal, tasks.known.keys().copied().collect());
        Ok((tasks, version))
    }

    fn adopt_live(&mut self, record: TaskRecord) -> io::Result<()> {
        let task = record.assignment.task;
        let control = Control::connect(&self.store.control(task))?;
        let status = if control.is_some() { TaskStatus::Running } else { TaskStatus::Launching };
        self.add_live(&record, control, status);
        self.watch(record, None);
        if let Ok(exit) = self.store.read_stuck(task) {
            self.note(task, Change::Stuck(exit));
        }
        Ok(())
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

    pub fn has_open_replica(&self) -> bool {
        self.live.values().any(|live| live.is_open)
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
    pub fn pinnings(&self) -> impl Iterator<Item = (TaskId, &Pinning)> {
        self.live.iter().filter(|(_, live)| !live.is_stuck).map(|(&task, live)| (task, &live.cpus))
    }

    pub fn set_borrowed(&mut self, task: TaskId, cpus: Vec<usize>) {
        if let Some(borrowed) = self.live.get_mut(&task).and_then(|live| live.cpus.borrowed.as_mut()) {
            *borrowed = cpus;
        }
    }

    pub fn note_xid(&mut self, uuid: &str, xid: String) {
        let holder = self.holder(uuid);
        tracing::info!("{uuid} reported {xid}{}", holder.map(|task| format!(" under task {task}")).unwrap_or_default());
        if let Some(live) = holder.and_then(|task| self.live.get_mut(&task)) {
            live.xid.get_or_insert(xid);
        }
    }

    /// The task holds its GPUs and takes orders from here on, and runs after [`Self::launch`].
    pub fn start(&mut self, record: TaskRecord) {
        let task = record.assignment.task;
        let prepare = || {
            self.store.write_task(&record)?;
            self.store.reserve_exit(task)?;
            Ok((control::create(&self.store.control(task))?, Control::connect(&self.store.control(task))?))
        };
        match prepare() {
            Ok((shim_end, control)) => {
                self.add_live(&record, control, TaskStatus::Launching);
                self.unlaunched.push((record, shim_end));
            }
            Err(error) => self.fail_to_start(&record, &error),
        }
    }

    /// One sync serves all the tasks of a list.
    pub fn launch(&mut self) {
        let Some((first, _)) = self.unlaunched.first() else { return };
        let noted = self.starts.write(&first.journal, self.known.keys().copied().collect());
        for (record, shim_end) in std::mem::take(&mut self.unlaunched) {
            match noted.as_ref().map(|()| self.find_starter(&record, shim_end)) {
                Ok(Ok(starter)) => self.watch(record, Some(starter)),
                Ok(Err(ref error)) | Err(&ref error) => self.fail_to_start(&record, error),
            }
        }
    }

    fn fail_to_start(&mut self, record: &TaskRecord, error: &io::Error) {
        let exit = Exit::without_code(cause_of(error), format!("the agent cannot start it: {error}"));
        self.answer(&record.journal, record.assignment.task, exit);
    }

    fn find_starter(&mut self, record: &TaskRecord, shim_end: File) -> io::Result<Starter> {
        if let Some(unit) = &record.unit {
            return Ok(Starter::SystemdRun(unit.starter(record, &self.store).spawn()?, shim_end));
        }
        let is_forgotten = |task| !self.known.contains_key(&task);
        self.idle_shims.hand_over(&self.store, record.assignment.task, &shim_end, is_forgotten).map(Starter::Shim)
    }

    fn add_live(&mut self, record: &TaskRecord, control: Option<Control>, status: TaskStatus) {
        let TaskRecord { assignment, lease, cpus, borrowed_cpus, unit, .. } = record;
        let borrowed = (assignment.borrows_cores && !cpus.is_empty()).then(|| borrowed_cpus.clone());
        self.known.insert(assignment.task, KnownTask::live(status, assignment));
        let live = Live {
            gpus: assignment.gpus.clone(),
            cpus: Pinning { own: cpus.clone(), borrowed, unit: unit.clone() },
            grace: assignment.grace,
            has_lease: lease.is_some(),
            is_stuck: false,
            is_open: matches!(assignment.role, Role::Replica { .. }) && record.privacy.tunnel.is_none(),
            control: control.map(Arc::new),
            last_stop: None,
            last_limit: None,
            verdict: None,
            xid: None,
        };
        self.live.insert(assignment.task, live);
    }

    fn watch(&self, record: TaskRecord, starter: Option<Starter>) {
        let TaskRecord { journal, boot, assignment, stuck_after, unit, .. } = record;
        let task = assignment.task;
        let prober = match assignment.role {
            Role::Replica { port, .. } => {
                let (store, address) = (self.store.clone(), self.address.clone());
                Some(Prober { task, store, address, port, probe: assignment.probe.unwrap_or_default() })
            }
            Role::Rank { .. } => None,
        };
        let watcher = Watcher { store: self.store.clone(), changes: self.changes.clone(), task, journal, boot, unit };
        tokio::spawn(watcher.run(self.live[&task].control.clone(), starter, stuck_after, prober));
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
            Change::Free(shim) => self.idle_shims.add(task, shim),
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

    pub fn warn(&self, task: TaskId) {
        let live = self.live.get(&task).filter(|live| live.last_stop.is_none());
        live.and_then(|live| live.control.as_ref()).inspect(|control| _ = control.send(Order::Warn));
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
