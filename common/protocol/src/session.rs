//! A session: a command inside a running task, whose input and output a client relays.
//!
//! Each action passes through the coordinator and the agent to the shim, which holds all of the session's state.
//! Actions are safe to repeat, so the coordinator or the agent may restart during a session.

use neap_spec::exit::Exit;
use neap_spec::ids::TaskId;
use neap_spec::program::Window;
use neap_spec::text::OsText;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::output::Stream;

/// The session of a job that was submitted with a terminal, or with standard input.
pub const MAIN: &str = "main";
pub const MAX_INPUT_LENGTH: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[schemars(rename = "Step")]
pub enum Action {
    /// Starts a command. With a `window` it gets a terminal, and `term` as its `TERM`.
    Open {
        command: Vec<OsText>,
        window: Option<Window>,
        term: Option<String>,
    },
    /// Sends input. `offset` is the number of bytes sent before, and `is_last` closes the input.
    Write {
        offset: u64,
        bytes: OsText,
        is_last: bool,
    },
    Resize(Window),
    /// Reads output. `offset` is the number of pieces read before. If there is none, the reply waits a few seconds.
    Read {
        offset: u64,
    },
    /// Hangs up on the command.
    Close,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// The number of input bytes accepted so far. The rest must be written again.
    pub written: u64,
    pub output: Vec<Piece>,
    /// How the command ended, once all its output has been read.
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Piece {
    pub stream: Stream,
    pub bytes: OsText,
}

/// An action, as the coordinator sends it to an agent and the agent to the shim.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub format: u32,
    pub journal: String,
    pub task: TaskId,
    pub session: String,
    #[serde(rename = "step")]
    pub action: Action,
}

pub type Reply = Result<Progress, String>;
