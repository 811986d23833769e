//! The stages of one task in the shim: user lookup, cgroup, prolog, sandbox, image, command, epilog and exit record.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use neap_spec::environment::SYSTEM_PATH;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::Fault;
use neap_spec::units::format_size;
use nix::unistd::geteuid;
use serde::Deserialize;

use super::exec::enter::ExecSpec;
use super::signals::Signals;
use super::start_orders::StartOrders;
use super::stop_message::StopMessage;
use super::supervisor::Supervisor;
use super::{environment, gpu_limit, image};
use crate::isolation::device_filter::has_uvm_module;
use crate::isolation::private_tmp::TmpFolder;
use crate::isolation::{Account, CgroupPlan, Sandbox, TaskCgroup, Unit, inherited};
use crate::output::Writer;
use crate::scripts;
use crate::store::{Store, TaskRecord, create_private_folder, exit_cause_of, is_disk_full};

/// A task, with what the shim needs to run it.
#[derive(Clone, Copy)]
pub struct ShimTask<'a> {
    pub store: &'a Store,
    pub record: &'a TaskRecord,
    pub control: &'a File,
    pub signals: &'a Signals,
    /// `None` if the shim confines nothing.
    pub unit: Option<&'a Unit>,
    /// Tells the launcher that the command has started.
    pub announce_start: &'a dyn Fn(),
    pub stop_message: StopMessage,
}

/// What a confined task leaves to be removed.
#[derive(Default)]
pub struct Remains {
    cgroup: Option<Arc<TaskCgroup>>,
    tmp: Option<TmpFolder>,
    /// Part of a sandbox may be left, which only the end of the shim's unit removes.
    is_half_built: bool,
}

impl Remains {
    /// Returns whether all is gone. It calls `before_slow_work` unless that takes no time.
    pub fn remove(self, before_slow_work: impl FnOnce()) -> bool {
        if let Some(folder) = self.tmp {
            folder.remove(before_slow_work);
        }
        !self.is_half_built && self.cgroup.is_none_or(|cgroup| cgroup.remove().is_ok())
    }
}

impl ShimTask<'_> {
    /// Runs the task to its end, and writes the exit record without syncing it.
    pub fn run_to_exit(self) -> Result<Remains> {
        let (Self { store, record, .. }, mut remains) = (self, Remains::default());
        let (exit, alarm) = match self.set_up(&mut remains) {
            Ok(account) => self.run_with_scripts(account, &mut remains)?,
            Err(exit) => (exit, None),
        };
        // Some filesystems need free space even to overwrite. Wait for it, rather than lose an exit code.
        while let Err(error) = store.write_exit(&record.journal, record.assignment.task, exit.clone(), alarm.clone()) {
            if !is_disk_full(&error) || exit.code.is_none() {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(remains)
    }

    fn set_up(self, remains: &mut Remains) -> Result<Option<Account>, Exit> {
        let (store, record, task) = (self.store, self.record, self.record.assignment.task);
        create_private_folder(&store.output(&record.journal, task)).map_err(cannot_start)?;
        // Look the user up first: an unknown user would make the prolog fail, and drain the node.
        let account = record.user.as_ref().map(|user| user.account()).transpose()?;
        if account.is_some() && geteuid().is_root() {
            inherited::reset().map_err(cannot_start)?;
        }
        match self.unit.map(|unit| self.create_cgroup(unit)) {
            Some(created) => {
                remains.is_half_built = created.is_err();
                remains.cgroup = Some(created.map_err(cannot_start)?.into());
            }
            None => account.iter().try_for_each(|account| store.write_uid(task, account.uid)).map_err(cannot_start)?,
        }
        Ok(account)
    }

    fn create_cgroup(self, unit: &Unit) -> io::Result<TaskCgroup> {
        // CUDA loads this module on first use, which is too late for the filter to learn its number.
        if !self.record.assignment.gpus.is_empty() && Path::new("/sys/module/nvidia").exists() && !has_uvm_module() {
            let _ = Command::new("modprobe").arg("nvidia_uvm").env("PATH", SYSTEM_PATH).status();
        }
        unit.cgroups.create(&CgroupPlan::deserialize(&self.record.launcher_state)?, &self.record.all_cpus())
    }

    /// Runs the prolog, command and epilog. The epilog runs even if the prolog failed, since that may have done half
    /// its work.
    fn run_with_scripts(self, account: Option<Account>, remains: &mut Remains) -> Result<(Exit, Option<Fault>)> {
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
        let cgroup = remains.cgroup.clone();
        let run_script = |kind, path: &Option<PathBuf>, variables: &[_]| {
            let (what, path) = (format!("the {kind} of job {}", assignment.job), path.as_ref()?);
            let run = || scripts::run(&what, path, variables, scripts.limit).err();
            let visited = cgroup.as_ref().map_or_else(|| Ok(run()), |cgroup| cgroup.visit(run));
            visited.unwrap_or_else(|error| Some(Fault::now(format!("{what} could not be started: {error}"))))
        };
        if let Some(cgroup) = cgroup.as_ref().filter(|_| record.driver_limits_memory)
            && let Err(error) = cgroup.visit(|| gpu_limit::apply(record))
        {
            return Ok((cannot_start(error), None));
        }
        let prolog_failure = run_script("prolog", &scripts.prolog, &variables);
        let exit = match &prolog_failure {
            Some(fault) => Exit::without_code(ExitCause::NodeFault, fault.reason.clone()),
            None => match cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.limit_memory()) {
                Ok(()) => self.run_in_sandbox(account, remains)?,
                Err(error) => cannot_start(error),
            },
        };
        cgroup.iter().filter(|_| scripts.epilog.is_some()).for_each(|cgroup| cgroup.lift_memory_limit());
        variables.extend(exit.code.map(|code| ("NEAP_EXIT_CODE", code.to_string())));
        Ok((exit, prolog_failure.or(run_script("epilog", &scripts.epilog, &variables))))
    }

    fn run_in_sandbox(self, account: Option<Account>, remains: &mut Remains) -> Result<Exit> {
        let (Self { store, record, unit, .. }, mut program) = (self, self.record.program.clone());
        account.iter().for_each(|account| environment::set_user_variables(&mut program, account));
        let build = |(unit, account)| Sandbox::build(unit, store, record, &program, account);
        let sandbox = match unit.zip(account.as_ref()).map(build).transpose() {
            Ok(sandbox) => sandbox.unwrap_or_default(),
            Err(exit) => {
                remains.is_half_built = true;
                return Ok(exit);
            }
        };
        let (namespaces, cgroup) = (sandbox.namespaces(), remains.cgroup.clone());
        let (cpus, has_reserved_memory) = (record.all_cpus(), record.assignment.memory > 0);
        let spec = ExecSpec { account, cpus, has_reserved_memory, namespaces, cgroup, ..ExecSpec::of(program) };
        let mut exit = self.run_command(spec)?;
        remains.tmp = sandbox.close();
        if exit.is_own_failure() && remains.cgroup.as_ref().is_some_and(|cgroup| cgroup.has_run_out_of_memory()) {
            exit.out_of_memory = true;
            exit.message = Some(match record.assignment.memory {
                0 => "it ran out of memory, and had reserved none; ask for what it needs with --memory".to_owned(),
                limit => {
                    format!("it ran out of memory, with a limit of {}; ask for more with --memory", format_size(limit))
                }
            });
        }
        Ok(exit)
    }

    fn run_command(self, mut spec: ExecSpec) -> Result<Exit> {
        let Self { store, record, .. } = self;
        let (folder, mut orders) = (store.output(&record.journal, record.assignment.task), StartOrders::new(self));
        let mut log = Writer::new(folder, store.reserve(), record.output_cap, record.program.is_attached);
        let build = |options| image::build(self, options, &mut spec, &mut orders, &mut log);
        let (_container, image) = match record.program.options.image_options().map(build).transpose() {
            Ok(built) => built.unzip(),
            Err(exit) => return Ok(Exit { lost_output: log.finish(), ..exit }),
        };
        Supervisor::start(self, spec, image, orders, log)
            .map_or_else(Ok, |supervisor| supervisor.supervise(store, record))
    }
}

pub fn cannot_start(error: io::Error) -> Exit {
    Exit::without_code(exit_cause_of(&error), format!("the shim cannot start it: {error}"))
}
