//! Receives routes from the coordinator over NATS, and reports load to it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::{Client, Subscriber};
use futures_util::StreamExt;
use neap_protocol::codec;
use neap_protocol::routes::{GATEWAY_HEARTBEAT, GatewayName, GatewayReport, Routes};
use neap_protocol::wire::{self, Report, subject};
use neap_service::bus;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use crate::{Gateway, checks};

/// How often a change of load is reported. A drain's end, and a request that has to wait, are reported at once.
const LOAD_INTERVAL: Duration = Duration::from_millis(250);
/// After this long without routes, the gateway reads the agents' reports itself.
const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(3);
/// Routes from an earlier journal position are ignored as stale, unless no others have come for this long.
const STALE_ROUTES_WINDOW: Duration = Duration::from_secs(10);
const USAGE_INTERVAL: Duration = Duration::from_secs(2);
/// How long a gateway that is stopping waits for its last counts of requests to be stored.
const LAST_USAGE_TIMEOUT: Duration = Duration::from_secs(1);

struct Link<'a> {
    gateway: &'a Arc<Gateway>,
    nats: Client,
    name: GatewayName,
    report: GatewayReport,
    /// The journal position of the latest routes.
    position: (u64, u64),
    routes_received_at: Instant,
    usage_taken_at: Instant,
    /// One for each routed replica.
    checks: JoinSet<()>,
}

/// Runs until `serving` ends. Requests are served even while NATS cannot be reached.
pub async fn run(
    gateway: &Arc<Gateway>,
    name: GatewayName,
    url: String,
    serving: impl Future<Output = ()>,
) -> Result<()> {
    let (mut serving, client_name) = (pin!(serving), format!("neap gateway {name}"));
    let (nats, connected) = tokio::select! {
        connection = bus::connect(&gateway.config.nats, &client_name) => connection?,
        () = &mut serving => return Ok(()),
    };
    let run = uuid::Uuid::new_v4().simple().to_string();
    let (key, tokens_version) = (Some(gateway.credentials.identity.fingerprint()), Some((0, 0)));
    let report = GatewayReport { format: wire::FORMAT, run, url, key, tokens_version, ..GatewayReport::default() };
    let (position, routes_received_at, checks) = ((0, 0), Instant::now(), JoinSet::new());
    let mut link =
        Link { gateway, nats, name, report, position, routes_received_at, usage_taken_at: routes_received_at, checks };
    let finishing = async {
        serving.await;
        gateway.table.shared.report_due.notify_one();
        let _ = timeout(LAST_USAGE_TIMEOUT, gateway.usage.stored()).await;
    };
    tokio::select! {
        failed = link.exchange_messages(&connected) => match failed? {},
        () = finishing => {}
    }
    link.report.has_left = true;
    link.publish().await;
    let _ = timeout(Duration::from_millis(500), link.nats.flush()).await;
    Ok(())
}

impl Link<'_> {
    async fn exchange_messages(&mut self, connected: &Notify) -> Result<Infallible> {
        let table = &self.gateway.table;
        let mut routes = self.nats.subscribe(subject::routes(&self.name)).await?;
        let mut roll_calls = self.nats.subscribe(subject::ROLL_CALL).await?;
        tokio::spawn(bus::reconnect_without_heartbeat(
            self.nats.clone(),
            self.nats.subscribe(subject::LEADER_HEARTBEAT).await?,
        ));
        let mut node_reports: Option<Subscriber> = None;
        let (mut ticks, mut heartbeat) = (interval(LOAD_INTERVAL), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(message) = routes.next() => match self.receive(&message.payload) {
                    true => heartbeat = Instant::now(),
                    false => continue,
                },
                Some(message) = async { node_reports.as_mut()?.next().await } => {
                    self.receive_node_report(&message.payload);
                    continue;
                }
                Some(_) = roll_calls.next() => heartbeat = Instant::now(),
                () = connected.notified() => heartbeat = Instant::now(),
                // The pause batches a burst of changes into one report.
                () = table.shared.report_due.notified() => sleep(Duration::from_millis(1)).await,
                _ = ticks.tick() => table.expire_stale(),
            }
            if self.routes_received_at.elapsed() < COORDINATOR_TIMEOUT {
                node_reports = None;
            } else if node_reports.is_none() && self.report.journal.is_some() {
                tracing::warn!("no coordinator is heard; routing goes on to the replicas that are known");
                node_reports = Some(self.nats.subscribe(subject::ALL_REPORTS).await?);
            }
            let loads = table.loads();
            let is_heartbeat = Instant::now() + LOAD_INTERVAL / 2 >= heartbeat;
            let has_usage = self.take_usage(is_heartbeat);
            if loads != self.report.loads || is_heartbeat || has_usage {
                (self.report.loads, heartbeat) = (loads, Instant::now() + GATEWAY_HEARTBEAT);
                self.publish().await;
            }
        }
    }

    /// Puts the next batch in the report, if the last is stored and one is due. Each batch is a write to the journal.
    fn take_usage(&mut self, is_heartbeat: bool) -> bool {
        let is_due = self.usage_taken_at.elapsed() >= USAGE_INTERVAL && is_heartbeat || self.gateway.is_stopping();
        if self.report.usage.is_some() || !is_due {
            return false;
        }
        self.report.usage = self.gateway.usage.next_batch().inspect(|_| self.usage_taken_at = Instant::now());
        self.report.usage.is_some()
    }

    /// Returns whether the table has changed.
    fn receive(&mut self, payload: &[u8]) -> bool {
        let read = codec::decode_format::<Routes>(payload, wire::FORMAT);
        let Ok(routes) = read.inspect_err(|error| tracing::warn!("ignored a list of routes: {error}")) else {
            return false;
        };
        let is_same_journal = self.report.journal.as_ref() == Some(&routes.journal);
        if is_same_journal && routes.at < self.position && self.routes_received_at.elapsed() < STALE_ROUTES_WINDOW {
            return false;
        }
        if !is_same_journal {
            self.gateway.table.clear();
            self.report.tokens_version = Some((0, 0));
        }
        (self.report.journal, self.position, self.routes_received_at) =
            (Some(routes.journal), routes.at, Instant::now());
        let has_changed = !is_same_journal || !routes.changed.is_empty() || routes.tokens.is_some();
        // The pass is updated before the routes, since a new replica refuses an older one.
        self.gateway.credentials.keep_own_pass(routes.passes);
        if let Some(tokens) = routes.tokens {
            self.report.tokens_version = Some(tokens.version);
            self.gateway.table.set_tokens(tokens);
        }
        let stored = routes.stored_usage.get(&self.report.run);
        if self.report.usage.take_if(|batch| Some(&batch.number) <= stored).is_some() {
            self.gateway.usage.note_stored();
        }
        while self.checks.try_join_next().is_some() {}
        for routed in self.gateway.table.update(&routes.jobs, routes.changed) {
            self.checks.spawn(checks::run(self.gateway.clone(), routed));
        }
        has_changed
    }

    fn receive_node_report(&self, payload: &[u8]) {
        let report = codec::decode_format::<Report>(payload, wire::FORMAT).ok();
        if let Some(report) = report.filter(|report| report.journal == self.report.journal) {
            self.gateway.table.apply_task_reports(&report.tasks);
        }
    }

    async fn publish(&self) {
        bus::publish_report(&self.nats, subject::gateway(&self.name), &self.report).await;
    }
}
