//! The agent's main loop, which connects a [`Node`] to NATS and to the real [`Machine`].

mod cores;
mod host_use;
mod machine;
mod metrics;
mod requests;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use machine::Machine;
use neap_protocol::wire::subject;
use neap_service::{bus, lock, supervision};
use neap_spec::ids::NodeName;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::config::{Config, default_name};
use crate::dialect::{Dialect, InstalledDialect};
use crate::discovery::Discovery;
use crate::image;
use crate::isolation::{Isolation, Protection};
use crate::launcher::{Launchers, NodeInfo};
use crate::node::Node;
use crate::node::throttle::ReportThrottle;
use crate::output;
use crate::scripts::{self, TaskScripts};
use crate::store::Store;
use crate::tasks::Tasks;

const DEFAULT_OUTPUT_CAP: u64 = 256 << 20;
/// The longest grace that a task gets when the whole cluster shuts down.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// How long after that grace the agent waits for the coordinator to store the exits.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the first report waits for the GPUs. A hung driver must not keep the agent from starting.
const FIRST_PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// The interval between GPU probes while an exit waits for one.
const HANDOVER_INTERVAL: Duration = Duration::from_millis(50);

pub async fn run(config: Config, dialect: Dialect) -> Result<()> {
    config.check()?;
    let name = config.name.clone().map_or_else(default_name, Ok)?;
    let folder = config.state_dir.display();
    let unusable = || format!("cannot use {folder}; check state_dir");
    let store = Store::create(&config.state_dir).with_context(unusable)?;
    let _lock = lock::try_lock(&store.root().join("agent.lock"))?
        .with_context(|| format!("another agent is using {folder}; stop it, or set another state_dir"))?;
    let id = store.new_agent_id().with_context(unusable)?;
    let (events, mut task_events) = mpsc::unbounded_channel();
    let (mut tasks, version) = Tasks::adopt(store.clone(), config.address()?, events)?;
    let mut discovery = Discovery::start(&config, &name, &store)?;
    let isolation = Isolation::new(&config, &store, &id.folder)?;
    let dialect = InstalledDialect::new(dialect, &store, &isolation)?;
    let info = NodeInfo { config: &config, store: &store, isolation: &isolation, memory: discovery.hardware.memory };
    let launchers = Launchers::probe(info).await?;
    if launchers.preferred().enforces(Protection::Tmp) {
        isolation.tmp_folders().remove_stale(|task| store.is_live(task));
    }
    let mut health_failures = scripts::watch_health(&config, &name);
    if config.simulate.is_none() {
        let _ = timeout(FIRST_PROBE_TIMEOUT, discovery.changed(&mut tasks)).await;
    }

    neap_service::reconnect::set_cluster_size(store.read_cluster_size().unwrap_or(0));
    let (nats, connected) = bus::connect(&config.nats, &format!("neap agent {name}")).await?;
    let journal_state = store.read_journal_state(version);
    // Only a new agent checks its name. Between two that have both used it, the coordinator chooses.
    if journal_state.journal.is_none() {
        ensure!(!is_name_in_use(&nats, &name).await, name_taken(&name));
    }
    let mut messages = futures_util::stream::select_all([
        nats.subscribe(subject::commands(&name)).await?,
        nats.subscribe(subject::programs(&name)).await?,
        nats.subscribe(subject::output(&name)).await?,
    ]);
    let mut roll_calls = nats.subscribe(subject::ROLL_CALL).await?;
    tokio::spawn(bus::reconnect_without_heartbeat(nats.clone()));
    let (reported, last_report) = watch::channel(None);
    metrics::listen(&config, nats.clone(), last_report).await?;
    tokio::spawn(output::expire_old_output(store.clone(), config.keep_output));
    output::maintain_reserve(store.clone(), config.output_reserve.unwrap_or(output::DEFAULT_OUTPUT_RESERVE));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tracing::info!("{name} is connected, with {} tasks adopted", tasks.known().len());
    supervision::ready();

    let reports = subject::reports(&name);
    let (output_cap, stuck_after) = (config.output_cap.unwrap_or(DEFAULT_OUTPUT_CAP), config.stuck_after);
    let (scripts, handovers) = (TaskScripts::new(&config, &name), BTreeMap::new());
    let (allotments, wanted) = watch::channel(Default::default());
    tokio::spawn(cores::apply_allotments(store.clone(), wanted));
    let images = image::Settings::new(&config, &store, isolation.switches_user, &dialect.folder);
    let runs_images = image::start_upkeep(&images);
    let machine = Machine {
        host_use: host_use::Sampler::start(store.clone()),
        images,
        runs_images,
        name,
        output_cap,
        stuck_after,
        scripts,
        store,
        tasks,
        discovery,
        isolation,
        dialect,
        launchers,
        allotments,
        handovers,
    };
    let mut node = Node::new(machine, id, journal_state);
    let mut throttle = ReportThrottle::default();
    let mut leave_by: Option<Instant> = None;
    loop {
        ensure!(!node.is_duplicate, name_taken(&node.host.name));
        node.host.tasks.launch();
        // Batch all pending changes into one report.
        while let Ok((task, event)) = task_events.try_recv() {
            node.host.note(task, event);
        }
        node.host.finish_handovers();
        node.host.share_cores();
        let report = node.report();
        if throttle.should_send(&report) {
            bus::publish_report(&nats, reports.clone(), &report).await;
            reported.send_replace(Some(report));
        }
        if leave_by.is_some_and(|deadline| node.host.tasks.known().is_empty() || Instant::now() >= deadline) {
            let _ = timeout(Duration::from_millis(500), nats.flush()).await;
            return Ok(());
        }
        tokio::select! {
            Some(message) = messages.next() => match message.reply {
                // The node's own key may publish on the output subject, so commands are never taken from there.
                None if *message.subject != *subject::output(&node.host.name) => node.receive(&message.payload),
                _ => requests::answer(&nats, &node.host.name, &node.host.store, message),
            },
            Some((task, event)) = task_events.recv() => node.host.note(task, event),
            () = node.host.discovery.changed(&mut node.host.tasks) => {}
            () = sleep(HANDOVER_INTERVAL), if !node.host.handovers.is_empty() => node.host.discovery.probe_now(),
            Some(fault) = health_failures.recv() => node.host.tasks.raise_alarm(fault),
            Some(_) = roll_calls.next() => throttle = ReportThrottle::default(),
            () = connected.notified() => throttle = ReportThrottle::default(),
            () = sleep_until(leave_by.map_or(throttle.due(), |deadline| deadline.min(throttle.due()))) => {}
            _ = async { tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} } } => {
                if !config.stop_tasks_on_exit {
                    return Ok(());
                }
                leave_by.get_or_insert(Instant::now() + SHUTDOWN_GRACE + SHUTDOWN_TIMEOUT);
                node.is_leaving = true;
                node.host.tasks.return_all(SHUTDOWN_GRACE);
            }
        }
    }
}

/// Whether another agent has this name. A live agent answers any request for output, even an empty one.
async fn is_name_in_use(nats: &async_nats::Client, name: &NodeName) -> bool {
    let request =
        async_nats::Request::new().inbox(subject::replies(name) + "name").timeout(Some(Duration::from_secs(2)));
    nats.send_request(subject::output(name), request).await.is_ok()
}

fn name_taken(name: &NodeName) -> String {
    format!(
        "another agent is already called {name}; give each node its own `name`, or if this one replaces that, run \
         `neap nodes remove {name} --force`"
    )
}

/// Stops the tasks in a state folder whose agent is gone, and waits for them to end.
pub async fn stop_all_tasks(state_dir: &Path) -> Result<()> {
    if !state_dir.exists() {
        return Ok(());
    }
    let (events, mut task_events) = mpsc::unbounded_channel();
    let (mut tasks, _) = Tasks::adopt(Store::create(state_dir)?, "localhost".to_owned(), events)?;
    tasks.return_all(SHUTDOWN_GRACE);
    let deadline = Instant::now() + SHUTDOWN_GRACE + SHUTDOWN_TIMEOUT;
    while tasks.has_live() {
        let event = tokio::time::timeout_at(deadline, task_events.recv()).await.ok().flatten();
        let (task, event) = event.with_context(|| format!("a task in {} has outlived SIGKILL", state_dir.display()))?;
        tasks.note(task, event);
    }
    Ok(())
}
