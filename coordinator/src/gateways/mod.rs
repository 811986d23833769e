//! What the coordinator knows of the gateways. Only their names and URLs are stored; their next reports rebuild the
//! rest.

mod routes;
mod tokens;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::api::GatewayView;
use neap_protocol::codec;
use neap_protocol::routes::{GATEWAY_HEARTBEAT, GatewayName, GatewayReport, Route, check_url};
use neap_protocol::tunnel::AuthorityKey;
use neap_protocol::wire::{self, subject};
use neap_scheduler::{Scheduler, State};
use neap_service::tunnel::Authority;
use neap_spec::ids::{JobId, TaskId};
use tokens::TokenPages;
use tokio::time::Instant;

use crate::engine::Settings;

/// An instance is dead once it has been silent for this long while another with its name reports.
const SUPERSEDED_AFTER: Duration = GATEWAY_HEARTBEAT.saturating_mul(2);

pub struct Gateways {
    silent_after: Duration,
    listening_since: Instant,
    /// The running instances of each gateway, by run id.
    instances: BTreeMap<GatewayName, BTreeMap<String, Instance>>,
    /// Draining replicas that still had requests on a gateway when it fell silent. They get their full drain time.
    busy_when_lost: BTreeMap<GatewayName, BTreeSet<TaskId>>,
    has_changed: bool,
    routes: BTreeMap<JobId, Route>,
    /// Jobs whose routes may have changed since `routes` was made.
    dirty: BTreeSet<JobId>,
    /// The routes that each gateway is to be sent.
    due: BTreeMap<GatewayName, BTreeSet<JobId>>,
    sent_at: Option<Instant>,
    authority: Arc<Authority>,
    tokens: TokenPages,
    /// When each replica on trial was first routed to.
    trials: BTreeMap<TaskId, Instant>,
}

struct Instance {
    at: Instant,
    report: GatewayReport,
    released: BTreeSet<TaskId>,
}

impl Gateways {
    pub fn new(settings: &Settings, state: &State) -> Self {
        Self {
            silent_after: settings.silent_after.max(2 * SUPERSEDED_AFTER),
            listening_since: Instant::now(),
            instances: BTreeMap::new(),
            busy_when_lost: BTreeMap::new(),
            has_changed: false,
            routes: BTreeMap::new(),
            dirty: state.models().collect(),
            due: BTreeMap::new(),
            sent_at: None,
            authority: settings.authority.clone(),
            tokens: TokenPages::default(),
            trials: BTreeMap::new(),
        }
    }

    /// Returns the key that checks gateways' passes, or `None` while any running gateway cannot use tunnels.
    pub fn authority_for_nodes(&self) -> Option<AuthorityKey> {
        self.instances
            .values()
            .flat_map(BTreeMap::values)
            .all(|run| run.report.key.is_some())
            .then(|| self.authority.key())
    }

    pub fn reset_silence(&mut self) {
        self.listening_since = Instant::now();
    }

    pub fn receive(&mut self, subject: &str, body: &[u8], scheduler: &mut Scheduler, journal: &str) {
        let (name, mut report) = match read_report(subject, body) {
            Ok(read) => read,
            Err(problem) => return tracing::warn!("ignored a report on {subject:?}: {problem}"),
        };
        self.has_changed = true;
        self.busy_when_lost.remove(&name);
        if let Some(batch) = report.usage.take() {
            scheduler.calls_counted(&report.run, &batch);
            self.due.entry(name.clone()).or_default();
        }
        let runs = self.instances.entry(name.clone()).or_default();
        if report.has_left {
            runs.remove(&report.run);
            if runs.is_empty() {
                self.forget(&name, scheduler);
            }
            return;
        }
        if report.journal.as_deref() != Some(journal) {
            report.loads.clear();
            self.due.entry(name.clone()).or_default();
        }
        let known: BTreeMap<JobId, _> = report.loads.iter().map(|load| (load.job, load.version)).collect();
        for route in self.routes.values().filter(|route| known.get(&route.job) != Some(&route.version)) {
            self.due.entry(name.clone()).or_default().insert(route.job);
        }
        for load in &mut report.loads {
            // A gateway with an older route may not have heard of another's newer list.
            let is_current = self.routes.get(&load.job).is_some_and(|route| route.version == load.version);
            load.listed.take().filter(|_| is_current).inspect(|names| scheduler.names_listed(load.job, names));
        }
        if report.token_pages.as_ref().is_some_and(|its| *its != self.tokens.digests) {
            self.due.entry(name.clone()).or_default();
        }
        if report.key.is_none() && !runs.contains_key(&report.run) {
            tracing::warn!(
                "the gateway {name} is too old for replicas' tunnels: it cannot reach those that have one, and new \
                 replicas' ports stay open to everyone; upgrade it"
            );
        }
        // Two gateways with one name and different URLs must not fill the journal by overwriting each other.
        if runs.keys().all(|run| *run == report.run) {
            scheduler.gateway_seen(&name, &report.url);
        } else if !runs.contains_key(&report.run) && runs.values().all(|run| run.report.url != report.url) {
            tracing::warn!("the gateway at {} is called {name}, as another is; give each its own `name`", report.url);
        }
        let released = report.loads.iter().flat_map(|load| &load.released).copied().collect();
        runs.insert(report.run.clone(), Instance { at: Instant::now(), report, released });
    }

    /// Forgets silent gateways. Waiting longer would not help, since one that is cut off cannot learn of a drain
    /// either.
    pub fn check_silence(&mut self, scheduler: &mut Scheduler) {
        let listening_since = self.listening_since;
        for name in scheduler.state().gateways().keys().cloned().collect::<Vec<_>>() {
            let runs = self.instances.entry(name.clone()).or_default();
            let last = runs.values().map(|run| run.at).max().unwrap_or(listening_since);
            let before = runs.len();
            runs.retain(|_, run| last.saturating_duration_since(run.at) < SUPERSEDED_AFTER);
            self.has_changed |= runs.len() < before;
            if last.max(listening_since).elapsed() > self.silent_after {
                tracing::warn!("the gateway {name} has fallen silent, and later drains do not wait for it");
                let draining: BTreeSet<&TaskId> = self.routes.values().flat_map(|route| &route.draining).collect();
                let busy = runs.values().flat_map(|run| &run.report.loads).flat_map(|load| &load.busy);
                let busy: BTreeSet<TaskId> =
                    busy.map(|&(task, _)| task).filter(|task| draining.contains(task)).collect();
                self.busy_when_lost.extend((!busy.is_empty()).then(|| (name.clone(), busy)));
                self.forget(&name, scheduler);
            }
        }
    }

    fn forget(&mut self, name: &GatewayName, scheduler: &mut Scheduler) {
        self.instances.remove(name);
        self.has_changed = true;
        scheduler.gateway_gone(name);
    }

    /// Gives the scheduler the total load, the drains that every gateway has finished, and their verdicts.
    pub fn report_load(&mut self, scheduler: &mut Scheduler) {
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        let runs = || self.instances.values().flat_map(BTreeMap::values);
        let has_reported = |name| self.instances.get(name).is_some_and(|runs| !runs.is_empty());
        let have_all_reported = scheduler.state().gateways().keys().all(has_reported);
        let is_busy_on_lost_gateway = |task| self.busy_when_lost.values().any(|busy| busy.contains(&task));
        scheduler.end_drains(|task| {
            have_all_reported && runs().all(|run| run.released.contains(&task)) && !is_busy_on_lost_gateway(task)
        });
        let (mut jobs, mut replicas) = (BTreeMap::new(), BTreeMap::new());
        let add = |total: &mut u32, requests: u32| *total = total.saturating_add(requests);
        for load in runs().flat_map(|run| &run.report.loads) {
            add(jobs.entry(load.job).or_default(), load.requests);
            load.busy.iter().for_each(|&(task, requests)| add(replicas.entry(task).or_default(), requests));
        }
        let is_fresh = runs().map(|run| run.at).min().is_some_and(|oldest| oldest.elapsed() < SUPERSEDED_AFTER);
        scheduler.note_load(&jobs, replicas, have_all_reported && is_fresh);
        self.judge(scheduler, have_all_reported);
    }

    pub fn views(&self, state: &State) -> Vec<GatewayView> {
        let mut views = Vec::new();
        for (name, url) in state.gateways() {
            let runs = || self.instances.get(name).into_iter().flat_map(BTreeMap::values);
            for url in runs().map(|run| &run.report.url).chain([url]).collect::<BTreeSet<_>>() {
                let silences = runs().filter(|run| run.report.url == *url).map(|run| run.at.elapsed().as_secs());
                views.push(GatewayView { name: name.clone(), url: url.clone(), reported_seconds_ago: silences.min() });
            }
        }
        views
    }
}

fn read_report(subject: &str, body: &[u8]) -> Result<(GatewayName, GatewayReport), String> {
    let report: GatewayReport = codec::decode_format(body, wire::FORMAT).map_err(|error| error.to_string())?;
    check_url(&report.url)?;
    Ok((subject::reporter(subject)?, report))
}
