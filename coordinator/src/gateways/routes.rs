//! Sending gateways their routes.

use std::collections::BTreeSet;
use std::time::Duration;

use neap_protocol::codec;
use neap_protocol::routes::{GatewayReport, Route, Routes};
use neap_protocol::wire::{self, subject};
use neap_scheduler::{Changes, Event, State, view};
use tokio::time::Instant;

use super::Gateways;
use crate::agents::Agents;
use crate::journal::Journal;
use crate::platform::Platform;

/// The most bytes of routes in one message, unless a single route is larger.
const MAX_ROUTE_BYTES: usize = 256 << 10;
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

impl Gateways {
    pub fn mark_dirty(&mut self, changes: &Changes) {
        self.dirty.extend(&changes.jobs);
        self.tokens.has_new_policy |= changes.events.iter().any(|event| matches!(event, Event::PolicySet { .. }));
    }

    pub fn has_routes_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Sends the routes that are due. Call this only after an append, so that no gateway acts on what could be lost.
    pub async fn send_routes(&mut self, platform: &impl Platform, state: &State, agents: &Agents, journal: &Journal) {
        let at = (journal.head.history.era, journal.sequence);
        let mut changed = BTreeSet::new();
        for job in std::mem::take(&mut self.dirty) {
            let (old, new) = (self.routes.remove(&job), view::route(state, job, |node| agents.is_reporting(node)));
            let mut new = new.map(|new| Route { version: old.as_ref().map_or(at, |old| old.version), ..new });
            if new != old {
                new.iter_mut().for_each(|route| route.version = at);
                changed.insert(job);
            }
            self.routes.extend(new.map(|route| (job, route)));
        }
        let is_heartbeat = self.sent_at.is_none_or(|at| at.elapsed() >= MIN_HEARTBEAT_INTERVAL);
        self.sent_at = if is_heartbeat { Some(Instant::now()) } else { self.sent_at };
        let has_new_tokens = self.tokens.refresh(state);
        let mut due = std::mem::take(&mut self.due);
        for name in state.gateways().keys() {
            let asked = due.remove(name);
            if !is_heartbeat && asked.is_none() && changed.is_empty() && !has_new_tokens {
                continue;
            }
            let reports = || self.instances.get(name).into_iter().flat_map(|runs| runs.values()).map(|run| &run.report);
            let (jobs, mut size) = (&asked.unwrap_or_default() | &changed, 0);
            let routes = jobs.iter().filter_map(|job| self.routes.get(job)).take_while(|route| {
                let has_room = size < MAX_ROUTE_BYTES;
                size += 512
                    + 80 * route.tokens.len()
                    + route.listed.keys().map(|name| name.len() + 4).sum::<usize>()
                    + route.exposed.iter().chain(&route.share).map(String::len).sum::<usize>()
                    + route.ready.iter().map(|target| 144 + target.address.len()).sum::<usize>();
                has_room
            });
            let stored_usage =
                |report: &GatewayReport| Some((report.run.clone(), state.calls().last_batch(&report.run)?));
            let message = Routes {
                format: wire::FORMAT,
                journal: journal.head.id.clone(),
                at,
                jobs: self.routes.keys().copied().collect(),
                changed: routes.cloned().collect(),
                passes: reports().filter_map(|report| Some(self.authority.issue(report.key?, at))).collect(),
                token_pages: self.tokens.lacked_by(reports().filter_map(|report| report.token_pages.as_ref())),
                tokens_digest: self.tokens.digest(),
                stored_usage: reports().filter_map(stored_usage).collect(),
            };
            platform.publish(subject::routes(name), codec::encode(&message).into()).await;
        }
    }
}
