//! The agent's loop: commands in, reports out.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use neap_common::hardware::GpuCondition;
use neap_common::ids::NodeName;
use neap_common::job::{Exit, ExitCause, Program};
use neap_common::wire::{self, Assignment, Commands, Report, Role, TaskReport, TaskStatus, subject};
use neap_common::{bus, codec, lock};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until, timeout};

use crate::config::{Config, default_name};
use crate::discovery::Discovery;
use crate::reconcile::{self, Action};
use crate::store::{self, Store, TaskRecord};
use crate::tasks::Tasks;
use crate::{environment, output};

const USUAL_OUTPUT_CAP: u64 = 256 << 20;
/// The most grace that a task gets when the whole cluster is being shut down.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// How much longer than that a leaving agent waits for the coordinator to store the ends.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);

struct Agent {
    name: NodeName,
    output_cap: u64,
    store: Store,
    tasks: Tasks,
    discovery: Discovery,
    journal: Option<String>,
    version: u64,
    /// Why the last list was not obeyed.
    complaint: Option<String>,
    leave_by: Option<Instant>,
}

pub async fn run(config: Config) -> Result<()> {
    let name = config.name.clone().map_or_else(default_name, Ok)?;
    let folder = config.state_dir.display();
    let store = Store::create(&config.state_dir).with_context(|| format!("cannot use {folder}; check state_dir"))?;
    let _lock = lock::try_lock(&store.root().join("agent.lock"))?
        .with_context(|| format!("another agent is using {folder}; stop it, or set another state_dir"))?;
    let (changes, mut status_changes) = mpsc::unbounded_channel();
    let (tasks, version) = Tasks::adopt(store.clone(), changes)?;
    let mut discovery = Discovery::start(&config, &name, store.root()).await?;
    discovery.take_latest(&tasks);

    let connected = Arc::new(Notify::new());
    let on_connect = connected.clone();
    let nats = bus::connect(&config.nats, &format!("neap agent {name}"), move || on_connect.notify_one()).await?;
    check_name_is_free(&nats, &name).await?;
    let mut lists = nats.subscribe(subject::commands(&name)).await?;
    let mut roll_calls = nats.subscribe(subject::ROLL_CALL).await?;
    tokio::spawn(output::serve(nats.clone(), nats.subscribe(subject::output(&name)).await?, store.clone()));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tracing::info!("{name} is connected, with {} tasks adopted", tasks.statuses().len());

    let (journal, output_cap) = (store.journal(), config.output_cap.unwrap_or(USUAL_OUTPUT_CAP));
    let mut agent =
        Agent { name, output_cap, store, tasks, discovery, journal, version, complaint: None, leave_by: None };
    let (mut last_sent, mut heartbeat): (Option<Report>, _) = (None, Instant::now());
    loop {
        let report = agent.report();
        if Instant::now() >= heartbeat || last_sent.as_ref().is_none_or(|last| is_news(&report, last)) {
            // What is published while disconnected would arrive late; reconnecting sends a fresh report.
            if nats.connection_state() == async_nats::connection::State::Connected
                && let Err(error) = nats.publish(subject::reports(&agent.name), codec::encode(&report).into()).await
            {
                tracing::warn!("cannot report: {error}");
            }
            (last_sent, heartbeat) = (Some(report), Instant::now() + wire::HEARTBEAT);
        }
        if agent.leave_by.is_some_and(|deadline| agent.tasks.statuses().is_empty() || Instant::now() >= deadline) {
            let _ = timeout(Duration::from_millis(500), nats.flush()).await;
            return Ok(());
        }
        tokio::select! {
            Some(message) = lists.next() => agent.receive(&message.payload),
            Some((task, status)) = status_changes.recv() => {
                if matches!(status, TaskStatus::Ended(_)) {
                    agent.discovery.look_again();
                }
                agent.tasks.set_status(task, status);
            }
            () = agent.discovery.changed(&agent.tasks) => {}
            Some(_) = roll_calls.next() => last_sent = None,
            () = connected.notified() => last_sent = None,
            () = sleep_until(agent.leave_by.map_or(heartbeat, |deadline| deadline.min(heartbeat))) => {}
            _ = async { tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} } } => {
                if !config.stop_tasks_on_exit {
                    return Ok(());
                }
                agent.leave_by.get_or_insert(Instant::now() + SHUTDOWN_GRACE + SHUTDOWN_PATIENCE);
                agent.tasks.give_all_back(SHUTDOWN_GRACE);
            }
        }
    }
}

/// Two agents with one name would each run every task. A live one answers any request for output, even an empty one.
async fn check_name_is_free(nats: &async_nats::Client, name: &NodeName) -> Result<()> {
    let request = async_nats::Request::new().timeout(Some(Duration::from_secs(2)));
    let is_taken = nats.send_request(subject::output(name), request).await.is_ok();
    ensure!(!is_taken, "another agent is already called {name}; give each node its own `name`");
    Ok(())
}

/// Activity changes all the time, and can wait for the heartbeat.
fn is_news(report: &Report, last: &Report) -> bool {
    (&report.tasks, &report.hardware, &report.note, report.leaving)
        != (&last.tasks, &last.hardware, &last.note, last.leaving)
}

/// Gives back whatever still runs in a state folder whose agent is gone, and waits for it to end.
pub async fn stop_all_tasks(state_dir: &Path) -> Result<()> {
    if !state_dir.exists() {
        return Ok(());
    }
    let (changes, mut status_changes) = mpsc::unbounded_channel();
    let (mut tasks, _) = Tasks::adopt(Store::create(state_dir)?, changes)?;
    tasks.give_all_back(SHUTDOWN_GRACE);
    let deadline = Instant::now() + SHUTDOWN_GRACE + SHUTDOWN_PATIENCE;
    while tasks.has_live() {
        let change = tokio::time::timeout_at(deadline, status_changes.recv()).await.ok().flatten();
        let (task, status) =
            change.with_context(|| format!("a task in {} has outlived SIGKILL", state_dir.display()))?;
        tasks.set_status(task, status);
    }
    Ok(())
}

impl Agent {
    fn report(&self) -> Report {
        let (hardware, activity, note) = self.discovery.snapshot();
        let tasks = self.tasks.statuses().iter().map(|(&task, status)| TaskReport { task, status: status.clone() });
        Report {
            format: wire::FORMAT,
            journal: self.journal.clone(),
            version: self.version,
            hardware,
            activity,
            note: self.complaint.clone().or(note),
            tasks: tasks.collect(),
            leaving: self.leave_by.is_some(),
        }
    }

    fn receive(&mut self, payload: &[u8]) {
        let list = match codec::decode_format::<Commands>(payload, wire::FORMAT) {
            Ok(list) if store::is_journal_id(&list.journal) => list,
            Ok(_) => return tracing::warn!("ignored a list of commands: its journal id is malformed"),
            Err(error) => return tracing::warn!("ignored a list of commands: {error}"),
        };
        let complaint = self.follow_journal(&list).err();
        if let Some(complaint) = complaint.as_ref().filter(|_| complaint != self.complaint) {
            tracing::error!("{complaint}");
        }
        self.complaint = complaint;
        if self.complaint.is_none() && list.version >= self.version {
            self.version = list.version;
            self.obey(&list);
        }
    }

    /// An empty or foreign journal must never mean "stop everything".
    fn follow_journal(&mut self, list: &Commands) -> Result<(), String> {
        if self.journal.as_ref() == Some(&list.journal) {
            return Ok(());
        }
        if self.tasks.has_live() {
            return Err(
                "takes no commands: its tasks belong to another journal; restore that, or let them end".to_owned()
            );
        }
        self.tasks.statuses().clone().into_keys().for_each(|task| self.tasks.forget(task));
        self.store.set_journal(&list.journal).map_err(|error| format!("cannot write to its state folder: {error}"))?;
        (self.journal, self.version) = (Some(list.journal.clone()), 0);
        Ok(())
    }

    fn obey(&mut self, list: &Commands) {
        for action in reconcile::actions(list, self.tasks.statuses()) {
            match action {
                Action::Start(assignment, program) => match self.prepare(list, assignment, program) {
                    Ok(record) => self.tasks.start(record),
                    Err(exit) => self.tasks.answer(&list.journal, assignment.task, exit),
                },
                Action::Stop(task, grace) => self.tasks.stop(task, grace),
                Action::Answer(task, exit) => self.tasks.answer(&list.journal, task, exit),
                Action::Forget(task) => self.tasks.forget(task),
            }
        }
    }

    /// Refuses what anything still holds, whatever the coordinator believes.
    fn prepare(&self, list: &Commands, assignment: &Assignment, program: &Program) -> Result<TaskRecord, Exit> {
        let refuse = |reason: String| Exit::without_code(ExitCause::Returned, format!("not started, because {reason}"));
        if self.store.output(&list.journal, assignment.task).exists() {
            return Err(Exit::without_code(
                ExitCause::Lost,
                "it has been on this node before, and is not started twice",
            ));
        }
        if self.leave_by.is_some() {
            return Err(refuse("the node is shutting down".to_owned()));
        }
        let gpus = self.discovery.snapshot().0.gpus.unwrap_or_default();
        let index_of = |uuid: &String| {
            let is_free = |condition| condition == GpuCondition::Usable && self.tasks.holder(uuid).is_none();
            let gpu = gpus.iter().find(|gpu| gpu.uuid == *uuid && is_free(gpu.condition));
            gpu.map(|gpu| gpu.index).ok_or_else(|| refuse(format!("{uuid} is in use or out of service")))
        };
        let indices: Vec<u32> = assignment.gpus.iter().map(index_of).collect::<Result<_, _>>()?;
        if let Role::Replica { port, .. } | Role::Rank { rank: 0, master_port: port, .. } = assignment.role
            && TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
                .is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
        {
            return Err(refuse(format!("another program has port {port}")));
        }
        Ok(TaskRecord {
            format: store::FORMAT,
            journal: list.journal.clone(),
            version: list.version,
            boot: store::boot_id(),
            assignment: assignment.clone(),
            program: environment::prepare(program, assignment, &self.name, &list.journal, &indices),
            output_cap: self.output_cap,
        })
    }
}
