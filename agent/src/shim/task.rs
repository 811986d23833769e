//! One task, from its account and its prolog to its exit record.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::Fault;
use neap_spec::units::format_size;

use super::exec::enter::Entry;
use super::exec::streams::Input;
use super::signals::Signals;
use super::supervisor::Running;
use crate::isolation::{Account, Enclosure, LiftedLimit, OomCounter};
use crate::scripts;
use crate::store::{Store, TaskRecord, cause_of, create_private_folder, is_disk_full};
use crate::tasks::environment;

/// A task that is in a shim's charge.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub store: &'a Store,
    pub record: &'a TaskRecord,
    pub control: &'a File,
    pub signals: &'a Signals,
    /// Tells whoever started the shim that the command has started.
    pub announce_start: &'a dyn Fn(),
}

impl Charge<'_> {
    /// The exit record is then written, and not yet synced.
    pub fn see_through(self) -> Result<()> {
        let Self { store, record, .. } = self;
        let (exit, alarm) = match self.set_up() {
            Ok(account) => self.between_scripts(account)?,
            Err(exit) => (exit, None),
        };
        // Some filesystems need new room even to overwrite. An exit code is worth waiting for it.
        while let Err(error) = store.write_exit(&record.journal, record.assignment.task, exit.clone(), alarm.clone()) {
            if !is_disk_full(&error) || exit.code.is_none() {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(())
    }

    fn set_up(self) -> Result<Option<Account>, Exit> {
        let (store, record, task) = (self.store, self.record, self.record.assignment.task);
        create_private_folder(&store.output(&record.journal, task)).map_err(cannot_start)?;
        // Before the prolog, which would otherwise fail on a user who is unknown here, and drain the node.
        let account = record.user.as_ref().map(|user| user.account()).transpose()?;
        account.iter().try_for_each(|account| store.write_uid(task, account.uid)).map_err(cannot_start)?;
        Ok(account)
    }

    /// The epilog follows even a prolog that failed, since that may have done half of its work.
    fn between_scripts(self, account: Option<Account>) -> Result<(Exit, Option<Fault>)> {
        let record = self.record;
        let TaskRecord { assignment, scripts, .. } = record;
        let mut variables = vec![
            ("NEAP_NODE", scripts.node.clone()),
            ("NEAP_JOB_ID", assignment.job.to_string()),
            ("NEAP_ATTEMPT", assignment.attempt.to_string()),
            ("NEAP_USER", assignment.user.to_string()),
            ("NEAP_UID", account.as_ref().map_or(nix::unistd::getuid().as_raw(), |account| account.uid).to_string()),
            ("NEAP_GPU_UUIDS", assignment.gpus.join(",")),
        ];
        let run_script = |kind, path: &Option<PathBuf>, variables: &[_]| {
            scripts::run(&format!("the {kind} of job {}", assignment.job), path.as_ref()?, variables, scripts.limit)
                .err()
        };
        // Or a job could drain the node, by asking for too little memory for a script, or by leaving it full.
        let make_room =
            |script: &Option<PathBuf>| script.as_ref().and(record.unit.as_ref()).and_then(|_| LiftedLimit::lift());
        let lifted = make_room(&scripts.prolog);
        let prolog_failure = run_script("prolog", &scripts.prolog, &variables);
        let exit = match &prolog_failure {
            Some(fault) => Exit::without_code(ExitCause::NodeFault, fault.reason.clone()),
            None => match lifted.map_or(Ok(()), LiftedLimit::restore) {
                Ok(()) => self.run_command(account)?,
                Err(error) => cannot_start(error),
            },
        };
        make_room(&scripts.epilog);
        variables.extend(exit.code.map(|code| ("NEAP_EXIT_CODE", code.to_string())));
        Ok((exit, prolog_failure.or(run_script("epilog", &scripts.epilog, &variables))))
    }

    fn run_command(self, account: Option<Account>) -> Result<Exit> {
        let Self { store, record, .. } = self;
        let (mut program, memory) = (record.program.clone(), record.assignment.memory);
        account.iter().for_each(|account| environment::personalise(&mut program, account));
        let enclosure = match account.as_ref().map(|account| Enclosure::build(store, record, &program, account)) {
            Some(Err(exit)) => return Ok(exit),
            Some(Ok(enclosure)) => enclosure,
            None => Enclosure::default(),
        };
        let namespaces = enclosure.namespaces();
        let entry = Entry {
            program,
            account,
            cpus: record.all_cpus(),
            has_reserved_memory: memory > 0,
            input: Input::None,
            namespaces,
        };
        let oom_counter = record.unit.as_ref().and_then(|_| OomCounter::find());
        let mut exit = match Running::start(self, entry) {
            Ok(running) => running.supervise(store, record)?,
            Err(exit) => return Ok(exit),
        };
        if exit.is_own_failure() && oom_counter.is_some_and(|counter| counter.has_killed()) {
            exit.message = Some(match memory {
                0 => "it ran out of memory, and had reserved none; ask for what it needs with --memory".to_owned(),
                _ => {
                    format!("it ran out of memory, with a limit of {}; ask for more with --memory", format_size(memory))
                }
            });
        }
        Ok(exit)
    }
}

pub fn cannot_start(error: io::Error) -> Exit {
    Exit::without_code(cause_of(&error), format!("the shim cannot start it: {error}"))
}
