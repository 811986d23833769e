//! How a task ends, and why it is stopped.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::hardware::HostUse;
use crate::is_default;
use crate::units::format_size;

/// How a task ended. It is recorded only once every process of the task is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Exit {
    pub cause: ExitCause,
    /// The command's exit code, or 128 plus the signal that killed it. `None` if it is not known to have run.
    pub code: Option<i32>,
    pub message: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_output: LostOutput,
    /// The signal that killed the command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// The command failed, and the kernel had killed one of the task's processes for lack of memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub out_of_memory: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used: Option<HostUse>,
}

impl Exit {
    pub fn new(cause: ExitCause, code: Option<i32>) -> Self {
        let lost_output = LostOutput::default();
        Self { cause, code, message: None, lost_output, signal: None, out_of_memory: false, used: None }
    }

    pub fn with_code(cause: ExitCause, code: i32) -> Self {
        Self::new(cause, Some(code))
    }

    pub fn without_code(cause: ExitCause, message: impl Into<String>) -> Self {
        Self { message: Some(message.into()), ..Self::new(cause, None) }
    }

    pub fn is_success(&self) -> bool {
        self.cause == ExitCause::Exited && self.code == Some(0)
    }

    /// Whether the command failed by itself, rather than being stopped, lost, or refused a start.
    pub fn is_own_failure(&self) -> bool {
        self.cause == ExitCause::Exited && !self.is_success()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ExitCause {
    /// It ended by itself.
    Exited,
    /// The coordinator stopped it.
    Stopped,
    TimeLimit,
    /// The command could not be started.
    LaunchFailed,
    /// The node would not start it, or could not keep it: no fault of the job, which is placed again.
    Returned,
    /// The node failed to start it, and would have failed any job. It is placed again.
    NodeFault,
    /// Its node fell silent, and the coordinator gave it up. It may still run.
    NodeLost,
    /// It vanished without an exit record.
    #[serde(other)]
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopReason {
    Preempted,
    Shrunk,
    Cancelled,
    Paused,
    TimeLimit,
    /// Someone asked for it to be queued again.
    Requeued,
    /// It was given up while its node was silent.
    WrittenOff,
    /// A GPU of the job has been taken out of service.
    GpuFailed,
    /// Another task of the job was lost with its node.
    NodeFailed,
    /// Another task of the job ended, or could not be placed.
    #[serde(other)]
    Sibling,
}

impl StopReason {
    /// Whether the job is healthy and will run again, so that a checkpoint is worth waiting for.
    pub fn leaves_time_to_save(self) -> bool {
        matches!(self, Self::Preempted | Self::Paused)
    }
}

/// Bytes of a task's output that its node does not have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LostOutput {
    /// Dropped from the middle, to stay within `output_cap`.
    pub over_cap: u64,
    /// Dropped or never written, because the disk was full or failing.
    pub disk_full: u64,
}

crate::shared_default!(LostOutput);

impl std::ops::AddAssign for LostOutput {
    fn add_assign(&mut self, more: Self) {
        self.over_cap = self.over_cap.saturating_add(more.over_cap);
        self.disk_full = self.disk_full.saturating_add(more.disk_full);
    }
}

impl fmt::Display for LostOutput {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = format_size(self.over_cap.saturating_add(self.disk_full));
        let cause = match self.disk_full {
            0 => "it was over the node's output_cap; --output has no cap",
            _ => "the node's disk was full or failing",
        };
        write!(formatter, "{size} of its output was not kept, since {cause}")
    }
}
