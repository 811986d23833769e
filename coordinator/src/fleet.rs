//! The conversation with the agents: what each last said, and which needs its commands again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use neap_common::api::NodeView;
use neap_common::codec;
use neap_common::hardware::{GpuActivity, MOST_GPUS_PER_NODE};
use neap_common::ids::NodeName;
use neap_common::job::Program;
use neap_common::wire::{self, Commands, Report, TaskStatus, subject};
use neap_scheduler::{Scheduler, State};

/// The part of a list of commands that programs may fill.
const PROGRAMS_PER_MESSAGE: usize = Program::LARGEST;

/// None of this is stored: the next reports bring it back.
pub struct Fleet {
    journal: String,
    silent_after: Duration,
    /// Silence before this is not the nodes' fault.
    listening_since: Instant,
    first_version: u64,
    heard: BTreeMap<NodeName, Heard>,
    /// The version at which each node's commands last changed, where that is after `first_version`.
    versions: BTreeMap<NodeName, u64>,
    behind: BTreeSet<NodeName>,
}

struct Heard {
    at: Instant,
    activity: BTreeMap<String, GpuActivity>,
    note: Option<String>,
}

impl Fleet {
    pub fn new(journal: String, version: u64, silent_after: Duration) -> Self {
        Self {
            journal,
            silent_after: silent_after.max(2 * wire::HEARTBEAT),
            listening_since: Instant::now(),
            first_version: version,
            heard: BTreeMap::new(),
            versions: BTreeMap::new(),
            behind: BTreeSet::new(),
        }
    }

    pub fn receive(&mut self, message: &async_nats::Message, scheduler: &mut Scheduler) {
        match read_report(message) {
            Ok((node, report)) => self.take_report(node, report, scheduler),
            Err(problem) => tracing::warn!("ignored a report on {:?}: {problem}", message.subject.as_str()),
        }
    }

    fn take_report(&mut self, node: NodeName, report: Report, scheduler: &mut Scheduler) {
        let is_ours = report.journal.as_ref() == Some(&self.journal);
        // Another journal's tasks have ids that mean nothing here, and hold room that is not accounted for.
        let tasks = if is_ours { &report.tasks[..] } else { &[] };
        let has_strangers = !is_ours && report.tasks.iter().any(|task| !matches!(task.status, TaskStatus::Ended(_)));
        scheduler.node_reported(&node, &report.hardware, !report.leaving && !has_strangers, tasks);
        let wanted = self.versions.get(&node).copied().unwrap_or(self.first_version);
        let has_ends = tasks.iter().any(|task| matches!(task.status, TaskStatus::Ended(_)));
        if !is_ours || report.version < wanted || has_ends {
            self.behind.insert(node.clone());
        }
        self.heard.insert(node, Heard { at: Instant::now(), activity: report.activity, note: report.note });
    }

    pub fn listen_afresh(&mut self) {
        self.listening_since = Instant::now();
    }

    pub fn mark_silent_nodes(&self, scheduler: &mut Scheduler) {
        let is_silent = |node: &&NodeName| {
            let heard = self.heard.get(*node).map(|heard| heard.at);
            heard.unwrap_or(self.listening_since).max(self.listening_since).elapsed() > self.silent_after
        };
        let silent: Vec<NodeName> = scheduler.state().online_nodes().filter(is_silent).cloned().collect();
        for node in silent {
            tracing::warn!("{node} has fallen silent, and takes no new task until it reports");
            scheduler.set_online(&node, false);
        }
    }

    /// The subject and body of each list to publish, now that the journal holds `state` at `version`.
    pub fn lists(&mut self, changed: Vec<NodeName>, state: &State, version: u64) -> Vec<(String, Vec<u8>)> {
        self.versions.extend(changed.iter().map(|node| (node.clone(), version)));
        self.behind.extend(changed);
        let list = |node: NodeName| {
            let mut size = 0;
            let programs = state.programs_to_start(&node).into_iter().take_while(|(_, program)| {
                size += program.size();
                size <= PROGRAMS_PER_MESSAGE
            });
            let (journal, commands) = (self.journal.clone(), state.commands(&node));
            let list = Commands { format: wire::FORMAT, journal, version, commands, programs: programs.collect() };
            (subject::commands(&node), codec::encode(&list))
        };
        std::mem::take(&mut self.behind).into_iter().map(list).collect()
    }

    pub fn add_reported(&self, mut view: NodeView) -> NodeView {
        if let Some(heard) = self.heard.get(&view.name) {
            view.note.clone_from(&heard.note);
            view.reported_seconds_ago = Some(heard.at.elapsed().as_secs());
            for gpu in &mut view.gpus {
                gpu.activity = heard.activity.get(&gpu.uuid).cloned().unwrap_or_default();
            }
        }
        view
    }
}

fn read_report(message: &async_nats::Message) -> Result<(NodeName, Report), String> {
    let node = subject::reporter(&message.subject)?;
    let report: Report = codec::decode_format(&message.payload, wire::FORMAT).map_err(|error| error.to_string())?;
    if report.hardware.gpus.as_ref().is_some_and(|gpus| gpus.len() > MOST_GPUS_PER_NODE) {
        return Err(format!("it has more than {MOST_GPUS_PER_NODE} GPUs"));
    }
    Ok((node, report))
}
