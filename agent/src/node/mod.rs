//! Which lists of commands to obey, and what to report. All I/O is behind [`Host`], so a simulation can run this.

pub mod reconcile;
pub mod throttle;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use neap_protocol::codec;
use neap_protocol::tunnel::AuthorityKey;
use neap_protocol::wire::{self, AgentId, Assignment, Commands, Position, Report, Role, Stamp, TaskReport, Uptime};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::hardware::{GpuActivity, Hardware};
use neap_spec::ids::TaskId;
use neap_spec::program::Program;
use reconcile::{Action, KnownTask};

use crate::store::is_journal_id;

/// What an older list starts may have been written off since. This is below any lease, and any `node_lost_after`.
const OLDEST_LIST: Duration = Duration::from_secs(7);

/// The machine: its tasks, its disk and its clock.
pub trait Host {
    fn uptime(&self) -> Uptime;
    fn condition(&self) -> Condition;
    fn tasks(&self) -> &BTreeMap<TaskId, KnownTask>;
    /// Whether the task has been here, even if it has been forgotten since.
    fn has_had(&self, journal: &str, task: TaskId) -> bool;
    /// In service, and held by no task.
    fn is_free(&self, gpu: &str) -> bool;
    fn start(&mut self, list: &Commands, assignment: &Assignment, program: &Program);
    /// With `warns`, the job's `--signal` comes first.
    fn stop(&mut self, task: TaskId, grace: Option<Duration>, warns: bool);
    fn renew(&mut self, task: TaskId, heard: Uptime);
    fn limit(&mut self, task: TaskId, limit: Duration);
    fn answer(&mut self, journal: &str, task: TaskId, exit: Exit);
    fn forget(&mut self, task: TaskId);
    /// Survives a power cut.
    fn set_journal(&mut self, journal: &str) -> io::Result<()>;
    /// These GPUs, and no others, are drained or faulty.
    fn set_out_of_service(&mut self, _gpus: &[String]) {}
    /// For replicas' tunnels.
    fn trust(&mut self, _authority: &AuthorityKey) {}
    /// May be lost, which only makes a rolled-back journal harder to notice.
    fn note_positions(&mut self, memory: &Memory);
}

pub struct Condition {
    pub hardware: Hardware,
    pub activity: BTreeMap<String, GpuActivity>,
    pub note: Option<String>,
    pub unfit: Option<String>,
}

/// What an agent knows of the journal, and leaves for its next run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    pub journal: Option<String>,
    pub version: u64,
    pub position: Option<Position>,
    pub last_start: Option<Position>,
}

pub struct Node<H> {
    pub host: H,
    pub is_leaving: bool,
    /// The coordinator takes another agent for this node.
    pub is_twin: bool,
    id: AgentId,
    memory: Memory,
    /// Why the last list was not obeyed.
    complaint: Option<String>,
}

impl<H: Host> Node<H> {
    pub fn new(host: H, id: AgentId, memory: Memory) -> Self {
        Self { host, is_leaving: false, is_twin: false, id, memory, complaint: None }
    }

    pub fn report(&self) -> Report {
        let Condition { hardware, activity, note, unfit } = self.host.condition();
        let Memory { journal, version, position, last_start } = self.memory.clone();
        let tasks = self.host.tasks().iter().map(|(&task, known)| TaskReport {
            task,
            status: known.status.clone(),
            job: known.job,
            health: known.health.clone(),
        });
        Report {
            format: wire::FORMAT,
            journal,
            version,
            hardware,
            activity,
            note: self.complaint.clone().or(note),
            tasks: tasks.collect(),
            leaving: self.is_leaving,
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
            self.is_twin = true;
            return;
        }
        // The list answers an old report. The next report brings a fresh one.
        if list.heard.agent != self.id || list.heard.at + OLDEST_LIST < self.host.uptime() {
            return;
        }
        let complaint = self.follow_journal(&list).err();
        if let Some(complaint) = complaint.as_ref().filter(|_| complaint != self.complaint) {
            tracing::error!("{complaint}");
        }
        self.complaint = complaint;
        if self.complaint.is_none() && self.is_next(&list) {
            self.obey(&list);
        }
    }

    /// An empty or foreign journal must never mean "stop everything".
    fn follow_journal(&mut self, list: &Commands) -> Result<(), String> {
        if self.memory.journal.as_ref() == Some(&list.journal) {
            return Ok(());
        }
        if self.host.tasks().values().any(|task| task.status.is_live()) {
            return Err(
                "takes no commands: its tasks belong to another journal; restore that, or let them end".to_owned()
            );
        }
        self.host.tasks().clone().into_keys().for_each(|task| self.host.forget(task));
        self.memory = Memory::default();
        self.host.set_journal(&list.journal).map_err(|error| format!("cannot write to its state folder: {error}"))?;
        self.memory.journal = Some(list.journal.clone());
        Ok(())
    }

    /// Whether the list comes after the last one obeyed, in a history that includes it.
    fn is_next(&self, list: &Commands) -> bool {
        let reaches = |own: &Position, other: &Position| other.writer == own.writer && other.sequence >= own.sequence;
        let positions = || [&list.position].into_iter().chain(&list.continues);
        self.memory.position.as_ref().is_none_or(|own| positions().any(|other| reaches(own, other)))
    }

    fn obey(&mut self, list: &Commands) {
        self.host.set_out_of_service(&list.out_of_service);
        list.authority.iter().for_each(|authority| self.host.trust(authority));
        let mut is_worth_noting = self.memory.position.as_ref().is_none_or(|own| own.era != list.position.era);
        for action in reconcile::actions(list, self.host.tasks()) {
            is_worth_noting |= !matches!(action, Action::Renew(..) | Action::Limit(..));
            match action {
                Action::Start(assignment, program) => match self.refusal(list, assignment) {
                    Some(exit) => self.host.answer(&list.journal, assignment.task, exit),
                    None => {
                        self.host.start(list, assignment, program);
                        if matches!(assignment.role, Role::Rank { .. }) {
                            self.memory.last_start = Some(list.position.clone());
                        }
                    }
                },
                Action::Stop(task, order) => {
                    let (grace, reason) = order.unzip();
                    self.host.stop(task, grace, reason.is_some_and(StopReason::leaves_time_to_save));
                }
                Action::Renew(task, heard) => self.host.renew(task, heard),
                Action::Limit(task, limit) => self.host.limit(task, limit),
                Action::Answer(task, exit) => self.host.answer(&list.journal, task, exit),
                Action::Forget(task) => self.host.forget(task),
            }
        }
        (self.memory.version, self.memory.position) = (list.version, Some(list.position.clone()));
        if is_worth_noting {
            self.host.note_positions(&self.memory);
        }
    }

    /// Refuses what anything still holds, whatever the coordinator believes.
    fn refusal(&self, list: &Commands, assignment: &Assignment) -> Option<Exit> {
        if self.host.has_had(&list.journal, assignment.task) {
            let message = "it has been on this node before, and is not started twice";
            return Some(Exit::without_code(ExitCause::Lost, message));
        }
        let taken = assignment.gpus.iter().find(|gpu| !self.host.is_free(gpu));
        let reason = match taken {
            _ if self.is_leaving => "the node is shutting down".to_owned(),
            Some(gpu) => format!("{gpu} is in use or out of service"),
            None => return None,
        };
        Some(Exit::without_code(ExitCause::Returned, format!("not started, because {reason}")))
    }
}
