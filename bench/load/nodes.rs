//! Simulated nodes that run nothing. Each has its own connection, and runs the agent's code for commands and reports.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use async_nats::Client;
use futures_util::StreamExt;
use neap_agent::{Host, HostStatus, JournalState, KnownTask, Node, ReportThrottle};
use neap_protocol::codec;
use neap_protocol::wire::{AgentId, Assignment, Commands, TaskStatus, Uptime, subject};
use neap_service::bus::{self, NatsConfig};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::hardware::{GpuActivity, Hardware};
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::program::Program;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep_until};

/// Totals over all the nodes.
#[derive(Default)]
pub struct Counts {
    pub connections: AtomicUsize,
    pub starts: AtomicUsize,
    pub stops: AtomicUsize,
}

struct SimulatedHost {
    hardware: Hardware,
    booted: Instant,
    tasks: BTreeMap<TaskId, KnownTask>,
    counts: Arc<Counts>,
    /// If set, each task ends at once, and the time of its command is sent here. Otherwise tasks run for ever.
    probe: Option<UnboundedSender<Instant>>,
}

pub async fn start(
    nats: &NatsConfig,
    (name, model): (NodeName, &str),
    counts: Arc<Counts>,
    probe: Option<UnboundedSender<Instant>>,
) -> Result<Client> {
    let hardware = bench::hardware(&name, model);
    let (client, connected) = bus::connect(nats, name.as_str()).await?;
    let subjects = [
        subject::commands(&name),
        subject::programs(&name),
        subject::ROLL_CALL.into(),
        subject::LEADER_HEARTBEAT.into(),
    ];
    let subscriptions = futures_util::future::try_join_all(subjects.map(|each| client.subscribe(each))).await?;
    let (mut messages, nats) = (futures_util::stream::select_all(subscriptions), client.clone());
    let id = AgentId { folder: name.to_string(), boot: String::new(), started: Uptime(0) };
    let host = SimulatedHost { hardware, booted: Instant::now(), tasks: BTreeMap::new(), counts, probe };
    let mut node = Node::new(host, id, JournalState::default());
    tokio::spawn(async move {
        let mut throttle = ReportThrottle::default();
        loop {
            let report = node.report();
            if throttle.should_send(&report) {
                let _ = nats.publish(subject::reports(&name), codec::encode(&report).into()).await;
            }
            loop {
                tokio::select! {
                    Some(message) = messages.next() => match message.subject.as_str() {
                        subject::LEADER_HEARTBEAT => continue,
                        subject::ROLL_CALL => throttle = ReportThrottle::default(),
                        _ => node.receive(&message.payload),
                    },
                    () = connected.notified() => {
                        node.host.counts.connections.fetch_add(1, Ordering::Relaxed);
                        throttle = ReportThrottle::default();
                    }
                    () = sleep_until(throttle.due()) => {}
                }
                break;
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
