//! What the coordinator knows of the agents. None of it is stored, since their next reports rebuild it.

mod commands;
mod gpu_use;
mod reports;
mod silence;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::api::{NodeState, NodeView};
use neap_protocol::tunnel::AuthorityKey;
use neap_protocol::wire::{self, Position, Stamp};
use neap_scheduler::{Refusal, Scheduler, State, view};
use neap_spec::hardware::GpuActivity;
use neap_spec::ids::{JobId, NodeName, TaskId};
use tokio::time::Instant;

use crate::engine::Settings;
use crate::job_credentials::JobCredentials;
use crate::journal::Head;

pub struct Agents {
    /// The value to send as [`wire::Commands::authority`].
    pub authority: Option<AuthorityKey>,
    credentials: Arc<JobCredentials>,
    silent_after: Duration,
    idle_after: Duration,
    /// Silence is counted only from this time, since earlier reports may have been missed.
    listening_since: Instant,
    /// When too many nodes were last silent at once.
    mass_silence: Option<Instant>,
    last_reports: BTreeMap<NodeName, LastReport>,
    /// When an agent was last refused because another agent has its name.
    duplicate_names: BTreeMap<NodeName, Instant>,
    /// Nodes whose reports are ignored. They are remembered so that each is logged once.
    incompatible: BTreeSet<NodeName>,
    first_version: u64,
    /// The version at which each node's commands last changed, where that is after `first_version`.
    versions: BTreeMap<NodeName, u64>,
    /// Nodes that need their list now. `renewing` has those that need it only with the next heartbeat, to renew leases.
    behind: BTreeSet<NodeName>,
    renewing: BTreeSet<NodeName>,
    /// Nodes whose last list had no room for every program.
    truncated: BTreeSet<NodeName>,
    heartbeat_at: Option<Instant>,
    /// During a restore, the nodes that must confirm that the backup is current. `None` once that is in doubt.
    restore_witnesses: Option<Vec<NodeName>>,
}

/// A node's last report.
struct LastReport {
    at: Instant,
    stamp: Stamp,
    continues: Option<Position>,
    is_leaving: bool,
    /// Why the node takes no new task.
    unfit: Option<String>,
    /// Jobs that run on the node, although the journal does not have them running.
    stray_jobs: Vec<JobId>,
    /// Tasks that are being launched. A launch can hang, so their programs must not crowd others out of the list.
    launching: BTreeSet<TaskId>,
    activity: BTreeMap<String, GpuActivity>,
    samples: gpu_use::SamplesByGpu,
    note: Option<String>,
    awaiting_driver: bool,
}

impl Agents {
    pub fn new(settings: &Settings, state: &State, head: &Head) -> Self {
        // One term is the restore's and one is this leader's. Reports to any other leader have been lost.
        let is_first_leader = state.is_restoring() && head.history.terms.len() <= 2;
        let nodes = view::presences(state).filter(|node| !node.removed).map(|node| node.name.clone());
        Self {
            silent_after: settings.silent_after.max(2 * wire::HEARTBEAT),
            idle_after: settings.idle_after,
            authority: Some(settings.authority.key()),
            credentials: settings.credentials.clone(),
            listening_since: Instant::now(),
            mass_silence: None,
            last_reports: BTreeMap::new(),
            duplicate_names: BTreeMap::new(),
            incompatible: BTreeSet::new(),
            first_version: head.history.decided,
            versions: BTreeMap::new(),
            behind: BTreeSet::new(),
            renewing: BTreeSet::new(),
            truncated: BTreeSet::new(),
            heartbeat_at: None,
            restore_witnesses: is_first_leader.then(|| nodes.collect()),
        }
    }

    /// Returns the jobs that run on a node, although the journal does not have them running.
    pub fn strays(&self) -> impl Iterator<Item = (JobId, &NodeName)> {
        let reporting = self.last_reports.iter().filter(|(node, _)| self.is_reporting(node));
        reporting.flat_map(|(node, latest)| latest.stray_jobs.iter().map(move |&job| (job, node)))
    }

    /// Removes a node. `force` is ignored while the node is reporting, since its reports say what runs there.
    pub fn remove_node(&self, scheduler: &mut Scheduler, name: &str, force: bool) -> Result<(), Refusal> {
        let node = view::presences(scheduler.state()).find(|node| node.name.as_str() == name);
        let reporting =
            node.as_ref().and_then(|node| self.last_reports.get(node.name).filter(|_| self.is_reporting(node.name)));
        if let Some(job) = reporting.and_then(|latest| latest.stray_jobs.first()) {
            return Err(Refusal::Conflict(format!("{name} is still running job {job}; let it end, or stop it there")));
        }
        let is_silent = reporting.is_none() && node.is_some_and(|node| !node.online);
        scheduler.remove_node(name, is_silent, force && reporting.is_none())
    }

    pub fn with_live_data(&self, mut view: NodeView) -> NodeView {
        let mut notes = Vec::new();
        if let Some(latest) = self.last_reports.get(&view.name) {
            if view.state == NodeState::Silent && latest.unfit.is_some() && self.is_reporting(&view.name) {
                view.state = NodeState::Unfit;
                notes.extend(latest.unfit.as_deref());
            }
            notes.extend(latest.note.as_deref());
            view.awaiting_driver = latest.awaiting_driver;
            view.reported_seconds_ago = Some(latest.at.elapsed().as_secs());
            for gpu in &mut view.gpus {
                gpu.activity = latest.activity.get(&gpu.uuid).cloned().unwrap_or_default();
                gpu.idle_seconds = latest
                    .samples
                    .get(&gpu.uuid)
                    .filter(|_| gpu.job.is_some())
                    .and_then(|each| self.idle_seconds(each));
            }
        }
        if self.duplicate_names.get(&view.name).is_some_and(|at| at.elapsed() < self.silent_after) {
            notes.push(
                "a second agent has this name, and gets no commands; rename it, or if it replaces the first, run \
                 `neap nodes remove --force`",
            );
        }
        if self.silence(&view.name) > self.silent_after && self.is_mass_silence() {
            notes.push("many nodes are silent, so no work is given up; `neap nodes remove` gives up one node's");
        }
        view.note = (!notes.is_empty()).then(|| notes.join("; "));
        view
    }
}
