//! What a node has.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::capability::Capabilities;
use crate::ids::TaskId;
use crate::units::Time;

/// The scheduler keeps a node's GPUs and MIG instances in one 64-bit set.
pub const MAX_GPUS_PER_NODE: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    /// Where tasks on other nodes reach this one.
    pub address: String,
    pub cores: u32,
    pub memory: u64,
    /// `None` while the driver does not answer: the GPUs are then unknown, not gone.
    pub gpus: Option<Vec<Gpu>>,
    /// The MIG instances. They are listed apart, or a coordinator of release 3afa9a4 would take them for whole GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<Gpu>,
    pub simulated: bool,
    /// The latest failure of a prolog, epilog or health script. Each new one drains the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alarm: Option<Fault>,
    /// The kinds of isolation that the node cannot enforce, among `users`, `GPUs`, `cores`, `memory`, `ports` and `tmp`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unenforced: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// The job options that the node's agent supports. Release 3afa9a4 reports none.
    #[serde(default, skip_serializing_if = "Capabilities::is_empty")]
    pub capabilities: Capabilities,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    /// The position in PCI order, which may change between boots. MIG instances are numbered after the GPUs.
    pub index: u32,
    pub model: String,
    pub memory: Option<u64>,
    pub condition: GpuCondition,
    /// The latest fault. The agent keeps reporting it, and the journal knows whether an administrator has cleared it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
    /// Why the GPU is [`GpuCondition::Unready`], with the remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    /// The distance to each GPU of the node, by index: 0 over NVLink, then more for each step up the PCIe tree.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub distances: Vec<u8>,
    /// Set if this is a MIG instance. Its model is then its parent's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Instance>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    /// Such as `1g.10gb`.
    pub profile: String,
    /// The UUID of the GPU that it is a part of.
    pub parent: String,
    /// Its part of that GPU's memory.
    pub size: Amount,
}

/// What a job may choose a GPU by.
#[derive(Clone, Copy)]
pub struct GpuType<'a> {
    pub model: &'a str,
    pub memory: Option<u64>,
    /// A MIG instance's profile and size.
    pub instance: Option<(&'a str, Amount)>,
}

impl Gpu {
    /// The distance across sockets, or when it is unknown.
    pub const FARTHEST: u8 = 6;

    pub fn gpu_type(&self) -> GpuType<'_> {
        let instance = self.instance.as_ref().map(|instance| (&*instance.profile, instance.size));
        GpuType { model: &self.model, memory: self.memory, instance }
    }

    pub fn distance_to(&self, other: &Self) -> u8 {
        self.distances.get(other.index as usize).copied().unwrap_or(Self::FARTHEST)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub reason: String,
    /// The time by the node's clock. It serves only to tell one fault from the next.
    pub at: Time,
}

impl Fault {
    pub const LOST: &str = "it has fallen off the bus";

    pub fn now(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), at: Time::now() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuCondition {
    #[default]
    Usable,
    /// Held by a compute process that neap did not put there.
    Foreign,
    /// Fallen off the bus.
    Lost,
    /// Its last task has a process that SIGKILL does not end.
    Stuck,
    /// Its last task is gone, but that task's memory has not been freed.
    Dirty,
    /// Split into MIG instances, which are handed out in its place.
    Mig,
    /// The driver says that a new task would fail on it. Only the driver clears this; an undrain does not.
    Unready,
    /// The driver did not answer for it.
    #[serde(other)]
    Unknown,
}

/// What changes on a GPU from moment to moment. Only sums of it are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GpuActivity {
    pub memory_used: Option<u64>,
    /// Per cent.
    pub utilisation: Option<u32>,
    pub processes: Vec<GpuProcess>,
}

/// What a task's processes use of their host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostUse {
    /// The processor time so far, in milliseconds.
    pub core_ms: u64,
    /// In bytes, or 0 if it is not known. In an exit, it is the most that any one process had.
    pub memory: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GpuProcess {
    pub pid: u32,
    pub program: Option<String>,
    pub memory_used: Option<u64>,
    pub owner: ProcessOwner,
    /// The task that it belongs to, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ProcessOwner {
    /// The task that was given this GPU.
    Task,
    /// A program that the agent is configured to overlook.
    Ignored,
    #[serde(other)]
    Foreign,
}
