//! The messages between the coordinator and the agents, and their subjects.
//!
//! Each side sends its whole state, so a lost, repeated, late or reordered message does no harm.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::hardware::{GpuActivity, Hardware};
use crate::ids::{JobId, TaskId};
use crate::job::{Exit, Program, StopReason};
use crate::text::OsText;

pub const FORMAT: u32 = 1;

/// The longest that an agent goes without reporting.
pub const HEARTBEAT: Duration = Duration::from_secs(2);

pub mod subject {
    use crate::ids::NodeName;

    pub const ALL_REPORTS: &str = "neap.reports.*";
    /// A coordinator that has just started asks here for a report from everyone.
    pub const ROLL_CALL: &str = "neap.roll-call";

    pub fn reports(node: &NodeName) -> String {
        format!("neap.reports.{node}")
    }

    pub fn commands(node: &NodeName) -> String {
        format!("neap.commands.{node}")
    }

    pub fn output(node: &NodeName) -> String {
        format!("neap.output.{node}")
    }

    /// The subject is the only record of who sent a report: it is what NATS permissions can bind.
    pub fn reporter(subject: &str) -> Result<NodeName, String> {
        subject.rsplit('.').next().unwrap_or_default().to_owned().try_into()
    }
}

/// The complete list of a node's standing commands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commands {
    pub format: u32,
    pub journal: String,
    /// The journal sequence that the list reflects.
    pub version: u64,
    pub commands: Vec<Command>,
    /// The programs of tasks that are yet to start. Those that do not fit in the message come in a later one.
    pub programs: Vec<(JobId, Arc<Program>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    /// This training task runs here.
    Start(Assignment),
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
    pub memory: u64,
    pub grace: Duration,
    pub time_limit: Option<Duration>,
    /// The node has reported this task running, so it must not be started now.
    pub has_run: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Rank { rank: u32, nodes: u32, master_address: String, master_port: u16 },
    Replica { replica: u32, port: u16 },
}

/// An agent's whole state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskReport {
    pub task: TaskId,
    pub status: TaskStatus,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskStatus {
    Launching,
    Running,
    Ended(Exit),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputRequest {
    pub format: u32,
    pub journal: String,
    pub task: TaskId,
    pub offset: u64,
    /// Hold the reply for up to [`OUTPUT_WAIT`] while there is nothing new.
    pub wait: bool,
}

pub const OUTPUT_WAIT: Duration = Duration::from_secs(5);

pub type OutputReply = Result<OutputChunk, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputChunk {
    /// Whole frames; see [`crate::output`].
    pub frames: OsText,
    /// Bytes between the offset asked for and these frames, which the size cap has removed.
    pub dropped: u64,
    pub next_offset: u64,
    /// Nothing more will ever follow.
    pub complete: bool,
}
