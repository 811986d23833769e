//! The messages between the coordinator and the agents, and their subjects.
//!
//! Each side sends its whole state, so a lost, repeated, late or reordered message does no harm.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use neap_spec::array::Element;
use neap_spec::exit::{Exit, StopReason};
use neap_spec::hardware::{GpuActivity, Hardware, HostUse};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::program::Program;
use neap_spec::serving::Probe;
use neap_spec::text::OsText;
use serde::{Deserialize, Serialize};

use crate::credential::Credential;
use crate::tunnel::{AuthorityKey, Tunnel};

/// The format of NATS messages. Services one release apart must work together, so a release may only add a field that
/// has a default, or a variant where there is a `#[serde(other)]`. See docs/internals/architecture.md for other
/// changes.
pub const FORMAT: u32 = 1;

/// The longest that an agent goes without reporting.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
// A lease must outlast a few lost heartbeats.
const _: () = assert!(5 * HEARTBEAT.as_secs() <= neap_policy::MIN_NODE_LOST_AFTER.as_secs());

pub mod subject {
    use neap_spec::ids::NodeName;

    pub const ALL_REPORTS: &str = "neap.reports.*";
    /// The subjects on which only a coordinator publishes to nodes and gateways.
    pub const ALL_FROM_COORDINATOR: [&str; 4] =
        ["neap.commands.*", "neap-programs.*", "neap.output.*", "neap.routes.*"];
    pub const ALL_REPLIES: &str = "neap-replies.>";
    pub const ALL_GATEWAYS: &str = "neap.gateways.*";
    /// A new leader publishes here to ask every agent and gateway for a report.
    pub const ROLL_CALL: &str = "neap.roll-call";
    /// The leader publishes here each second. In a cluster of NATS servers, a service that hears nothing tries another.
    pub const LEADER_HEARTBEAT: &str = "neap.pulse";

    pub fn reports(node: &NodeName) -> String {
        format!("neap.reports.{node}")
    }

    pub fn commands(node: &NodeName) -> String {
        format!("neap.commands.{node}")
    }

    /// Carries commands with their programs, sessions' actions and steps' calls. They hold users' secrets, so this
    /// subject is outside `neap.>`, which operators may watch.
    pub fn programs(node: &NodeName) -> String {
        format!("neap-programs.{node}")
    }

    /// The prefix of a node's reply subjects. Each node has its own, so that it cannot answer for another.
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

    /// Returns the sender of a report. Only the subject identifies it, since NATS permissions apply to subjects.
    pub fn reporter(subject: &str) -> Result<NodeName, String> {
        subject.rsplit('.').next().unwrap_or_default().to_owned().try_into()
    }
}

/// Identifies one run of an agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentId {
    /// A random id for the agent's state folder. Only an agent with the same folder knows the node's tasks.
    pub folder: String,
    /// Changes on a reboot, and when the state folder is copied.
    pub boot: String,
    pub started: Uptime,
}

/// Milliseconds since a node booted. Setting the clock does not affect it. Only values from one node are comparable.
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub agent: AgentId,
    pub at: Uptime,
}

/// Identifies an entry of the journal. The sequence alone is not enough, since a rolled-back journal reuses sequences.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// A counter that rises with each restore.
    pub era: u64,
    pub sequence: u64,
    /// The id of the leader that wrote the entry. Each takeover makes a new id.
    pub writer: String,
}

/// The complete list of what a node should be running and stopping. It replaces every earlier list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commands {
    pub format: u32,
    pub journal: String,
    /// The journal sequence that the list reflects.
    pub version: u64,
    pub commands: Vec<Command>,
    /// The programs of tasks that have not started. Those that do not fit come in a later message.
    pub programs: Vec<(JobId, Arc<Program>)>,
    /// The credentials of the tasks that `programs` lets start. A 3afa9a4 agent ignores them, and its jobs need a login
    /// to call the API, as they always have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub credentials: Vec<(TaskId, Credential)>,
    /// Marks the copy that operators may watch, which has no programs or credentials. The full list is sent on
    /// [`subject::programs`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub programs_withheld: bool,
    pub position: Position,
    /// The leader that the agent last obeyed, and the last of its entries that is in this journal's history.
    pub continues: Option<Position>,
    /// The newest report that the leader had received before its last append. Leases are measured from it.
    pub heard: Stamp,
    /// The key that verifies gateways' passes. `None` means that some gateway cannot use tunnels, so a new replica's
    /// port must stay open. A 3afa9a4 agent ignores this, and leaves every port open as it always has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authority: Option<AuthorityKey>,
    /// The UUIDs of the node's drained and faulty GPUs. The agent closes them, so that they can be reset. A
    /// 3afa9a4 agent keeps them open, which affects no job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub out_of_service: Vec<String>,
    /// How many nodes the cluster has. Agents spread their attempts to reconnect by it.
    #[serde(default)]
    pub cluster_size: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    /// Run this training task.
    Start(Box<Assignment>),
    /// Stop this task.
    Preempt { task: TaskId, reason: StopReason, grace: Duration },
    /// Run exactly these replicas of an inference job. A replica that is stopping has a `Preempt` instead.
    Resize { job: JobId, replicas: Vec<Assignment> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: TaskId,
    pub job: JobId,
    pub attempt: u32,
    pub role: Role,
    /// The GPUs' UUIDs.
    pub gpus: Vec<String>,
    /// Set if the task has only a share of its GPU, with this much memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<u64>,
    pub cores: u32,
    /// The job gave no `--cores`, so it may also use its GPUs' share of the unreserved cores. On a 3afa9a4 agent it
    /// gets only the cores that it is charged for, which is all that it was promised.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub borrows_cores: bool,
    pub memory: u64,
    pub grace: Duration,
    pub time_limit: Option<Duration>,
    /// The node has already reported this task running, so it must not start it again.
    pub has_run: bool,
    /// The task must have ended this long after [`Commands::heard`], since its job may then start elsewhere.
    pub lease: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probe: Option<Probe>,
    /// The job's owner.
    pub user: Arc<str>,
    /// The job's name. It is sent only until the task runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub element: Option<Element>,
    /// It is sent for a script, until the task runs. A 3afa9a4 agent gives the script fewer variables instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outline: Option<Box<Outline>>,
    /// The digest that the job's image is pinned to. Until there is one, a task reports the one it finds, and waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<String>,
}

/// What a task may be told about its whole job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub bank: String,
    pub queue: Option<String>,
    /// In the order of their ranks.
    pub nodes: Vec<OutlineNode>,
    /// The number of processes in all, if the job's totals give or imply one.
    pub processes: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutlineNode {
    pub name: NodeName,
    pub cores: u32,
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
        /// Two ports for the model server's own use, and one for its tunnel. Release 3afa9a4 sends none, and its agent
        /// ignores them: the replica then uses its server's default ports, as it did before the upgrade.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        spare_ports: Option<[u16; 3]>,
        /// It is set if the replica spans nodes, and is sent only to an agent that has that capability.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        part: Option<Box<ReplicaPart>>,
    },
}

/// A task's place in a replica that spans nodes. Rank 0 is on the first node, and gets the requests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaPart {
    pub rank: u32,
    pub nodes: u32,
    pub master_address: String,
    pub master_port: u16,
}

/// An agent's whole state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    /// The journal that the tasks belong to. `None` until the agent has received commands.
    pub journal: Option<String>,
    /// The version of the last list that the agent acted on.
    pub version: u64,
    pub hardware: Hardware,
    /// Each GPU's activity, by UUID.
    pub activity: BTreeMap<String, GpuActivity>,
    /// What each running task uses of the host. A 3afa9a4 agent sends none, and that use is then unknown.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub host_use: BTreeMap<TaskId, HostUse>,
    /// Something that an administrator should know, such as that there is no driver.
    pub note: Option<String>,
    pub tasks: Vec<TaskReport>,
    /// The agent is shutting down, and takes no new task.
    pub leaving: bool,
    /// The agent has only just started, and does not know its GPUs yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaiting_driver: bool,
    pub stamp: Stamp,
    /// The position of the last list of commands that the agent acted on.
    pub position: Option<Position>,
    /// The position of the last list that made the agent start training. It shows whether a backup is out of date.
    pub last_start: Option<Position>,
    /// Why the node can take no new task, such as a full disk.
    pub unfit: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskReport {
    pub task: TaskId,
    pub status: TaskStatus,
    /// The job of a live task, since a restored journal may not know the task.
    pub job: Option<JobId>,
    /// A replica's health, once this run of the agent has probed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// The digest that the task has found for its image, while it waits to be told which to use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub found_digest: Option<String>,
}

/// The result of a replica's latest probe.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub ready: bool,
    /// Why the replica is not ready. Each change is stored in the journal, so the text has no time or counter.
    pub problem: Option<String>,
    /// The tunnel to a ready replica, if its node firewalls replicas' ports.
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
    /// Instead of `offset`, start at least this many bytes before the end, and not much more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tail: Option<u64>,
    /// The name of a follower. The task is slowed down instead of dropping output that this reader has not read. A
    /// 3afa9a4 agent drops output over its cap regardless, and the reader is told of the gap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reader: Option<String>,
}

pub const OUTPUT_WAIT: Duration = Duration::from_secs(5);

pub type OutputReply = Result<OutputChunk, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputChunk {
    /// Whole frames; see [`crate::output`].
    pub frames: OsText,
    /// The number of bytes between the requested offset and these frames that were not kept.
    pub dropped: u64,
    pub next_offset: u64,
    /// Nothing more will ever follow.
    pub complete: bool,
    /// The node has no output folder for the task, either not yet or no longer.
    pub absent: bool,
}
