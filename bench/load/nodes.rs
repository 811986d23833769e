//! Simulated nodes that run nothing. Each has its own connection, and runs the agent's code for commands and reports.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use async_nats::Client;
use futures_util::StreamExt;
use neap_agent::{Host, HostStatus, JournalState, KnownTask, Node, ReportThrottle};
use neap_protocol::wire::{AgentId, Assignment, Commands, TaskStatus, Uptime, subject};
use neap_service::bus::{self, NatsConfig};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::hardware::{GpuActivity, Hardware};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::program::Program;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};

/// Some tasks, each with the way to tell its node to end it.
type Endings = Vec<(UnboundedSender<TaskId>, TaskId)>;

/// Totals over all the nodes.
#[derive(Default)]
pub struct Counts {
    pub connections: AtomicUsize,
    pub starts: AtomicUsize,
    pub stops: AtomicUsize,
    running: Mutex<BTreeMap<JobId, Endings>>,
}

impl Counts {
    fn running(&self) -> MutexGuard<'_, BTreeMap<JobId, Endings>> {
        self.running.lock().expect("a panic ends the process")
    }

    /// Makes the tasks of the oldest running job succeed.
    pub fn end_a_job(&self) {
        let tasks = self.running().pop_first().map(|(_, tasks)| tasks);
        tasks.into_iter().flatten().for_each(|(node, task)| _ = node.send(task));
    }
}

struct SimulatedHost {
    hardware: Hardware,
    booted: Instant,
    tasks: BTreeMap<TaskId, KnownTask>,
    counts: Arc<Counts>,
    /// If set, each task ends at once, and the time of its command is sent here. Otherwise tasks run until told.
    probe: Option<UnboundedSender<Instant>>,
    endings: UnboundedSender<TaskId>,
}

pub async fn start(
    nats: &NatsConfig,
    (name, model): (NodeName, &str),
    counts: Arc<Counts>,
    probe: Option<UnboundedSender<Instant>>,
) -> Result<Client> {
    let hardware = bench::hardware(&name, model);
    let (client, connected) = bus::connect(nats, name.as_str()).await?;
    tokio::spawn(bus::reconnect_without_heartbeat(client.clone()));
    let subjects = [subject::commands(&name), subject::programs(&name), subject::ROLL_CALL.into()];
    let subscriptions = futures_util::future::try_join_all(subjects.map(|each| client.subscribe(each))).await?;
    let (mut messages, nats) = (futures_util::stream::select_all(subscriptions), client.clone());
    let id = AgentId { folder: name.to_string(), boot: String::new(), started: Uptime(0) };
    let (endings, mut to_end) = unbounded_channel();
    let host = SimulatedHost { hardware, booted: Instant::now(), tasks: BTreeMap::new(), counts, probe, endings };
    let mut node = Node::new(host, id, JournalState::default());
    tokio::spawn(async move {
        let mut throttle = ReportThrottle::default();
        loop {
            let report = node.report();
            if throttle.should_send(&report) {
                bus::publish_report(&nats, subject::reports(&name), &report).await;
            }
            tokio::select! {
                Some(message) = messages.next() => match message.subject.as_str() {
                    subject::ROLL_CALL => throttle = ReportThrottle::default(),
                    _ => node.receive(&message.payload),
                },
                Some(task) = to_end.recv() => {
                    let running = node.host.tasks.get_mut(&task).filter(|known| known.status == TaskStatus::Running);
                    running.into_iter().for_each(|known| *known = KnownTask::ended(Exit::with_code(ExitCause::Exited, 0)));
                }
                () = connected.notified() => {
                    node.host.counts.connections.fetch_add(1, Ordering::Relaxed);
                    throttle = ReportThrottle::default();
                }
                () = sleep_until(throttle.due()) => {}
            }
        }
    });
    Ok(client)
}

impl Host for SimulatedHost {
    fn uptime(&self) -> Uptime {
        Uptime(0) + self.booted.elapsed()
    }

    fn status(&self) -> HostStatus {
        let activity = self.hardware.gpus.iter().flatten().map(|gpu| (gpu.uuid.clone(), GpuActivity::default()));
        HostStatus {
            hardware: self.hardware.clone(),
            activity: activity.collect(),
            host_use: Default::default(),
            note: None,
            unfit: None,
            awaiting_driver: false,
        }
    }

    fn tasks(&self) -> &BTreeMap<TaskId, KnownTask> {
        &self.tasks
    }

    fn has_seen(&self, _: &str, _: TaskId) -> bool {
        false
    }

    fn is_free(&self, _: &str, _: Option<u64>) -> bool {
        true
    }

    fn start(&mut self, _: &Commands, assignment: &Assignment, _: &Program) {
        let known = match &self.probe {
            Some(probe) => {
                let _ = probe.send(Instant::now());
                KnownTask::ended(Exit::with_code(ExitCause::Exited, 0))
            }
            None => {
                self.counts.starts.fetch_add(1, Ordering::Relaxed);
                self.counts.running().entry(assignment.job).or_default().push((self.endings.clone(), assignment.task));
                KnownTask::live(TaskStatus::Running, assignment)
            }
        };
        self.tasks.insert(assignment.task, known);
    }

    fn stop(&mut self, task: TaskId, _: Option<Duration>, _: Option<StopReason>) {
        self.record_exit("", task, Exit::without_code(ExitCause::Stopped, "stopped"));
    }

    fn renew_lease(&mut self, _: TaskId, _: Uptime) {}

    fn set_time_limit(&mut self, _: TaskId, _: Duration) {}

    fn record_exit(&mut self, _: &str, task: TaskId, exit: Exit) {
        self.counts.stops.fetch_add(1, Ordering::Relaxed);
        self.tasks.insert(task, KnownTask::ended(exit));
    }

    fn forget(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    fn set_journal(&mut self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn save_journal_state(&mut self, _: &JournalState) {}
}
