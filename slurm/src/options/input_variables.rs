//! The environment variables that stand for options.

use std::ffi::OsString;

use super::Command;
use crate::getopt::{Flag, Given, Takes};

/// The variables that all three commands read, each after its own prefix, and their options.
#[rustfmt::skip]
const SHARED: [(&str, &str); 33] = [
    ("ACCOUNT", "account"), ("ACCTG_FREQ", "acctg-freq"), ("BURST_BUFFER", "bb"), ("CLUSTERS", "clusters"),
    ("CONSTRAINT", "constraint"), ("CORE_SPEC", "core-spec"), ("CPUS_PER_GPU", "cpus-per-gpu"),
    ("DELAY_BOOT", "delay-boot"), ("EXCLUSIVE", "exclusive"), ("GPU_BIND", "gpu-bind"), ("GPU_FREQ", "gpu-freq"),
    ("GPUS", "gpus"), ("GPUS_PER_NODE", "gpus-per-node"), ("GPUS_PER_TASK", "gpus-per-task"), ("GRES", "gres"),
    ("GRES_FLAGS", "gres-flags"), ("HINT", "hint"), ("MEM_BIND", "mem-bind"), ("MEM_PER_CPU", "mem-per-cpu"),
    ("MEM_PER_GPU", "mem-per-gpu"), ("MEM_PER_NODE", "mem"), ("NETWORK", "network"), ("NO_KILL", "no-kill"),
    ("OVERCOMMIT", "overcommit"), ("PARTITION", "partition"), ("PROFILE", "profile"), ("QOS", "qos"),
    ("RESERVATION", "reservation"), ("SIGNAL", "signal"), ("TIMELIMIT", "time"), ("TRES_BIND", "tres-bind"),
    ("TRES_PER_TASK", "tres-per-task"), ("WCKEY", "wckey"),
];

#[rustfmt::skip]
const SBATCH: &[(&str, &str)] = &[
    ("SBATCH_ARRAY_INX", "array"), ("SBATCH_BATCH", "batch"), ("SBATCH_CONTAINER", "container"),
    ("SBATCH_DISTRIBUTION", "distribution"), ("SBATCH_ERROR", "error"), ("SBATCH_EXPORT", "export"),
    ("SBATCH_GET_USER_ENV", "get-user-env"), ("SBATCH_IGNORE_PBS", "ignore-pbs"), ("SBATCH_INPUT", "input"),
    ("SBATCH_JOB_NAME", "job-name"), ("SBATCH_NO_REQUEUE", "no-requeue"), ("SBATCH_OPEN_MODE", "open-mode"),
    ("SBATCH_OUTPUT", "output"), ("SBATCH_REQUEUE", "requeue"), ("SBATCH_RUNTIME", "runtime"), ("SBATCH_WAIT", "wait"),
];

#[rustfmt::skip]
const SALLOC: &[(&str, &str)] = &[
    ("SALLOC_BELL", "bell"), ("SALLOC_CONTAINER", "container"), ("SALLOC_IMMEDIATE", "immediate"),
    ("SALLOC_KILL_CMD", "kill-command"), ("SALLOC_NO_BELL", "no-bell"), ("SALLOC_RUNTIME", "runtime"),
];

/// Of two variables for one option, the later wins.
#[rustfmt::skip]
const SRUN: &[(&str, &str)] = &[
    ("SLURM_BCAST", "bcast"), ("SLURM_CPU_BIND", "cpu-bind"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"), ("SLURM_DEPENDENCY", "dependency"),
    ("SLURM_DISABLE_STATUS", "disable-status"), ("SLURM_DISTRIBUTION", "distribution"), ("SLURM_EPILOG", "epilog"),
    ("SLURM_EXACT", "exact"), ("SLURM_EXPORT_ENV", "export"), ("SRUN_EXPORT_ENV", "export"),
    ("SLURM_IMMEDIATE", "immediate"), ("SLURM_JOBID", "jobid"), ("SLURM_JOB_ID", "jobid"), ("SLURM_JOB_NAME", "job-name"),
    ("SLURM_NNODES", "nodes"), ("SLURM_JOB_NUM_NODES", "nodes"), ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"),
    ("SLURM_LABELIO", "label"), ("SLURM_MPI_TYPE", "mpi"), ("SLURM_NPROCS", "ntasks"), ("SLURM_NTASKS", "ntasks"),
    ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"), ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_OPEN_MODE", "open-mode"), ("SLURM_OVERLAP", "overlap"), ("SLURM_PROLOG", "prolog"),
    ("SLURM_REMOTE_CWD", "chdir"), ("SLURM_WORKING_DIR", "chdir"), ("SLURM_STEP_GRES", "gres"),
    ("SLURM_TASK_EPILOG", "task-epilog"), ("SLURM_TASK_PROLOG", "task-prolog"), ("SLURM_UNBUFFEREDIO", "unbuffered"),
    ("SLURM_WAIT", "wait"), ("SLURM_WHOLE", "whole"), ("SLURM_STDERRMODE", "error"), ("SRUN_ERROR", "error"),
    ("SLURM_STDINMODE", "input"), ("SRUN_INPUT", "input"), ("SLURM_STDOUTMODE", "output"), ("SRUN_OUTPUT", "output"),
    ("SRUN_CONTAINER", "container"), ("SRUN_RUNTIME", "runtime"),
];

/// Returns the options that the environment gives, each with its variable's name.
pub fn read(command: Command, flags: &[Flag], lookup: impl Fn(&str) -> Option<OsString>) -> Vec<(String, Given)> {
    let (prefix, own) = match command {
        Command::Sbatch => ("SBATCH", SBATCH),
        Command::Salloc => ("SALLOC", SALLOC),
        Command::Srun => ("SLURM", SRUN),
    };
    let shared = SHARED.iter().map(|&(ending, option)| (format!("{prefix}_{ending}"), option));
    let all = shared.chain(own.iter().map(|&(variable, option)| (variable.to_owned(), option)));
    all.filter_map(|(variable, name)| {
        let value = lookup(&variable)?;
        let value = match flags.iter().find(|flag| flag.name == name)?.takes {
            Takes::Nothing => is_on(&value.to_string_lossy()).then_some(None)?,
            Takes::OptionalValue => Some(value).filter(|value| !value.is_empty()),
            Takes::Value => Some(Some(value).filter(|value| !value.is_empty())?),
        };
        Some((variable, Given { name, value }))
    })
    .collect()
}

fn is_on(value: &str) -> bool {
    value.is_empty() || value.eq_ignore_ascii_case("yes") || value.parse::<i64>().is_ok_and(|number| number != 0)
}
