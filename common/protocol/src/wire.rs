//! The messages between the coordinator and the agents, and their subjects.
//!
//! Each side sends its whole state, so a lost, repeated, late or reordered message does no harm.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use neap_spec::array::Element;
use neap_spec::exit::{Exit, StopReason};
use neap_spec::hardware::{GpuActivity, Hardware};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::program::Program;
use neap_spec::serving::Probe;
use neap_spec::text::OsText;
use serde::{Deserialize, Serialize};

use crate::tunnel::{AuthorityKey, Tunnel};

/// Services one release apart must work together. So a release may add a field that has a default, or a variant
/// where there is a `#[serde(other)]`, and keeps this number. See docs/internals/architecture.md for any other change.
pub const FORMAT: u32 = 1;

/// The longest that an agent goes without reporting.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
// A lease must outlast a few lost heartbeats.
const _: () = assert!(5 * HEARTBEAT.as_secs() <= neap_policy::MIN_NODE_LOST_AFTER.as_secs());

pub mod subject {
    use neap_spec::ids::NodeName;

    pub const ALL_REPORTS: &str = "neap.reports.*";
    /// What only a coordinator publishes to nodes and gateways.
    pub const ALL_ORDERS: [&str; 4] = ["neap.commands.*", "neap-programs.*", "neap.output.*", "neap.routes.*"];
    pub const ALL_REPLIES: &str = "neap-replies.>";
    pub const ALL_GATEWAYS: &str = "neap.gateways.*";
    /// A coordinator that has just started asks here for a report from everyone.
    pub const ROLL_CALL: &str = "neap.roll-call";
    /// The leader publishes here each second. An agent that hears nothing tries another NATS server.
    pub const PULSE: &str = "neap.pulse";

    pub fn reports(node: &NodeName) -> String {
        format!("neap.reports.{node}")
    }

    pub fn commands(node: &NodeName) -> String {
        format!("neap.commands.{node}")
    }

    /// Outside `neap.>`, which operators may watch: programs hold their users' secrets. So do the steps of
    /// sessions, which come here too, as requests.
    pub fn programs(node: &NodeName) -> String {
        format!("neap-programs.{node}")
    }

    /// What the subjects of a node's replies start with. They are its own, so it can answer for no other.
    pub fn replies(node: &NodeName) -> String {
        format!("neap-replies.{node}.")
    }

    pub fn output(node: &NodeName) -> String {
        format!("neap.output.{node}")
    }

    pub fn gateway(name: &NodeName) -> String {
        format!("neap.gateways.{name}")
    }

    pub fn routes(gateway: &NodeName) -> String {
        format!("neap.routes.{gateway}")
    }

    /// The subject is the only record of who sent a report: it is what NATS permissions can bind.
    pub fn reporter(subject: &str) -> Result<NodeName, String> {
        subject.rsplit('.').next().unwrap_or_default().to_owned().try_into()
    }
}

/// One run of an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentId {
    /// Made at random for the state folder. Only the same folder knows the node's tasks.
    pub folder: String,
    /// Differs after a reboot, and for a copy of the folder.
    pub boot: String,
    pub started: Uptime,
}

/// Milliseconds since a node booted. Setting its clock does not move this, and only that node compares two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Uptime(pub u64);

impl std::ops::Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// Who made a report, and when.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub agent: AgentId,
    pub at: Uptime,
}

/// An entry of the journal. A sequence alone would not do: a journal that was rolled back reaches it again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Rises with each restore.
    pub era: u64,
    pub sequence: u64,
    /// The leader that wrote it. Each takeover makes a new one.
    pub writer: String,
}

/// The complete list of a node's standing commands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commands {
    pub format: u32,
    pub journal: String,
    /// The journal sequence that the list reflects.
    pub version: u64,
    pub commands: Vec<Command>,
    /// The programs of tasks that are yet to start. Those that do not fit in the message come in a later one.
    pub programs: Vec<(JobId, Arc<Program>)>,
    /// This copy is only for operators to see. The same list is on [`subject::programs`], with its programs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub programs_withheld: bool,
    #[serde(default)]
    pub position: Option<Position>,
    /// The writer that the agent last followed, and the last of its entries that this list's history accounts for.
    #[serde(default)]
    pub continues: Option<Position>,
    /// The newest report that the leader had before it last appended. Leases run from it.
    #[serde(default)]
    pub heard: Option<Stamp>,
    /// Checks gateways' passes. Without it some gateway cannot use a tunnel, so a new replica's port must stay open.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authority: Option<AuthorityKey>,
    /// The UUIDs of the node's drained and faulty GPUs. The agent lets go of them, so that they can be reset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub out_of_service: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    /// This training task runs here.
    Start(Box<Assignment>),
    /// This task stops.
    Preempt { task: TaskId, reason: StopReason, grace: Duration },
    /// This inference job's replicas here are exactly these. One that is leaving has a `Preempt` instead.
    Resize { job: JobId, replicas: Vec<Assignment> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: TaskId,
    pub job: JobId,
    pub attempt: u32,
    pub role: Role,
    /// UUIDs.
    pub gpus: Vec<String>,
    pub cores: u32,
    /// The job gave no `--cores`, so it may also use its GPUs' share of those that nobody has reserved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub borrows_cores: bool,
    pub memory: u64,
    pub grace: Duration,
    pub time_limit: Option<Duration>,
    /// The node has reported this task running, so it must not be started now.
    pub has_run: bool,
    /// The task must be gone this long after [`Commands::heard`], since its job may then start elsewhere.
    #[serde(default)]
    pub lease: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probe: Option<Probe>,
    /// Whose job it is. An older coordinator does not say.
    #[serde(default)]
    pub user: Option<Arc<str>>,
    /// The job's, until the task runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub element: Option<Element>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Rank {
        rank: u32,
        nodes: u32,
        master_address: String,
        master_port: u16,
    },
    Replica {
        replica: u32,
        port: u16,
        /// Two for the server's own use, and one for its tunnel. An older coordinator sets none aside.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        spare_ports: Option<[u16; 3]>,
    },
}

/// An agent's whole state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    /// The journal that the tasks belong to, once the agent has had a list.
    pub journal: Option<String>,
    /// The version of the last list that the agent acted on.
    pub version: u64,
    pub hardware: Hardware,
    /// By GPU UUID.
    pub activity: BTreeMap<String, GpuActivity>,
    /// Something that an administrator should know, such as that there is no driver.
    pub note: Option<String>,
    pub tasks: Vec<TaskReport>,
    /// The agent is shutting down, and takes no new task.
    pub leaving: bool,
    #[serde(default)]
    pub stamp: Option<Stamp>,
    /// Of the last list that the agent acted on.
    #[serde(default)]
    pub position: Option<Position>,
    /// Of the last list that made it start training. It tells whether a backup is out of date.
    #[serde(default)]
    pub last_start: Option<Position>,
    /// Why the node can take no new task, such as a full disk.
    #[serde(default)]
    pub unfit: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskReport {
    pub task: TaskId,
    pub status: TaskStatus,
    /// For a live task, which a restored journal may not know.
    #[serde(default)]
    pub job: Option<JobId>,
    /// For a replica, once this run of the agent has looked at it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
}

/// What a replica's agent found when it last looked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub ready: bool,
    /// Each change is stored in the journal, so this has nothing in it that ticks.
    pub problem: Option<String>,
    /// The way in, if it is ready and its node guards its ports.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskStatus {
    Launching,
    Running,
    Ended(Exit),
}

impl TaskStatus {
    pub fn is_live(&self) -> bool {
        !matches!(self, Self::Ended(_))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputRequest {
    pub format: u32,
    pub journal: String,
    pub task: TaskId,
    pub offset: u64,
    /// Hold the reply for up to [`OUTPUT_WAIT`] while there is nothing new.
    pub wait: bool,
    /// In place of `offset`: start at least this many bytes before the end, and not much more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tail: Option<u64>,
    /// A follower's name for itself. The task is slowed rather than drop what this reader has not had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reader: Option<String>,
}

pub const OUTPUT_WAIT: Duration = Duration::from_secs(5);

pub type OutputReply = Result<OutputChunk, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputChunk {
    /// Whole frames; see [`crate::output`].
    pub frames: OsText,
    /// Bytes between the offset asked for and these frames, which were not kept.
    pub dropped: u64,
    pub next_offset: u64,
    /// Nothing more will ever follow.
    pub complete: bool,
    /// The node has no output folder for the task: not yet, or no longer.
    #[serde(default)]
    pub absent: bool,
}
