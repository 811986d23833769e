//! The messages between a step's client and the step daemon on one node. `neap_service::frames` carries them.

use neap_spec::program::Window;
use neap_spec::text::OsText;
use serde::{Deserialize, Serialize};

use crate::output::Stream;

/// From the client to the daemon. The first is `Start`. If the connection ends, the daemon stops the processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    Start(Box<Launch>),
    /// Bytes for each process with [`Input::Client`]. No more may be sent until [`Event::InputTaken`].
    Input(OsText),
    EndOfInput,
    /// A signal, by name, for the processes. `SIGINT`, `SIGKILL`, `SIGSTOP` and `SIGCONT` reach their descendants too.
    Signal(String),
    /// SIGTERM, and SIGKILL after the job's grace. However often it is ordered, SIGTERM is sent only once.
    Stop,
    Resize(Window),
    /// The answer to [`Event::ImageFound`]: the digest that every node is to use.
    PinImage(String),
    /// The answer to an [`Event::Mpi`].
    Mpi {
        connection: u32,
        bytes: OsText,
    },
}

/// From the daemon to the client.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    Output {
        rank: u32,
        stream: Stream,
        bytes: OsText,
    },
    Exited(ProcessExit),
    InputTaken,
    /// The digest that this node has found for the step's own image.
    ImageFound(String),
    /// What a process's MPI library sent on one of its connections. No bytes mean that it has closed.
    Mpi {
        connection: u32,
        bytes: OsText,
    },
    /// Every process is gone, and all of the output has been sent.
    Done,
}

/// The processes to start on one node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    /// `None` leaves the processes in the user's home.
    pub directory: Option<OsText>,
    pub umask: Option<u32>,
    /// The variables of every process. The node then sets its own `NEAP_` variables, and those that choose the GPUs.
    pub environment: Vec<(OsText, OsText)>,
    /// The names of those variables that win over an image's.
    pub chosen: Vec<OsText>,
    /// The client's soft limits, to which the processes' are raised if the node allows it.
    pub limits: Vec<(ResourceLimit, u64)>,
    /// Whether the processes' files are emptied first. They are always opened for appending, as several may share one.
    pub truncates: bool,
    /// Whether the processes' MPI libraries are led to the client.
    pub relays_mpi: bool,
    /// The name of a variable in which each process finds its own id.
    pub pid_variable: Option<OsText>,
    pub processes: Vec<Process>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// The process's number in the whole step.
    pub rank: u32,
    pub command: Vec<OsText>,
    /// Variables that override all others.
    pub variables: Vec<(OsText, OsText)>,
    /// The GPUs that it sees, as positions among the step's on this node. `None` is all of those.
    pub gpus: Option<Vec<u32>>,
    pub input: Input,
    /// A file on the node, in place of the client's standard output. Standard error goes there too, without `error`.
    pub output: Option<OsText>,
    pub error: Option<OsText>,
    /// Gives it a terminal of this size, whose input is the client's.
    pub terminal: Option<Window>,
    /// Makes only its standard output a terminal, so that it does not hold its lines back.
    pub is_unbuffered: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Input {
    #[default]
    None,
    Client,
    /// A file on the node.
    File(OsText),
}

/// The limits that scripts raise with `ulimit` before they start a step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ResourceLimit {
    Stack,
    OpenFiles,
    LockedMemory,
    CoreFile,
    Processes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessExit {
    pub rank: u32,
    /// The exit code, or 128 plus `signal`.
    pub code: i32,
    pub signal: Option<i32>,
    /// Why the command could not be started.
    pub problem: Option<String>,
}
