//! What a node has.

use serde::{Deserialize, Serialize};

/// The scheduler keeps a node's GPUs in one 64-bit set.
pub const MOST_GPUS_PER_NODE: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    /// Where tasks on other nodes reach this one.
    pub address: String,
    pub cores: u32,
    pub memory: u64,
    /// `None` while the driver does not answer: the GPUs are then unknown, not gone.
    pub gpus: Option<Vec<Gpu>>,
    pub simulated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    /// The position in PCI order, which may change between boots.
    pub index: u32,
    pub model: String,
    pub memory: Option<u64>,
    pub condition: GpuCondition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuCondition {
    Usable,
    /// Held by a compute process that neap did not put there.
    Foreign,
    /// Fallen off the bus.
    Lost,
    /// Its last task has a process that SIGKILL does not end.
    Stuck,
    /// The driver did not answer for it.
    #[serde(other)]
    Unknown,
}

/// What changes on a GPU from moment to moment. It is shown, but never stored or scheduled on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuActivity {
    pub memory_used: Option<u64>,
    /// Per cent.
    pub utilisation: Option<u32>,
    pub processes: Vec<GpuProcess>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub program: Option<String>,
    pub memory_used: Option<u64>,
    pub owner: ProcessOwner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProcessOwner {
    /// The task that was given this GPU.
    Task,
    /// A program that the agent is configured to overlook.
    Ignored,
    #[serde(other)]
    Foreign,
}
