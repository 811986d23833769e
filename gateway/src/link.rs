//! Receives routes from the coordinator, and reports load to it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use neap_protocol::codec;
use neap_protocol::routes::{GATEWAY_HEARTBEAT, GatewayReport, Routes};
use neap_protocol::wire::{self, Report};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use crate::platform::{Arrival, Bus};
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

struct Link<'a, B> {
    gateway: &'a Arc<Gateway>,
    bus: &'a mut B,
    report: GatewayReport,
    /// The journal position of the latest routes.
    position: (u64, u64),
    routes_received_at: Instant,
    usage_taken_at: Instant,
    /// One for each routed replica.
    checks: JoinSet<()>,
}

impl Gateway {
    /// Exchanges messages until `serving` ends. `run` tells this start of the gateway from others.
    pub async fn link(
        self: &Arc<Self>,
        bus: &mut impl Bus,
        run: String,
        url: String,
        serving: impl Future<Output = ()>,
    ) -> Result<()> {
        let (key, token_pages) = (Some(self.dialer.identity.fingerprint()), Some(self.table.token_digests()));
        let report = GatewayReport { format: wire::FORMAT, run, url, key, token_pages, ..GatewayReport::default() };
        let (position, now, checks) = ((0, 0), Instant::now(), JoinSet::new());
        let mut link =
            Link { gateway: self, bus, report, position, routes_received_at: now, usage_taken_at: now, checks };
        let finishing = async {
            serving.await;
            self.table.shared.report_due.notify_one();
            let _ = timeout(LAST_USAGE_TIMEOUT, self.usage.stored()).await;
        };
        tokio::select! {
            biased;
            () = finishing => {}
            failed = link.exchange_messages() => match failed? {},
        }
        link.report.has_left = true;
        link.bus.publish(&link.report).await;
        Ok(())
    }
}

impl<B: Bus> Link<'_, B> {
    async fn exchange_messages(&mut self) -> Result<Infallible> {
        let table = &self.gateway.table;
        let (mut ticks, mut heartbeat, mut follows_nodes) = (interval(LOAD_INTERVAL), Instant::now(), false);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => table.expire_stale(),
                arrival = self.bus.next() => match arrival {
                    Arrival::Routes(body) if !self.receive(&body) => continue,
                    Arrival::Routes(_) | Arrival::RollCall => heartbeat = Instant::now(),
                    Arrival::NodeReport(body) => {
                        self.receive_node_report(&body);
                        continue;
                    }
                },
                // The pause batches a burst of changes into one report.
                () = table.shared.report_due.notified() => sleep(Duration::from_millis(1)).await,
            }
            let is_alone = self.routes_received_at.elapsed() >= COORDINATOR_TIMEOUT && self.report.journal.is_some();
            if std::mem::replace(&mut follows_nodes, is_alone) != is_alone {
                if is_alone {
                    tracing::warn!("no coordinator is heard; routing goes on to the replicas that are known");
                }
                self.bus.follow_nodes(is_alone).await?;
            }
            let loads = table.loads();
            let is_heartbeat = Instant::now() + LOAD_INTERVAL / 2 >= heartbeat;
            let has_usage = self.take_usage(is_heartbeat);
            if loads != self.report.loads || is_heartbeat || has_usage {
                (self.report.loads, heartbeat) = (loads, Instant::now() + GATEWAY_HEARTBEAT);
                self.bus.publish(&self.report).await;
            }
        }
    }

    /// Puts the next batch in the report, if the last is stored and one is due. Each batch is a write to the journal.
    fn take_usage(&mut self, is_heartbeat: bool) -> bool {
        let is_due = self.usage_taken_at.elapsed() >= USAGE_INTERVAL && is_heartbeat || self.gateway.stop.has_begun();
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
        }
        (self.report.journal, self.position, self.routes_received_at) =
            (Some(routes.journal.clone()), routes.at, Instant::now());
        let has_changed = !is_same_journal || !routes.changed.is_empty() || !routes.token_pages.is_empty();
        // The pass is updated before the routes, since a new replica refuses an older one.
        self.gateway.dialer.keep_own_pass(&routes.passes);
        let stored = routes.stored_usage.get(&self.report.run);
        if self.report.usage.take_if(|batch| Some(&batch.number) <= stored).is_some() {
            self.gateway.usage.note_stored();
        }
        while self.checks.try_join_next().is_some() {}
        for routed in self.gateway.table.update(routes) {
            self.checks.spawn(checks::run(self.gateway.clone(), routed));
        }
        if has_changed {
            self.report.token_pages = Some(self.gateway.table.token_digests());
        }
        has_changed
    }

    fn receive_node_report(&self, payload: &[u8]) {
        let report = codec::decode_format::<Report>(payload, wire::FORMAT).ok();
        if let Some(report) = report.filter(|report| report.journal == self.report.journal) {
            self.gateway.table.apply_task_reports(&report.tasks);
        }
    }
}
