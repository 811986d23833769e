//! What a task runs: its command, environment and streams.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::environment::Choices;
use crate::is_default;
use crate::lazy_box::LazyBox;
use crate::request::TaskOptions;
use crate::text::OsText;
use crate::warning::Warning;

pub const DEFAULT_HANG_UP_AFTER: Duration = Duration::from_secs(60);

/// A job's variables. They are most of a job's size, so jobs with equal ones share a copy.
pub type Environment = Arc<Vec<(OsText, OsText)>>;

/// Rarely used fields are boxed, since a million jobs may wait, each with a program of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// It is empty if the image's own is to run.
    pub command: Vec<OsText>,
    /// `None` leaves the choice to the agent.
    pub directory: Option<OsText>,
    /// `None` asks for a `PATH`, the account's `HOME` and the like.
    pub environment: Option<Environment>,
    /// `None` leaves the choice to the agent.
    pub umask: Option<u32>,
    /// A copy of the script that `command` names, which is run instead of the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<OsText>,
    #[serde(flatten)]
    pub options: LazyBox<TaskOptions>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<Box<Terminal>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<Box<Warning>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub chosen: LazyBox<Choices>,
    /// The job has finished, and its inherited variables have been deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_forgotten: bool,
    /// Its submitter reads the output as it comes, so none may be dropped before that reader has had it. This
    /// needs no capability: a 3afa9a4 agent drops only output over its cap, and `neap run` reports the gap.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_attached: bool,
    /// Set if the submitter writes rank 0's standard input, through the session `main`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdin: Option<Box<AttachedInput>>,
}

crate::shared_default!(TaskOptions);
crate::shared_default!(Choices);

crate::words!(
    /// The nodes of a job on which its command runs. The others are kept for its steps.
    RunOn { Each = "each", First = "first", None = "none" }
);

crate::words!(
    /// The processes of a job that get a signal: those that handle it, the job's own command, the commands of its
    /// steps, or all of them.
    SignalTarget { Handlers = "handlers", Command = "command", Steps = "steps", All = "all" }
);

impl Program {
    /// In bytes. It leaves room for a whole program in one NATS message.
    pub const MAX_SIZE: usize = 512 << 10;
    /// The most variables in `--env`. Applying them takes quadratic time.
    pub const MAX_CHOSEN: usize = 1000;

    pub fn run_on(&self) -> RunOn {
        self.options.run_on.unwrap_or(RunOn::Each)
    }

    /// Whether the task with this rank runs the command. Otherwise it only keeps its node for steps.
    pub fn runs_on_rank(&self, rank: u32) -> bool {
        self.run_on() == RunOn::Each || self.run_on() == RunOn::First && rank == 0
    }

    pub fn without_inherited(&self) -> Self {
        let environment = self.environment.as_ref().map(|all| Arc::new(self.chosen.without_inherited(all)));
        Self { has_forgotten: self.has_forgotten || environment != self.environment, environment, ..self.clone() }
    }

    pub fn variables(&self) -> impl Iterator<Item = &(OsText, OsText)> {
        self.environment.iter().flat_map(|variables| variables.iter())
    }

    pub fn variable(&self, name: &str) -> Option<&OsText> {
        self.variables().find(|(each, _)| each.0 == name.as_bytes()).map(|(_, value)| value)
    }

    pub fn texts(&self) -> impl Iterator<Item = &OsText> {
        let variables = self.variables().flat_map(|(name, value)| [name, value]);
        let TaskOptions { output, error, input, .. } = &*self.options;
        let others = [&self.directory, &self.script, output, error, input].into_iter().flatten();
        self.command.iter().chain(others).chain(variables).chain(&self.chosen.set).chain(&self.chosen.kept)
    }

    /// An upper bound on the encoded size.
    pub fn size(&self) -> usize {
        let TaskOptions { image, mount, image_workdir, .. } = &*self.options;
        let of_image = image.iter().chain(mount).chain(image_workdir).map(String::len);
        256 + self.texts().map(|text| text.0.len()).chain(of_image).map(|length| length + 6).sum::<usize>()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

/// The terminal of a job that was submitted with `--pty`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    pub window: Window,
    /// The job is stopped once its client has been silent for this long.
    pub hang_up_after: Duration,
}

/// The standard input of a job whose submitter writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttachedInput {
    /// The job is stopped once its client has been silent for this long. Without it, the input stays open for ever,
    /// since a command would take a closed input for the whole.
    pub hang_up_after: Option<Duration>,
}
