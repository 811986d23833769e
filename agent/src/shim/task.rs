//! The stages of one task in the shim: user lookup, prolog, image, command, epilog and exit record.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::{Fault, HostUse};
use neap_spec::units::format_size;

use super::exec::enter::ExecSpec;
use super::signals::Signals;
use super::start_orders::StartOrders;
use super::stop_message::StopMessage;
use super::supervisor::Supervisor;
use super::{environment, gpu_limit, image};
use crate::isolation::{Account, LiftedLimit, OomCounter, Sandbox};
use crate::launcher;
use crate::output::Writer;
use crate::store::{Store, TaskRecord, create_private_folder, exit_cause_of, is_disk_full};
use crate::{processes, scripts};

/// A task, with what the shim needs to run it.
#[derive(Clone, Copy)]
pub struct ShimTask<'a> {
    pub store: &'a Store,
    pub record: &'a TaskRecord,
    pub control: &'a File,
    pub signals: &'a Signals,
    /// Tells the launcher that the command has started.
    pub announce_start: &'a dyn Fn(),
    pub stop_message: StopMessage,
}

impl ShimTask<'_> {
    /// Runs the task to its end, and writes the exit record without syncing it.
    pub fn run_to_exit(self) -> Result<()> {
        let Self { store, record, .. } = self;
        let (exit, alarm) = match self.set_up() {
            Ok(account) => self.run_with_scripts(account)?,
            Err(exit) => (exit, None),
        };
        // Some filesystems need free space even to overwrite. Wait for it, rather than lose an exit code.
        while let Err(error) = store.write_exit(&record.journal, record.assignment.task, exit.clone(), alarm.clone()) {
            if !is_disk_full(&error) || exit.code.is_none() {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(())
    }

    fn has_own_cgroup(self) -> bool {
        launcher::recover(self.store, self.record).is_ok_and(|handle| handle.has_own_cgroup())
    }

    fn set_up(self) -> Result<Option<Account>, Exit> {
        let (store, record, task) = (self.store, self.record, self.record.assignment.task);
        create_private_folder(&store.output(&record.journal, task)).map_err(cannot_start)?;
        // Look the user up first: an unknown user would make the prolog fail, and drain the node.
        let account = record.user.as_ref().map(|user| user.account()).transpose()?;
        account.iter().try_for_each(|account| store.write_uid(task, account.uid)).map_err(cannot_start)?;
        Ok(account)
    }

    /// Runs the prolog, command and epilog. The epilog runs even if the prolog failed, since that may have done half
    /// its work.
    fn run_with_scripts(self, account: Option<Account>) -> Result<(Exit, Option<Fault>)> {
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
        // Otherwise a job could drain the node, by asking for too little memory for a script, or by leaving it full.
        let lift_limit =
            |script: &Option<PathBuf>| (script.is_some() && self.has_own_cgroup()).then(LiftedLimit::lift).flatten();
        if record.driver_limits_memory {
            // NVML needs memory too.
            let lifted = LiftedLimit::lift();
            gpu_limit::apply(record);
            lifted.map_or(Ok(()), LiftedLimit::restore)?;
        }
        let lifted = lift_limit(&scripts.prolog);
        let prolog_failure = run_script("prolog", &scripts.prolog, &variables);
        let exit = match &prolog_failure {
            Some(fault) => Exit::without_code(ExitCause::NodeFault, fault.reason.clone()),
            None => match lifted.map_or(Ok(()), LiftedLimit::restore) {
                Ok(()) => self.run_command(account)?,
                Err(error) => cannot_start(error),
            },
        };
        lift_limit(&scripts.epilog);
        variables.extend(exit.code.map(|code| ("NEAP_EXIT_CODE", code.to_string())));
        Ok((exit, prolog_failure.or(run_script("epilog", &scripts.epilog, &variables))))
    }

    fn run_command(self, account: Option<Account>) -> Result<Exit> {
        let Self { store, record, .. } = self;
        let (mut program, memory) = (record.program.clone(), record.assignment.memory);
        account.iter().for_each(|account| environment::set_user_variables(&mut program, account));
        let sandbox = match account.as_ref().map(|account| Sandbox::build(store, record, &program, account)) {
            Some(Err(exit)) => return Ok(exit),
            Some(Ok(sandbox)) => sandbox,
            None => Sandbox::default(),
        };
        let namespaces = sandbox.namespaces();
        let (cpus, has_reserved_memory) = (record.all_cpus(), memory > 0);
        let mut spec = ExecSpec { account, cpus, has_reserved_memory, namespaces, ..ExecSpec::of(program) };
        let (folder, mut orders) = (store.output(&record.journal, record.assignment.task), StartOrders::new(self));
        let mut log = Writer::new(folder, store.reserve(), record.output_cap, record.program.is_attached);
        let build = |options| image::build(self, options, &mut spec, &mut orders, &mut log);
        let (_container, image) = match record.program.options.image_options().map(build).transpose() {
            Ok(built) => built.unzip(),
            Err(exit) => return Ok(Exit { lost_output: log.finish(), ..exit }),
        };
        let oom_counter = self.has_own_cgroup().then(OomCounter::find).flatten();
        let before = processes::use_of_reaped();
        let mut exit = match Supervisor::start(self, spec, image, orders, log) {
            Ok(supervisor) => supervisor.supervise(store, record)?,
            Err(exit) => return Ok(exit),
        };
        // The peak may be that of an earlier child, such as the last task's.
        let after = processes::use_of_reaped();
        let peak = if after.memory > before.memory { after.memory } else { 0 };
        exit.used = Some(HostUse { core_ms: after.core_ms.saturating_sub(before.core_ms), memory: peak });
        if exit.is_own_failure() && oom_counter.is_some_and(|counter| counter.has_killed()) {
            exit.out_of_memory = true;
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
    Exit::without_code(exit_cause_of(&error), format!("the shim cannot start it: {error}"))
}
