//! The shim: one small process for each task, with no async runtime. It outlives the agent.
//!
//! It starts the command, keeps its output, owns the timers for grace, time limit and lease, keeps sessions, and adopts every orphan
//! below it. It writes the exit record only when no descendant is left. It keeps the agent's account, so a job that
//! runs as its own user can neither signal nor trace it.

mod clock;
mod enter;
mod running;
mod script;
mod session;
mod sessions;
mod spawn;
mod streams;
mod tree;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use enter::Entry;
use neap_common::hardware::Fault;
use neap_common::ids::TaskId;
use neap_common::job::{Exit, ExitCause};
use neap_common::units::format_size;
use running::{Running, Signals};
pub(crate) use spawn::output_pipe;
use streams::Input;
pub(crate) use tree::OUTLIVED_SIGKILL;

use crate::isolation::{self, Account, LiftedLimit, OomCounter};
use crate::store::{Store, TaskRecord, create_private_folder};
use crate::{control, environment, scripts};

/// The other parts that `neap shim` plays, as a variable in its environment names them.
pub(crate) struct Stage;

impl Stage {
    pub const VARIABLE: &str = "NEAP_SHIM_STAGE";
    pub const ENTER: &str = "enter";
    pub const TRIAL: &str = "trial";
}

pub fn run(state_dir: PathBuf, task: TaskId) -> Result<()> {
    let store = Store::at(state_dir);
    match std::env::var(Stage::VARIABLE).as_deref() {
        Ok(Stage::ENTER) => enter::run(),
        Ok(Stage::TRIAL) => Ok(isolation::look_around(&store)?),
        _ => see_through(&store, &store.read_task(task)?),
    }
}

/// As a plain process, it has the control FIFO as standard input, and one byte on standard output tells the agent
/// that the command has started. In a unit, it opens the FIFO and tells systemd.
fn see_through(store: &Store, record: &TaskRecord) -> Result<()> {
    let task = record.assignment.task;
    let control = match record.unit {
        // An agent that gives the task up removes the FIFO first, so a shim that comes too late ends here.
        Some(_) => control::open(&store.control(task))?,
        None => File::from(io::stdin().as_fd().try_clone_to_owned()?),
    };
    let (exit, alarm) = match set_up(store, record) {
        Ok((signals, account)) => between_scripts(store, record, &control, signals, account)?,
        Err(exit) => (exit, None),
    };
    // Some filesystems need new room even to overwrite. An exit code is worth waiting for it.
    while let Err(error) = store.write_exit(&record.journal, task, exit.clone(), alarm.clone()) {
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        if !is_full || exit.cause == ExitCause::NodeFault {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

fn set_up(store: &Store, record: &TaskRecord) -> Result<(Signals, Option<Account>), Exit> {
    let task = record.assignment.task;
    let take_charge = || -> io::Result<_> {
        create_private_folder(&store.output(&record.journal, task))?;
        // systemd has done this for a unit.
        if record.unit.is_none() {
            nix::unistd::setsid()?;
        }
        nix::sys::prctl::set_child_subreaper(true)?;
        nix::sys::prctl::set_name(c"neap-shim")?;
        Signals::listen()
    };
    let signals = take_charge().map_err(cannot_start)?;
    // Before the prolog, which would otherwise fail on a user who is unknown here, and drain the node.
    let account = record.user.as_ref().map(|user| user.account()).transpose()?;
    account.iter().try_for_each(|account| store.write_uid(task, account.uid)).map_err(cannot_start)?;
    Ok((signals, account))
}

fn cannot_start(error: io::Error) -> Exit {
    Exit::without_code(ExitCause::NodeFault, format!("the shim cannot start it: {error}"))
}

/// The epilog follows even a prolog that failed, since that may have done half of its work.
fn between_scripts(
    store: &Store,
    record: &TaskRecord,
    control: &File,
    signals: Signals,
    account: Option<Account>,
) -> Result<(Exit, Option<Fault>)> {
    let TaskRecord { assignment, scripts, .. } = record;
    let mut variables = vec![
        ("NEAP_NODE", scripts.node.clone()),
        ("NEAP_JOB_ID", assignment.job.to_string()),
        ("NEAP_ATTEMPT", assignment.attempt.to_string()),
        ("NEAP_USER", assignment.user.as_deref().unwrap_or_default().to_owned()),
        ("NEAP_UID", account.as_ref().map_or(nix::unistd::getuid().as_raw(), |account| account.uid).to_string()),
        ("NEAP_GPU_UUIDS", assignment.gpus.join(",")),
    ];
    let run_script = |kind, path: &Option<PathBuf>, variables: &[_]| {
        scripts::run(&format!("the {kind} of job {}", assignment.job), path.as_ref()?, variables, scripts.limit).err()
    };
    // Or a job could drain the node, by asking for too little memory for a script, or by leaving it full.
    let make_room =
        |script: &Option<PathBuf>| script.as_ref().and(record.unit.as_ref()).and_then(|_| LiftedLimit::lift());
    let lifted = make_room(&scripts.prolog);
    let prolog_failure = run_script("prolog", &scripts.prolog, &variables);
    let exit = match &prolog_failure {
        Some(fault) => Exit::without_code(ExitCause::NodeFault, fault.reason.clone()),
        None => match lifted.map_or(Ok(()), LiftedLimit::restore) {
            Ok(()) => run_command(store, record, control, signals, account)?,
            Err(error) => cannot_start(error),
        },
    };
    make_room(&scripts.epilog);
    variables.extend(exit.code.map(|code| ("NEAP_EXIT_CODE", code.to_string())));
    Ok((exit, prolog_failure.or(run_script("epilog", &scripts.epilog, &variables))))
}

fn run_command(
    store: &Store,
    record: &TaskRecord,
    control: &File,
    signals: Signals,
    account: Option<Account>,
) -> Result<Exit> {
    let (mut program, memory) = (record.program.clone(), record.assignment.memory);
    account.iter().for_each(|account| environment::personalise(&mut program, account));
    let entry =
        Entry { program, account, cpus: record.cpus.clone(), has_reserved_memory: memory > 0, input: Input::None };
    let oom_counter = record.unit.as_ref().and_then(|_| OomCounter::find());
    let mut exit = match Running::start(store, record, control, signals, entry) {
        Ok(running) => running.supervise(store, record)?,
        Err(exit) => return Ok(exit),
    };
    if exit.is_own_failure() && oom_counter.is_some_and(|counter| counter.has_killed()) {
        exit.message = Some(match memory {
            0 => "it ran out of memory, and had reserved none; ask for what it needs with --memory".to_owned(),
            _ => format!("it ran out of memory, with a limit of {}; ask for more with --memory", format_size(memory)),
        });
    }
    Ok(exit)
}
