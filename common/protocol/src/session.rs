//! A session: a command inside a running task, or a connection to one of its ports, whose input and output a client relays.
//!
//! Each action passes through the coordinator and the agent to the shim, which holds all of the session's state.
//! Actions are safe to repeat, so the coordinator or the agent may restart during a session.

use std::fmt;
use std::time::Duration;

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
/// The most bytes of a stream that one action carries, in either direction. It is half of a NATS message.
pub const MAX_STREAM_PIECE: usize = 512 << 10;
/// The protocol that a connection is upgraded to, to carry a session's input and output as [`Segment`]s.
pub const STREAM_PROTOCOL: &str = "neap-stream";
/// The coordinator ends a stream whose client or node has been silent for this long.
pub const MAX_SILENCE: Duration = Duration::from_secs(60);
/// The first line of output of an SSH session, before sshd's. Any other line says why there is no sshd.
pub const SSH_READY: &str = "ready";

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
    /// Connects to a TCP port on which the task listens.
    Connect {
        port: u16,
    },
    /// Starts an SSH server for one connection.
    Ssh(SshLogin),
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

/// A key pair in OpenSSH's format, which the server both shows and asks for.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SshLogin {
    pub user: String,
    pub private_key: String,
    pub public_key: String,
}

/// Leaves out the key, so that no log can have it.
impl fmt::Debug for SshLogin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SshLogin").field("user", &self.user).finish_non_exhaustive()
    }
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

/// A message on a session's stream, in either direction.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Segment {
    Bytes(OsText),
    /// There has been nothing to send for some seconds.
    Alive,
    /// No more bytes follow in this direction. A stream that closes without this was cut short.
    End,
    Failed(String),
}

impl Segment {
    /// The most that the encoding adds to the bytes.
    pub const OVERHEAD: usize = 32;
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
