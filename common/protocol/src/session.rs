//! A session: a command inside a running task, whose input and output a client carries.
//!
//! The client's steps pass through the coordinator and the agent to the shim, which alone keeps the session. Each step
//! is safe to repeat, so either of the two may restart meanwhile.

use neap_spec::exit::Exit;
use neap_spec::ids::TaskId;
use neap_spec::program::Window;
use neap_spec::text::OsText;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::output::Stream;

/// The session of a job that was submitted with a terminal.
pub const MAIN: &str = "main";
pub const LONGEST_INPUT: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Step {
    /// Starts a command. With a `window` it gets a terminal, and `term` as its `TERM`.
    Open {
        command: Vec<OsText>,
        window: Option<Window>,
        term: Option<String>,
    },
    /// Input, after `offset` earlier bytes of it. `is_last` closes it.
    Write {
        offset: u64,
        bytes: OsText,
        is_last: bool,
    },
    Resize(Window),
    /// Output, after `offset` earlier pieces of it. The reply waits a few seconds for some.
    Read {
        offset: u64,
    },
    /// Hangs up on the command.
    Close,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// The bytes of input taken so far. What was not taken is to be written again.
    pub written: u64,
    pub output: Vec<Piece>,
    /// Given once all the output has been read.
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Piece {
    pub stream: Stream,
    pub bytes: OsText,
}

/// From the coordinator to an agent, and on to the shim.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub format: u32,
    pub journal: String,
    pub task: TaskId,
    pub session: String,
    pub step: Step,
}

pub type Reply = Result<Progress, String>;
