//! The shim: a small process that runs one task at a time, and outlives the agent.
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
mod named_unit;
mod process_tree;
mod reaping;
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

use crate::isolation::{Cpus, Unit, self_test};
use crate::store::Store;

/// The job options that the shim carries out, whichever launcher starts it. Subtract any that depends on the launcher.
pub(crate) const CAPABILITIES: Capabilities = Capabilities::all();
/// The delay before an exit record is synced. By then the journal nearly always has the exit, and the record is gone.
const SYNC_EXIT_AFTER: Duration = Duration::from_millis(50);
/// How long systemd waits, beyond the grace and the scripts, before it kills a shim that it has asked to stop.
const STOP_MARGIN: Duration = Duration::from_secs(15);

pub(crate) fn time_to_stop(grace: Duration, script_limit: Duration) -> Duration {
    grace.saturating_add(script_limit.saturating_mul(2)).saturating_add(STOP_MARGIN)
}

/// The environment variable that makes `neap shim` run a helper stage instead, and its values.
pub(crate) struct Stage;

impl Stage {
    pub const VARIABLE: &str = "NEAP_SHIM_STAGE";
    pub const ENTER: &str = "enter";
    pub const SELF_TEST: &str = "trial";
    pub const UNIT: &str = "unit";
    pub const UNIT_WITH_FIREWALL: &str = "unit-with-firewall";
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

/// Runs `neap shim`: a stage, the unit that has the name of `task`, or else each task that the agent sends to standard input.
pub fn run(state_dir: PathBuf, task: Option<TaskId>, stop_message: StopMessage) -> Result<()> {
    let store = Store::at(state_dir);
    match (std::env::var(Stage::VARIABLE).as_deref(), task) {
        (Ok(Stage::ENTER), _) => enter::run(None),
        (Ok(Stage::SELF_TEST), _) => self_test::run(&store),
        (Ok(stage @ (Stage::UNIT | Stage::UNIT_WITH_FIREWALL)), _) => serve_in_unit(&store, stage, stop_message),
        (Ok(Stage::IDLE), _) => idle::run(),
        (Ok(Stage::STEP), _) => crate::step::run(),
        (Ok(Stage::IMAGE), _) => crate::image::builder::run(),
        (Ok(Stage::GPU_LIMIT), _) => gpu_limit::run(),
        (Ok(stage @ (Stage::SSH | Stage::SSH_IN_IMAGE)), _) => crate::sshd::run(stage == Stage::SSH_IN_IMAGE),
        (_, Some(task)) => named_unit::run(&store, task),
        (_, None) => {
            nix::unistd::setsid()?;
            let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
            serve_tasks(&store, &socket, &become_a_shim()?, None, stop_message)
        }
    }
}

fn serve_in_unit(store: &Store, stage: &str, stop_message: StopMessage) -> Result<()> {
    let (signals, unit) = (become_a_shim()?, Unit::enter()?);
    if stage == Stage::UNIT_WITH_FIREWALL {
        // A failure recurs when a task needs the firewall, and is reported then.
        let _ = unit.firewall();
    }
    let socket = store.shims_socket().and_then(|(_folder, path)| UnixStream::connect(path))?;
    supervision::ready();
    serve_tasks(store, &socket, &signals, Some(&unit), stop_message)
}

/// Runs tasks one after another, as the agent sends them, for as long as each leaves nothing behind.
fn serve_tasks(
    store: &Store,
    socket: &UnixStream,
    signals: &Signals,
    unit: Option<&Unit>,
    stop_message: StopMessage,
) -> Result<()> {
    let all_cpus = Cpus::of_this_process();
    let mut next = wait_for_task(socket, signals, || Ok(()))?;
    while let Some((task, control)) = next.take() {
        let record = &store.read_task(task)?;
        let announce_start = &|| ShimMessage::Started.send(socket);
        let remains =
            ShimTask { store, record, control: &control, signals, unit, announce_start, stop_message }.run_to_exit()?;
        // The agent now reports the exit, and so the GPUs need not wait for the rest.
        drop(control);
        let is_clean =
            fork::is_only_thread() && !process_tree::has_children() && remains.remove(|| drop(store.sync_exit(task)));
        if !is_clean || signals.must_exit() || all_cpus.pin_this_process().is_err() {
            return Ok(store.sync_exit(task)?);
        }
        ShimMessage::Idle.send(socket);
        next = wait_for_task(socket, signals, || store.sync_exit(task))?;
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
