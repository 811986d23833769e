//! The agent's decisions: which lists of commands to apply, and what to report.
//!
//! All I/O is behind [`Host`], so the simulation and the benchmarks run this same code.

pub mod reconcile;
pub mod throttle;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use neap_protocol::codec;
use neap_protocol::tunnel::AuthorityKey;
use neap_protocol::wire::{self, AgentId, Assignment, Commands, Position, Report, Role, Stamp, TaskReport, Uptime};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::hardware::{GpuActivity, Hardware, HostUse};
use neap_spec::ids::TaskId;
use neap_spec::program::Program;
use reconcile::{Action, KnownTask};

use crate::store::is_journal_id;

/// Older lists are ignored, since the coordinator may have written their tasks off. This is shorter than any lease or
/// `node_lost_after`.
const MAX_LIST_AGE: Duration = Duration::from_secs(7);

/// The machine that a [`Node`] controls: its tasks, disk and clock.
pub trait Host {
    fn uptime(&self) -> Uptime;
    fn status(&self) -> HostStatus;
    fn tasks(&self) -> &BTreeMap<TaskId, KnownTask>;
    /// Whether the task has ever been on this node, even if it has been forgotten since.
    fn has_seen(&self, journal: &str, task: TaskId) -> bool;
    /// Whether the GPU is in service, and has room for a share of this size, or else is held by no task.
    fn is_free(&self, gpu: &str, share: Option<u64>) -> bool;
    fn start(&mut self, list: &Commands, assignment: &Assignment, program: &Program);
    fn stop(&mut self, task: TaskId, grace: Option<Duration>, reason: Option<StopReason>);
    fn renew_lease(&mut self, task: TaskId, heard: Uptime);
    fn set_time_limit(&mut self, task: TaskId, limit: Duration);
    fn pin_image(&mut self, _task: TaskId, _digest: &str) {}
    fn record_exit(&mut self, journal: &str, task: TaskId, exit: Exit);
    fn forget(&mut self, task: TaskId);
    /// Stores the journal's id durably.
    fn set_journal(&mut self, journal: &str) -> io::Result<()>;
    /// Sets the full list of drained and faulty GPUs.
    fn set_out_of_service(&mut self, _gpus: &[String]) {}
    fn set_cluster_size(&mut self, _nodes: u32) {}
    /// Sets the key with which replicas' tunnels check gateways' passes.
    fn set_authority_key(&mut self, _authority: &AuthorityKey) {}
    /// Stores the state without syncing. Losing it only makes a rolled-back journal harder to notice.
    fn save_journal_state(&mut self, journal_state: &JournalState);
}

/// The part of a report that describes the machine.
pub struct HostStatus {
    pub hardware: Hardware,
    pub activity: BTreeMap<String, GpuActivity>,
    pub host_use: BTreeMap<TaskId, HostUse>,
    pub note: Option<String>,
    pub unfit: Option<String>,
    pub awaiting_driver: bool,
}

/// The journal that the agent follows, and how far. This is kept across restarts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JournalState {
    pub journal: Option<String>,
    pub version: u64,
    pub position: Option<Position>,
    pub last_start: Option<Position>,
}

pub struct Node<H> {
    pub host: H,
    pub is_leaving: bool,
    /// The coordinator has accepted another agent under this node's name.
    pub is_duplicate: bool,
    id: AgentId,
    journal_state: JournalState,
    /// Why the last list of commands was rejected.
    rejection: Option<String>,
}

impl<H: Host> Node<H> {
    pub fn new(host: H, id: AgentId, journal_state: JournalState) -> Self {
        Self { host, is_leaving: false, is_duplicate: false, id, journal_state, rejection: None }
    }

    pub fn report(&self) -> Report {
        let HostStatus { hardware, activity, host_use, note, unfit, awaiting_driver } = self.host.status();
        let JournalState { journal, version, position, last_start } = self.journal_state.clone();
        let tasks = self.host.tasks().iter().map(|(&task, known)| TaskReport {
            task,
            status: known.status.clone(),
            job: known.job,
            health: known.health.clone(),
            found_digest: known.found_digest.clone(),
        });
        Report {
            format: wire::FORMAT,
            journal,
            version,
            hardware,
            activity,
            host_use,
            note: self.rejection.clone().or(note),
            tasks: tasks.collect(),
            leaving: self.is_leaving,
            awaiting_driver,
            stamp: Stamp { agent: self.id.clone(), at: self.host.uptime() },
            position,
            last_start,
            unfit,
        }
    }

    pub fn receive(&mut self, payload: &[u8]) {
        let list = match codec::decode_format::<Commands>(payload, wire::FORMAT) {
            Ok(list) if list.programs_withheld => return,
            Ok(list) if is_journal_id(&list.journal) => list,
            Ok(_) => return tracing::warn!("ignored a list of commands: its journal id is malformed"),
            Err(error) => return tracing::warn!("ignored a list of commands: {error}"),
        };
        if list.heard.agent.folder != self.id.folder {
            self.is_duplicate = true;
            return;
        }
        // The list answers an old report. The next report brings a fresh one.
        if list.heard.agent != self.id || list.heard.at + MAX_LIST_AGE < self.host.uptime() {
            return;
        }
        let rejection = self.adopt_journal(&list).err();
        if let Some(rejection) = rejection.as_ref().filter(|_| rejection != self.rejection) {
            tracing::error!("{rejection}");
        }
        self.rejection = rejection;
        if self.rejection.is_none() && self.is_successor(&list) {
            self.apply(&list);
        }
    }

    /// Switches to the list's journal, unless tasks of another are live: an empty or foreign journal must never mean
    /// "stop everything".
    fn adopt_journal(&mut self, list: &Commands) -> Result<(), String> {
        if self.journal_state.journal.as_ref() == Some(&list.journal) {
            return Ok(());
        }
        if self.host.tasks().values().any(|task| task.status.is_live()) {
            return Err(
                "takes no commands: its tasks belong to another journal; restore that, or let them end".to_owned()
            );
        }
        self.host.tasks().clone().into_keys().for_each(|task| self.host.forget(task));
        self.journal_state = JournalState::default();
        self.host.set_journal(&list.journal).map_err(|error| format!("cannot write to its state folder: {error}"))?;
        self.journal_state.journal = Some(list.journal.clone());
        Ok(())
    }

    /// Whether the list follows the last one applied, in the same history.
    fn is_successor(&self, list: &Commands) -> bool {
        let reaches = |own: &Position, other: &Position| other.writer == own.writer && other.sequence >= own.sequence;
        let positions = || [&list.position].into_iter().chain(&list.continues);
        self.journal_state.position.as_ref().is_none_or(|own| positions().any(|other| reaches(own, other)))
    }

    fn apply(&mut self, list: &Commands) {
        self.host.set_out_of_service(&list.out_of_service);
        self.host.set_cluster_size(list.cluster_size);
        list.authority.iter().for_each(|authority| self.host.set_authority_key(authority));
        let mut should_save = self.journal_state.position.as_ref().is_none_or(|own| own.era != list.position.era);
        for action in reconcile::actions(list, self.host.tasks()) {
            should_save |= !matches!(action, Action::Renew(..) | Action::Limit(..) | Action::PinImage(..));
            match action {
                Action::Start(assignment, program) => match self.refusal(list, assignment) {
                    Some(exit) => self.host.record_exit(&list.journal, assignment.task, exit),
                    None => {
                        self.host.start(list, assignment, program);
                        if matches!(assignment.role, Role::Rank { .. }) {
                            self.journal_state.last_start = Some(list.position.clone());
                        }
                    }
                },
                Action::Stop(task, order) => {
                    let (grace, reason) = order.unzip();
                    self.host.stop(task, grace, reason);
                }
                Action::Renew(task, heard) => self.host.renew_lease(task, heard),
                Action::Limit(task, limit) => self.host.set_time_limit(task, limit),
                Action::PinImage(task, digest) => self.host.pin_image(task, digest),
                Action::RecordExit(task, exit) => self.host.record_exit(&list.journal, task, exit),
                Action::Forget(task) => self.host.forget(task),
            }
        }
        (self.journal_state.version, self.journal_state.position) = (list.version, Some(list.position.clone()));
        if should_save {
            self.host.save_journal_state(&self.journal_state);
        }
    }

    /// Why the task must not start, if the node knows better than the coordinator.
    fn refusal(&self, list: &Commands, assignment: &Assignment) -> Option<Exit> {
        if self.host.has_seen(&list.journal, assignment.task) {
            let message = "it has been on this node before, and is not started twice";
            return Some(Exit::without_code(ExitCause::Lost, message));
        }
        let taken = assignment.gpus.iter().find(|gpu| !self.host.is_free(gpu, assignment.gpu_memory));
        let reason = match taken {
            _ if self.is_leaving => "the node is shutting down".to_owned(),
            Some(gpu) => format!("{gpu} is in use or out of service"),
            None => return None,
        };
        Some(Exit::without_code(ExitCause::Returned, format!("not started, because {reason}")))
    }
}
