//! The shim: one small process for each task, with no async runtime but for a replica's tunnel. It outlives the agent.
//!
//! It starts the command, keeps its output, owns the timers for grace, time limit and lease, keeps sessions, and adopts every orphan
//! below it. It writes the exit record only when no descendant is left. It keeps the agent's account, so a job that
//! runs as its own user can neither signal nor trace it.

pub(crate) mod agent_socket;
pub(crate) mod control;
mod exec;
pub(crate) mod lease;
mod process_tree;
mod sessions;
mod signals;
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

use agent_socket::Word;
use anyhow::Result;
pub(crate) use exec::output_pipe;
use exec::{enter, fork};
use neap_service::supervision;
use neap_spec::ids::TaskId;
pub(crate) use process_tree::OUTLIVED_SIGKILL;
use signals::Signals;
use task::Charge;

use crate::isolation;
use crate::store::Store;

/// An exit is nearly always in the journal by then, and its record need never reach the disk.
const SYNC_EXIT_AFTER: Duration = Duration::from_millis(50);

/// The other parts that `neap shim` plays, as a variable in its environment names them.
pub(crate) struct Stage;

impl Stage {
    pub const VARIABLE: &str = "NEAP_SHIM_STAGE";
    pub const ENTER: &str = "enter";
    pub const TRIAL: &str = "trial";
}

/// Only a unit's shim has its task as an argument.
pub fn run(state_dir: PathBuf, task: Option<TaskId>) -> Result<()> {
    let store = Store::at(state_dir);
    match (std::env::var(Stage::VARIABLE).as_deref(), task) {
        (Ok(Stage::ENTER), _) => enter::run(None),
        (Ok(Stage::TRIAL), _) => Ok(isolation::look_around(&store)?),
        (_, Some(task)) => run_in_unit(&store, task),
        (_, None) => take_tasks(&store),
    }
}

fn run_in_unit(store: &Store, task: TaskId) -> Result<()> {
    let record = &store.read_task(task)?;
    // An agent that gives the task up removes the FIFO first, so a shim that comes too late ends here.
    let control = &control::open(&store.control(task))?;
    Charge { store, record, control, signals: &become_a_shim()?, announce_start: &supervision::ready }.see_through()?;
    Ok(store.sync_exit(task)?)
}

/// One after another, from the agent on standard input.
fn take_tasks(store: &Store) -> Result<()> {
    nix::unistd::setsid()?;
    let (line, signals) = (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), &become_a_shim()?);
    let mut next = agent_socket::receive_task(&line);
    while let Some((task, control)) = next.take() {
        let record = &store.read_task(task)?;
        Charge { store, record, control: &control, signals, announce_start: &|| Word::Started.say(&line) }
            .see_through()?;
        // One that has acted for a user ends with the task, so that nothing can pass from that user to another.
        if record.user.is_some() || !fork::is_only_thread() || process_tree::has_children() {
            return Ok(store.sync_exit(task)?);
        }
        drop(control);
        Word::Free.say(&line);
        next = wait_for_task(&line, signals, || store.sync_exit(task))?;
    }
    Ok(())
}

/// `None` if it is time to exit.
fn wait_for_task(
    line: &UnixStream,
    signals: &Signals,
    sync_last_exit: impl Fn() -> io::Result<()>,
) -> io::Result<Option<(TaskId, File)>> {
    let mut sync_at = Some(Instant::now() + SYNC_EXIT_AFTER);
    let next = loop {
        if signals.wait([line.as_fd()], sync_at)? {
            break agent_socket::receive_task(line);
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
