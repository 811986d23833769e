//! The client of a step: it asks the coordinator for room, and then drives the step's daemon on each node.

mod driver;
mod output;
mod pmi;

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use neap_protocol::api::{StepEnd, StepGrant, StepNode, StepReply, StepRequest};
use neap_protocol::step::stream::{Launch, ProcessExit};
use neap_service::host::host_and_port;
use neap_service::soft_limits;
use neap_service::tunnel::Identity;
use neap_service::tunnel::pinned::{self, ClientStream};
use neap_spec::environment::CallerEnvironment;
use neap_spec::ids::JobId;
pub use output::Files;
pub use pmi::MpiFailure;
use tokio::time::timeout;

use crate::console::InputReader;
use crate::{Client, Method, caller, job_path, parse};

/// What a job's command gets for `torchrun`. Each node of a step gets its own, or none.
pub const FOR_TORCHRUN: [&str; 6] =
    ["NODE_RANK", "PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE", "PET_MASTER_ADDR", "PET_MASTER_PORT"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a step's exit code waits for the coordinator. The script that started the step goes on without it.
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);

/// A step that has its room, and has not started its processes yet.
pub struct Step<'a> {
    client: &'a Client,
    identity: Identity,
    job: JobId,
    pub id: u32,
    /// One for each share of the request, in the same order.
    pub nodes: Vec<StepNode>,
    grace: Duration,
}

pub struct RunOptions<'a> {
    pub files: Files,
    /// It is read only if a process takes the client's input.
    pub input: InputReader,
    /// Returns the start of each of a process's lines.
    pub label: Option<Box<dyn Fn(u32) -> String + Send>>,
    /// Whether lines are held back until they are whole, where several processes could mix theirs.
    pub keeps_lines_whole: bool,
    /// Stop the other processes once one has failed.
    pub stops_on_failure: bool,
    /// Stop the other processes this long after the first has exited.
    pub wait_after_first_exit: Option<Duration>,
    pub time_limit: Option<Duration>,
    pub mpi: Mpi,
    /// Returns what to write to standard error about a process's end. It follows that process's output.
    pub describe_exit: DescribeExit<'a>,
}

/// Whether the processes of an MPI program become one world.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mpi {
    /// A single process is left to be a world of its own.
    #[default]
    AmongSeveral,
    Always,
    /// One of several processes that starts MPI fails the step.
    Unwanted,
}

pub type DescribeExit<'a> = Box<dyn FnMut(&ProcessExit, &StepNode) -> Option<String> + 'a>;

impl Default for RunOptions<'_> {
    fn default() -> Self {
        Self {
            files: Files::new(),
            input: InputReader::default(),
            label: None,
            keeps_lines_whole: true,
            stops_on_failure: false,
            wait_after_first_exit: None,
            time_limit: None,
            mpi: Mpi::default(),
            describe_exit: Box::new(|_, _| None),
        }
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// In the order in which they came. A process on a node that was lost has none.
    pub exits: Vec<ProcessExit>,
    /// Why the client stopped the step, if it did.
    pub stopped: Option<StopCause>,
}

#[derive(Debug)]
pub enum StopCause {
    Failure,
    WaitOver,
    TimeLimit,
    Signal(nix::sys::signal::Signal),
    Output(io::Error),
    /// The connection to a node ended early.
    NodeLost(String),
    Mpi(MpiFailure),
}

impl Outcome {
    /// The highest exit code. A step that lost a node or some output has failed, whatever its processes did.
    pub fn end(&self) -> StepEnd {
        let worst = self.exits.iter().max_by_key(|exit| exit.code);
        let has_failed =
            matches!(self.stopped, Some(StopCause::NodeLost(_) | StopCause::Output(_) | StopCause::Mpi(_)));
        let code = worst.map_or(1, |exit| exit.code).max(has_failed.into());
        StepEnd { exit_code: Some(code), signal: worst.and_then(|exit| exit.signal) }
    }

    pub fn exit_code(&self) -> u8 {
        self.end().exit_code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1)
    }
}

/// A launch with no process, and with this process's folder, environment, umask and limits.
pub fn inherited_launch() -> Result<Launch> {
    let CallerEnvironment { environment, directory, umask } = caller::environment();
    ensure!(directory.is_some(), caller::DIRECTORY_GONE);
    Ok(Launch { directory, umask, environment, limits: soft_limits::own(), ..Launch::default() })
}

impl<'a> Step<'a> {
    /// Takes room for a step. Each time that there has been none for a few seconds, or at once if the request is
    /// `immediate`, `keeps_waiting` is asked. Returns `None` if it says no.
    pub async fn start(
        client: &'a Client,
        job: JobId,
        request: StepRequest,
        mut keeps_waiting: impl FnMut() -> bool,
    ) -> Result<Option<Self>> {
        let identity = Identity::generate();
        let mut request = StepRequest { client: identity.fingerprint(), ..request };
        loop {
            let (path, body) = (format!("{}/steps", job_path(job)), serde_json::to_vec(&request)?);
            match parse::<StepReply>(&client.request_through_outages(Method::POST, &path, body).await?)?.step {
                Some(StepGrant { id, nodes, grace_ms }) => {
                    return Ok(Some(Self { client, identity, job, id, nodes, grace: Duration::from_millis(grace_ms) }));
                }
                None if keeps_waiting() => request.immediate = false,
                None => return Ok(None),
            }
        }
    }

    /// Runs one launch on each node, to the end. Meanwhile this process's signals go to the step: SIGTERM and SIGHUP stop
    /// it, a second SIGINT kills it, and the others are passed on.
    pub async fn run(self, launches: Vec<Launch>, options: RunOptions<'_>) -> Result<Outcome> {
        ensure!(launches.len() == self.nodes.len(), "a step needs one launch for each of its nodes");
        let outcome = match try_join_all(self.nodes.iter().map(|node| self.connect(node))).await {
            Ok(connections) => driver::drive(&self.nodes, connections, launches, options, self.grace).await,
            Err(error) => Err(error),
        };
        self.report(outcome.as_ref().map(Outcome::end).unwrap_or_default()).await;
        outcome
    }

    /// Frees the room of a step that will not run. A daemon exits when its client hangs up.
    pub async fn give_up(self) {
        drop(try_join_all(self.nodes.iter().map(|node| self.connect(node))).await);
        self.report(StepEnd { exit_code: Some(1), signal: None }).await;
    }

    async fn report(&self, end: StepEnd) {
        let path = format!("{}/steps/{}/end", job_path(self.job), self.id);
        let body = serde_json::to_vec(&end).expect("the API's types are JSON");
        // The step's record is closed anyway, by the job's next step or by its end.
        let _ = timeout(REPORT_TIMEOUT, self.client.request_through_outages(Method::POST, &path, body)).await;
    }

    async fn connect(&self, StepNode { node, address, port, key, .. }: &StepNode) -> Result<ClientStream> {
        let connected = timeout(CONNECT_TIMEOUT, pinned::connect(&self.identity, (address, *port), *key)).await;
        connected.map_err(io::Error::from).flatten().with_context(|| {
            let address = host_and_port(address, *port);
            format!("cannot reach {node} at {address}; start the step from a host that can reach any port of the nodes")
        })
    }
}
