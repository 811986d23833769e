//! The shim: one small process for each task, which outlives the agent.
//!
//! It starts the command, stores its output, runs the timers for grace, time limit and lease, serves sessions and
//! steps, and adopts every orphan below it. It writes the exit record only when no descendant is left. It keeps the agent's
//! account, so a job that runs as its own user can neither signal nor trace it. Only a replica's tunnel uses an async
//! runtime.

pub(crate) mod agent_socket;
pub(crate) mod control;
mod credential;
pub(crate) mod environment;
pub(crate) mod exec;
mod gpu_limit;
mod idle;
mod image;
pub(crate) mod lease;
mod process_tree;
mod sessions;
mod signals;
mod start_orders;
mod steps;
mod stop_message;
mod supervisor;
mod task;
mod time_limit;
pub(crate) mod tunnel;
mod warning;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use agent_socket::ShimMessage;
use anyhow::Result;
pub(crate) use exec::output_pipe;
use exec::{enter, fork};
use neap_service::supervision;
use neap_spec::capability::Capabilities;
use neap_spec::ids::TaskId;
use neap_spec::program::Program;
use neap_spec::text::OsText;
pub(crate) use process_tree::OUTLIVED_SIGKILL;
use signals::Signals;
pub use stop_message::StopMessage;
use task::ShimTask;

use crate::isolation::self_test;
use crate::store::Store;

/// The job options that the shim carries out, whichever launcher starts it. Subtract any that depends on the launcher.
pub(crate) const CAPABILITIES: Capabilities = Capabilities::all();
/// The delay before an exit record is synced. By then the journal nearly always has the exit, and the record is gone.
const SYNC_EXIT_AFTER: Duration = Duration::from_millis(50);

/// The environment variable that makes `neap shim` run a helper stage instead, and its values.
pub(crate) struct Stage;

impl Stage {
    pub const VARIABLE: &str = "NEAP_SHIM_STAGE";
    pub const ENTER: &str = "enter";
    pub const SELF_TEST: &str = "trial";
    pub const IDLE: &str = "idle";
    pub const STEP: &str = "step";
    pub const IMAGE: &str = "image";
    pub const GPU_LIMIT: &str = "gpu-limit";
    pub const SSH: &str = "ssh";
    pub const SSH_IN_IMAGE: &str = "ssh-in-image";

    /// The program that runs a stage as the job's user, with these variables.
    pub fn program(stage: &str, mut variables: Vec<(OsText, OsText)>) -> Program {
        variables.push((Self::VARIABLE.into(), stage.into()));
        Program {
            // The last word, in place of the state folder, only tells the stages apart in `ps`.
            command: vec!["/proc/self/exe".into(), "shim".into(), stage.into()],
            directory: Some("/".into()),
            environment: Some(variables.into()),
            ..Program::default()
        }
    }
}

/// Runs `neap shim`: for the one `task`, or else for each task that the agent sends to standard input.
pub fn run(state_dir: PathBuf, task: Option<TaskId>, stop_message: StopMessage) -> Result<()> {
    let store = Store::at(state_dir);
    match (std::env::var(Stage::VARIABLE).as_deref(), task) {
        (Ok(Stage::ENTER), _) => enter::run(None),
        (Ok(Stage::SELF_TEST), _) => Ok(self_test::run(&store)?),
        (Ok(Stage::IDLE), _) => idle::run(),
        (Ok(Stage::STEP), _) => crate::step::run(),
        (Ok(Stage::IMAGE), _) => crate::image::builder::run(),
        (Ok(Stage::GPU_LIMIT), _) => gpu_limit::run(),
        (Ok(stage @ (Stage::SSH | Stage::SSH_IN_IMAGE)), _) => crate::sshd::run(stage == Stage::SSH_IN_IMAGE),
        (_, Some(task)) => run_one_task(&store, task, stop_message),
        (_, None) => serve_tasks(&store, stop_message),
    }
}

fn run_one_task(store: &Store, task: TaskId, stop_message: StopMessage) -> Result<()> {
    let record = &store.read_task(task)?;
    // An agent that gives up on the task removes the FIFO first, so a shim that starts too late fails here.
    let control = &control::open(&store.control(task))?;
    ShimTask { store, record, control, signals: &become_a_shim()?, announce_start: &supervision::ready, stop_message }
        .run_to_exit()?;
    Ok(store.sync_exit(task)?)
}

/// Runs tasks one after another, as the agent sends them.
fn serve_tasks(store: &Store, stop_message: StopMessage) -> Result<()> {
    nix::unistd::setsid()?;
    let (socket, signals) = (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), &become_a_shim()?);
    let mut next = agent_socket::receive_task(&socket);
    while let Some((task, control)) = next.take() {
        let record = &store.read_task(task)?;
        let announce_start = &|| ShimMessage::Started.send(&socket);
        ShimTask { store, record, control: &control, signals, announce_start, stop_message }.run_to_exit()?;
        // A shim that has switched user is never reused, so nothing can leak from one user to the next.
        if record.user.is_some() || !fork::is_only_thread() || process_tree::has_children() {
            return Ok(store.sync_exit(task)?);
        }
        drop(control);
        ShimMessage::Idle.send(&socket);
        next = wait_for_task(&socket, signals, || store.sync_exit(task))?;
    }
    Ok(())
}

/// Waits for the next task. Returns `None` if the shim should exit.
fn wait_for_task(
    socket: &UnixStream,
    signals: &Signals,
    sync_last_exit: impl Fn() -> io::Result<()>,
) -> io::Result<Option<(TaskId, File)>> {
    let mut sync_at = Some(Instant::now() + SYNC_EXIT_AFTER);
    let next = loop {
        if signals.wait([socket.as_fd()], sync_at)? {
            break agent_socket::receive_task(socket);
        } else if signals.take() {
            break None;
        } else if sync_at.take_if(|at| Instant::now() >= *at).is_some() {
            sync_last_exit()?;
        }
    };
    if next.is_none() {
        sync_last_exit()?;
    }
    Ok(next)
}

fn become_a_shim() -> io::Result<Signals> {
    nix::sys::prctl::set_child_subreaper(true)?;
    nix::sys::prctl::set_name(c"neap-shim")?;
    Signals::listen()
}
