//! The words for states, tiers and history, which the API and the stored formats share.

use serde::{Deserialize, Serialize};

use crate::text::suggest;

/// An enum whose variants are words, the same in JSON and on the screen.
#[macro_export]
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
        pub enum $name {
            $(#[serde(rename = $word)] $variant),*
        }

        impl $name {
            pub const ALL: [Self; [$($word),*].len()] = [$(Self::$variant),*];

            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(self.word())
            }
        }
    };
}

words!(JobState {
    Held = "held",
    Queued = "queued",
    Starting = "starting",
    Running = "running",
    Stopping = "stopping",
    Paused = "paused",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});

impl JobState {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

impl std::str::FromStr for JobState {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().find(|state| state.word().eq_ignore_ascii_case(text.trim()));
        let words: Vec<&str> = Self::ALL.iter().map(|state| state.word()).collect();
        found.copied().ok_or_else(|| format!("{text:?} is not a state; {}", suggest(text, &words)))
    }
}

words!(
    /// A task's class of service, which decides what may preempt it. A round places the tiers in this order.
    Tier { Guaranteed = "guaranteed", Minimum = "minimum", Preemptible = "preemptible", Surplus = "surplus" }
);

impl Tier {
    /// Whether nothing may preempt it.
    pub fn is_guaranteed(self) -> bool {
        matches!(self, Self::Guaranteed | Self::Minimum)
    }
}

words!(
    /// Why a job ended. `dependency` means that a job which it waited for ended in the wrong way.
    EndReason {
        Exited = "exited",
        TimeLimit = "time-limit",
        OutOfMemory = "out-of-memory",
        NodeLost = "node-lost",
        LaunchFailed = "launch-failed",
        Cancelled = "cancelled",
        Dependency = "dependency",
    }
);

words!(
    /// How far a job has gone whose GPUs do nothing. A `demoted` job can be preempted, though it is guaranteed.
    IdleStage { Idle = "idle", Warned = "warned", Demoted = "demoted" }
);

words!(RolloutState { Rolling = "rolling", Done = "done", Stopped = "stopped" });

words!(Milestone {
    Submitted = "submitted",
    Released = "released",
    Started = "started",
    Requeued = "requeued",
    Squeezed = "squeezed",
    Changed = "changed",
    Idle = "idle",
    Warned = "warned",
    Demoted = "demoted",
    Working = "working",
    Paused = "paused",
    Resumed = "resumed",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});
