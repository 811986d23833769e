//! The table of the node's tasks: launching them, adopting them after a restart, and sending orders to their shims.

pub mod watcher;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_protocol::wire::{Role, TaskStatus, Uptime};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::hardware::Fault;
use neap_spec::ids::TaskId;
use tokio::sync::mpsc::UnboundedSender;

use crate::health::HealthCheck;
use crate::launcher::{self, Launcher, Launching, TaskHandle};
use crate::node::reconcile::KnownTask;
use crate::shim::control::{self, Control, Order, StopOrder};
use crate::store::start_log::StartLog;
use crate::store::{Store, TaskRecord, exit_cause_of};
use crate::tasks::watcher::{RESTARTED, TaskEvent, Watcher, store_exit};

const SHORT_GRACE: Duration = Duration::from_secs(1);

/// The CPUs of a live task.
pub struct TaskCpus {
    pub own: Vec<usize>,
    /// The CPUs that the task borrows now, or `None` if it may not borrow.
    pub borrowed: Option<Vec<usize>>,
    /// The CPUs that this agent started it on. Empty if it was adopted.
    pub at_start: Vec<usize>,
}

struct LiveTask {
    gpus: Vec<String>,
    gpu_memory: Option<u64>,
    cpus: TaskCpus,
    handle: Arc<dyn TaskHandle>,
    grace: Duration,
    has_lease: bool,
    is_stuck: bool,
    /// The task is a replica without a tunnel, so anyone can reach its port.
    is_open: bool,
    /// `None` if the shim was already gone at adoption, and its processes are being killed.
    control: Option<Arc<Control>>,
    last_stop: Option<StopOrder>,
    /// The time limit that this agent last gave the shim.
    last_limit: Option<Duration>,
    /// Why the agent stopped the task on its own.
    stop_reason: Option<String>,
    /// The first XID error on the task's GPUs. Later ones mostly follow from it.
    xid: Option<String>,
}

pub struct Tasks {
    /// The latest failure of a script.
    pub alarm: Option<Fault>,
    store: Store,
    address: String,
    known: BTreeMap<TaskId, KnownTask>,
    live: BTreeMap<TaskId, LiveTask>,
    /// The tasks that wait for [`Self::launch`], each with its shim's end of the FIFO.
    unlaunched: Vec<(TaskRecord, File, Arc<dyn Launcher>)>,
    start_log: StartLog,
    events: UnboundedSender<(TaskId, TaskEvent)>,
}

impl Tasks {
    /// Adopts the tasks in the state folder. Also returns the highest version of a list that started one of them.
    pub fn adopt(store: Store, address: String, events: UnboundedSender<(TaskId, TaskEvent)>) -> Result<(Self, u64)> {
        let start_log = StartLog::new(store.clone());
        let (known, live, unlaunched) = Default::default();
        let mut tasks = Self { alarm: None, store, address, known, live, unlaunched, start_log, events };
        let (journal, mut version) = (tasks.store.journal().unwrap_or_default(), 0);
        let before_reboot = tasks.start_log.before_reboot(&journal);
        let mut ids = tasks.store.tasks().context("cannot list the recorded tasks")?;
        ids.extend(before_reboot.iter().flatten());
        for task in ids {
            let record = tasks.store.read_task(task);
            version = record.as_ref().map_or(version, |record| record.version.max(version));
            match (tasks.store.read_exit(task), record) {
                (Ok((exit, alarm)), _) => {
                    tasks.alarm = alarm.or(tasks.alarm);
                    tasks.note(task, TaskEvent::Ended(exit));
                }
                (_, Err(_)) if before_reboot.is_some() => {
                    tasks.record_exit(&journal, task, Exit::without_code(ExitCause::Lost, RESTARTED));
                }
                (_, record) => record.and_then(|record| tasks.adopt_live(record)).with_context(|| {
                    let files = tasks.store.control(task).with_extension("*");
                    format!("cannot adopt task {task}; if it is over, remove {}", files.display())
                })?,
            }
        }
        // Write the log now, so that a later agent can detect a reboot. On a full disk, the first start retries.
        let _ = tasks.start_log.write(&journal, tasks.known.keys().copied().collect());
        Ok((tasks, version))
    }

    fn adopt_live(&mut self, record: TaskRecord) -> io::Result<()> {
        let task = record.assignment.task;
        let control = Control::connect(&self.store.control(task))?;
        let status = if control.is_some() { TaskStatus::Running } else { TaskStatus::Launching };
        self.add_live(&record, control, status)?;
        self.watch(record, None);
        if let Ok(exit) = self.store.read_stuck(task) {
            self.note(task, TaskEvent::Stuck(exit));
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

    /// The live tasks that were given this GPU, each with the memory of its share if it has only that.
    pub fn holders(&self, uuid: &str) -> impl Iterator<Item = (TaskId, Option<u64>)> {
        let holders = self.live.iter().filter(move |(_, live)| live.gpus.iter().any(|gpu| gpu == uuid));
        holders.map(|(&task, live)| (task, live.gpu_memory))
    }

    pub fn is_held(&self, uuid: &str) -> bool {
        self.holders(uuid).next().is_some()
    }

    pub fn handle(&self, task: TaskId) -> Option<Arc<dyn TaskHandle>> {
        self.live.get(&task).map(|live| live.handle.clone())
    }

    pub fn gpus_of(&self, task: TaskId) -> &[String] {
        self.live.get(&task).map_or(&[], |live| &live.gpus)
    }

    /// The CPUs of the live tasks. Stuck tasks are left out: they use none, and the coordinator counts theirs as free.
    pub fn cpus_by_task(&self) -> impl Iterator<Item = (TaskId, &TaskCpus)> {
        self.live.iter().filter(|(_, live)| !live.is_stuck).map(|(&task, live)| (task, &live.cpus))
    }

    pub fn set_borrowed(&mut self, task: TaskId, cpus: Vec<usize>) {
        if let Some(borrowed) = self.live.get_mut(&task).and_then(|live| live.cpus.borrowed.as_mut()) {
            *borrowed = cpus;
        }
    }

    pub fn note_xid(&mut self, uuid: &str, xid: String) {
        let mut under = String::new();
        for (task, live) in self.live.iter_mut().filter(|(_, live)| live.gpus.iter().any(|gpu| gpu == uuid)) {
            live.xid.get_or_insert(xid.clone());
            under += &format!(" under task {task}");
        }
        tracing::info!("{uuid} reported {xid}{under}");
    }

    /// Records a new task. It holds its GPUs and takes orders from now on, and runs after [`Self::launch`].
    pub fn start(&mut self, record: TaskRecord, launcher: Arc<dyn Launcher>) {
        let task = record.assignment.task;
        let mut prepare = || {
            self.store.write_task(&record)?;
            self.store.reserve_exit(task)?;
            let path = self.store.control(task);
            let shim_end = control::create(&path)?;
            self.add_live(&record, Control::connect(&path)?, TaskStatus::Launching).map(|()| shim_end)
        };
        match prepare() {
            Ok(shim_end) => self.unlaunched.push((record, shim_end, launcher)),
            Err(error) => self.fail_to_start(&record, &error),
        }
    }

    /// Launches the new tasks, after one sync of the start log for all of them.
    pub fn launch(&mut self) {
        let Some((first, ..)) = self.unlaunched.first() else { return };
        let logged = self.start_log.write(&first.journal, self.known.keys().copied().collect());
        for (record, shim_end, launcher) in std::mem::take(&mut self.unlaunched) {
            let (task, events) = (record.assignment.task, self.events.clone());
            let on_start = Box::new(move || drop(events.send((task, TaskEvent::Running))));
            match logged.as_ref().map(|()| launcher.launch(&record, shim_end, on_start)) {
                Ok(launching) => self.watch(record, Some(launching)),
                Err(error) => self.fail_to_start(&record, error),
            }
        }
    }

    fn fail_to_start(&mut self, record: &TaskRecord, error: &io::Error) {
        let exit = Exit::without_code(exit_cause_of(error), format!("the agent cannot start it: {error}"));
        self.record_exit(&record.journal, record.assignment.task, exit);
    }

    fn add_live(&mut self, record: &TaskRecord, control: Option<Control>, status: TaskStatus) -> io::Result<()> {
        let TaskRecord { assignment, lease, cpus, borrowed_cpus, .. } = record;
        let borrowed = (assignment.borrows_cores && !cpus.is_empty()).then(|| borrowed_cpus.clone());
        let at_start = if status == TaskStatus::Launching { record.all_cpus() } else { Vec::new() };
        let live = LiveTask {
            gpus: assignment.gpus.clone(),
            gpu_memory: assignment.gpu_memory,
            cpus: TaskCpus { own: cpus.clone(), borrowed, at_start },
            handle: launcher::recover(&self.store, record)?,
            grace: assignment.grace,
            has_lease: lease.is_some(),
            is_stuck: false,
            is_open: matches!(assignment.role, Role::Replica { .. }) && record.sandbox.tunnel.is_none(),
            control: control.map(Arc::new),
            last_stop: None,
            last_limit: None,
            stop_reason: None,
            xid: None,
        };
        self.known.insert(assignment.task, KnownTask::live(status, assignment));
        self.live.insert(assignment.task, live);
        Ok(())
    }

    fn watch(&self, record: TaskRecord, launching: Option<Launching>) {
        let TaskRecord { journal, boot, assignment, stuck_after, program, .. } = record;
        let finds_digest = program.options.image.is_some() && assignment.image_digest.is_none();
        let task = assignment.task;
        let health_check = match assignment.role {
            Role::Replica { port, .. } => {
                let (store, address) = (self.store.clone(), self.address.clone());
                Some(HealthCheck { task, store, address, port, probe: assignment.probe.unwrap_or_default() })
            }
            Role::Rank { .. } => None,
        };
        let (store, events, handle) = (self.store.clone(), self.events.clone(), self.live[&task].handle.clone());
        let watcher = Watcher { store, events, task, journal, boot, handle, stuck_after, finds_digest };
        tokio::spawn(watcher.run(self.live[&task].control.clone(), launching, health_check));
    }

    pub fn note(&mut self, task: TaskId, event: TaskEvent) {
        match event {
            TaskEvent::Running => _ = self.known.entry(task).and_modify(|known| known.status = TaskStatus::Running),
            TaskEvent::Health(health) => _ = self.known.entry(task).and_modify(|known| known.health = Some(health)),
            TaskEvent::DigestFound(digest) => {
                _ = self.known.entry(task).and_modify(|known| known.found_digest = known.lacks_digest.then_some(digest))
            }
            TaskEvent::Unhealthy(reason) => self.stop_because(task, reason, None),
            TaskEvent::Stuck(exit) => {
                self.live.entry(task).and_modify(|live| live.is_stuck = true);
                self.known.insert(task, KnownTask::ended(exit));
            }
            TaskEvent::Alarm(fault) => self.raise_alarm(fault),
            TaskEvent::Ended(exit) => {
                let message = self.live.remove(&task).and_then(|live| live.explain(&exit)).or(exit.message);
                self.known.insert(task, KnownTask::ended(Exit { message, ..exit }));
            }
        }
    }

    fn stop_because(&mut self, task: TaskId, reason: String, grace: Option<Duration>) {
        if let Some(live) = self.live.get_mut(&task).filter(|live| live.last_stop.is_none()) {
            live.stop_reason = Some(reason);
            self.stop(task, grace);
        }
    }

    /// Stops a task that harms others for as long as it runs.
    pub fn stop_at_once(&mut self, task: TaskId, reason: String) {
        let grace = self.live.get(&task).map(|live| live.grace.min(SHORT_GRACE));
        self.stop_because(task, reason, grace);
    }

    /// Tells a shim that waits for it which digest to use. If that fails, the next list of commands tries again.
    pub fn pin_image(&mut self, task: TaskId, digest: &str) {
        if self.store.write_pinned_digest(task, digest).is_ok() {
            self.live.get(&task).inspect(|live| _ = live.send(Order::ImagePinned));
            self.known.entry(task).and_modify(|known| (known.lacks_digest, known.found_digest) = (false, None));
        }
    }

    pub fn raise_alarm(&mut self, fault: Fault) {
        tracing::error!("the node is to be drained: {}", fault.reason);
        self.alarm = Some(fault);
    }

    pub fn record_exit(&mut self, journal: &str, task: TaskId, exit: Exit) {
        store_exit(&self.store, journal, task, &exit);
        self.note(task, TaskEvent::Ended(exit));
    }

    /// Tells the shim why it is about to be stopped.
    pub fn explain_stop(&self, task: TaskId, reason: StopReason) {
        let live = self.live.get(&task).filter(|live| live.last_stop.is_none());
        live.inspect(|live| _ = live.send(Order::Reason(reason)));
    }

    pub fn stop(&mut self, task: TaskId, grace: Option<Duration>) {
        if let Some(live) = self.live.get_mut(&task) {
            live.stop(StopOrder { grace: grace.unwrap_or(live.grace), is_return: false });
        }
    }

    pub fn renew_lease(&self, task: TaskId, heard: Uptime) {
        if let Some(live) = self.live.get(&task).filter(|live| live.has_lease) {
            live.send(Order::Renew(heard));
        }
    }

    pub fn set_time_limit(&mut self, task: TaskId, limit: Duration) {
        if let Some(live) = self.live.get_mut(&task).filter(|live| live.last_limit != Some(limit))
            && live.send(Order::Limit(limit))
        {
            live.last_limit = Some(limit);
        }
    }

    pub fn return_all(&mut self, longest_grace: Duration) {
        for live in self.live.values_mut() {
            live.stop(StopOrder { grace: live.grace.min(longest_grace), is_return: true });
        }
    }

    /// Forgets an ended task. A stuck one keeps its files, so that a later agent knows what holds its GPUs.
    pub fn forget(&mut self, task: TaskId) {
        if !self.is_live(task) {
            self.store.forget(task);
        }
        self.known.remove(&task);
    }
}

impl LiveTask {
    /// A message for the exit, from what the agent knows and the shim does not.
    fn explain(self, exit: &Exit) -> Option<String> {
        let has_failed = exit.is_own_failure();
        let end = exit.message.clone().or(exit.code.map(|code| format!("exited with code {code}")));
        let after_xid = self.xid.zip(end).map(|(xid, end)| format!("{end}, after its GPU reported {xid}"));
        self.stop_reason.or(after_xid.filter(|_| has_failed))
    }

    /// Returns whether the order was sent.
    fn send(&self, order: Order) -> bool {
        self.control.as_ref().is_some_and(|control| control.send(order))
    }

    fn stop(&mut self, order: StopOrder) {
        if self.last_stop != Some(order) && self.send(Order::Stop(order)) {
            self.last_stop = Some(order);
        }
    }
}
