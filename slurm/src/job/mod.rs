//! What a job that came from Slurm's commands, or from a script for Slurm, finds on its node.
//!
//! The binary hands [`install`], [`adapt`] and [`stop_message`] to the agent, which knows nothing of Slurm.

pub mod open_mpi;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use neap_protocol::wire::{Assignment, Role};
use neap_spec::environment::{self, SYSTEM_PATH, Variables};
use neap_spec::exit::StopReason;
use neap_spec::program::{Program, RunOn};
use neap_spec::text::OsText;
use neap_spec::units::Time;

use crate::variables::{self, Allocation, SUBMIT_DIRECTORY};

/// bash reads the file in `BASH_ENV` before a script, and after a login's profiles.
const BASH_START: &str = "start.bash";
/// Where that file finds the commands, and the file that `BASH_ENV` named before.
pub const COMMANDS_VARIABLE: &str = "NEAP_SLURM_COMMANDS";
const EARLIER_BASH_START: &str = "NEAP_SLURM_BASH_ENV";
/// Makes that file load the variables of a login.
const LOGIN_VARIABLE: &str = "NEAP_SLURM_LOGIN";

/// Turns off Open MPI's support for Slurm. Where a script runs on each node, each `mpirun` would take all the nodes.
const NOT_FOR_MPI: [&str; 4] = ["OMPI_MCA_ras", "OMPI_MCA_plm", "PRTE_MCA_ras", "PRTE_MCA_plm"];
const NOT_SLURM: &str = "^slurm";

/// Fills the folder that jobs have on their `PATH`.
pub fn install(binary: &Path, folder: &Path) -> Result<()> {
    crate::link::link(binary, folder)?;
    let start = include_str!("start.bash");
    // The agent must be able to restart on a full disk.
    if fs::read(folder.join(BASH_START)).is_ok_and(|found| found == start.as_bytes()) {
        return Ok(());
    }
    // A job may be reading the file.
    let draft = folder.join(format!(".{BASH_START}.{}", std::process::id()));
    fs::write(&draft, start)?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
    Ok(fs::rename(draft, folder.join(BASH_START))?)
}

/// Gives a task Slurm's variables and commands, if it expects them. `program` already has neap's own variables.
pub fn adapt(program: &mut Program, assignment: &Assignment, folder: &Path) {
    let (Role::Rank { rank, .. }, Some(outline), Some(script)) =
        (&assignment.role, &assignment.outline, &program.script)
    else {
        return;
    };
    // Scripts that were sent to the API, or stored by release 3afa9a4, have not been through this crate.
    let is_prepared = program.chosen.set.contains(&SUBMIT_DIRECTORY.into());
    if !is_prepared && !crate::script::mentions_slurm(&script.lossy()) {
        return;
    }
    let chosen = |name: &str| program.variable(name).filter(|_| program.chosen.set.contains(&name.into()));
    let stated = |name: &str| chosen(name)?.lossy().parse().ok();
    let allocation = Allocation {
        job: assignment.job,
        element: assignment.element,
        name: assignment.name.as_deref().unwrap_or_default(),
        user: &assignment.user,
        attempt: assignment.attempt,
        outline,
        // With `--overcommit`, the scheduler does not hear of the tasks.
        tasks: outline.processes.or(stated("SLURM_NTASKS")).or_else(|| {
            stated("SLURM_NTASKS_PER_NODE").map(|each: u32| each.saturating_mul(outline.nodes.len() as u32))
        }),
        cores_per_task: stated("SLURM_CPUS_PER_TASK"),
    };
    let mut own = allocation.variables();
    own.extend(of_task(program, assignment, *rank));
    let mut defaults = vec![(SUBMIT_DIRECTORY, program.directory.clone().unwrap_or_default())];
    if program.run_on() == RunOn::Each {
        // A count of tasks makes Lightning wait for `srun` to start them, where it would start them itself.
        let reads_count = ["SLURM_NTASKS", "SLURM_NPROCS"].iter().any(|name| script.lossy().contains(name));
        own.retain(|(name, _)| reads_count || !["SLURM_NTASKS", "SLURM_NPROCS"].contains(name));
        let tasks = allocation.tasks.unwrap_or(1).div_ceil(outline.nodes.len().max(1) as u32).max(1);
        defaults.push(("SLURM_CPUS_PER_TASK", (assignment.cores / tasks).max(1).to_string().as_str().into()));
        defaults.extend(NOT_FOR_MPI.map(|name| (name, NOT_SLURM.into())));
    } else {
        own.push(("ENVIRONMENT", "BATCH".to_owned()));
        defaults.push(("TMPDIR", "/tmp".into()));
        let for_mpi = open_mpi::variables(folder, |name| program.variable(name).is_some());
        defaults.extend(for_mpi.into_iter().map(|(name, value)| (name, value.into())));
    }
    let wants_login = chosen("SLURM_GET_USER_ENV").is_some();
    defaults.retain(|(name, _)| program.variable(name).is_none());
    let variables = Arc::make_mut(program.environment.get_or_insert_default());
    let own = own.into_iter().map(|(name, value)| (name, value.as_str().into()));
    own.chain(defaults).for_each(|(name, value)| environment::set(variables, name.into(), value));
    if is_prepared {
        offer_commands(variables, folder);
        variables.extend(wants_login.then(|| (LOGIN_VARIABLE.into(), "1".into())));
    }
}

/// The line that Slurm leaves in the error file of a batch job that it stops. People and tools search for it.
pub fn stop_message(program: &Program, reason: Option<StopReason>) -> Option<String> {
    program.variable(COMMANDS_VARIABLE).filter(|_| program.run_on() == RunOn::First)?;
    let (job, node) = (program.variable("SLURM_JOB_ID")?.lossy(), program.variable("SLURMD_NODENAME")?.lossy());
    let cause = match reason {
        Some(StopReason::TimeLimit) => " DUE TO TIME LIMIT",
        Some(StopReason::Preempted) => " DUE TO PREEMPTION",
        Some(StopReason::Requeued | StopReason::Paused) => " DUE TO JOB REQUEUE",
        Some(StopReason::GpuFailed | StopReason::NodeFailed) => " DUE TO NODE FAILURE",
        _ => "",
    };
    let now = crate::units::format_date(Time::now());
    Some(format!("slurmstepd: error: *** JOB {job} ON {node} CANCELLED AT {now}{cause} ***"))
}

/// The variables that only a script on a node has.
fn of_task(program: &Program, assignment: &Assignment, rank: u32) -> Vec<(&'static str, String)> {
    let own = |name| program.variable(name).map(OsText::lossy).unwrap_or_default().into_owned();
    let now = Duration::from_millis(Time::now().0);
    let mut variables = vec![
        ("SLURMD_NODENAME", own("NEAP_NODE")),
        ("SLURM_TOPOLOGY_ADDR", own("NEAP_NODE")),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", "node".to_owned()),
        ("SLURM_NODEID", rank.to_string()),
        ("SLURM_PROCID", rank.to_string()),
        ("SLURM_GTIDS", rank.to_string()),
        ("SLURM_LOCALID", "0".to_owned()),
        ("SLURM_PRIO_PROCESS", "0".to_owned()),
        ("SLURM_CPUS_ON_NODE", assignment.cores.to_string()),
        ("SLURM_JOB_START_TIME", now.as_secs().to_string()),
    ];
    variables.extend(
        assignment.time_limit.map(|limit| ("SLURM_JOB_END_TIME", now.saturating_add(limit).as_secs().to_string())),
    );
    if !assignment.gpus.is_empty() {
        variables.push(("SLURM_GPUS_ON_NODE", assignment.gpus.len().to_string()));
        variables.push(("SLURM_JOB_GPUS", own("CUDA_VISIBLE_DEVICES")));
    }
    variables
}

/// Puts the folder first on `PATH`, and has bash keep it there.
fn offer_commands(variables: &mut Variables, folder: &Path) {
    withdraw_commands(variables);
    let folder = OsText::from(folder.as_os_str().to_owned());
    let path = environment::value_of(variables, &"PATH".into()).cloned().unwrap_or_else(|| SYSTEM_PATH.into());
    environment::set(variables, "PATH".into(), OsText([&folder.0[..], b":", &path.0].concat()));
    if let Some(earlier) = environment::value_of(variables, &"BASH_ENV".into()).cloned() {
        environment::set(variables, EARLIER_BASH_START.into(), earlier);
    }
    // bash expands the value as if it were between double quotes.
    let escaped = folder.0.iter().flat_map(|&byte| b"$`\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]));
    environment::set(variables, "BASH_ENV".into(), OsText(escaped.chain(format!("/{BASH_START}").bytes()).collect()));
    environment::set(variables, COMMANDS_VARIABLE.into(), folder);
}

/// Undoes [`offer_commands`], since the folder may be missing on the node of a job that this one submits.
fn withdraw_commands(variables: &mut Variables) {
    let mut take = |name: &str| {
        let at = variables.iter().position(|(each, _)| each.0 == name.as_bytes())?;
        Some(variables.remove(at).1)
    };
    let Some(folder) = take(COMMANDS_VARIABLE) else { return };
    let (earlier, start, path) = (take(EARLIER_BASH_START), take("BASH_ENV"), take("PATH"));
    take(LOGIN_VARIABLE);
    let start = start.and_then(|start| if start.0.ends_with(BASH_START.as_bytes()) { earlier } else { Some(start) });
    variables.extend(start.map(|start| ("BASH_ENV".into(), start)));
    variables.extend(path.map(|path| {
        let others = path.0.split(|&byte| byte == b':').filter(|&entry| entry != folder.0);
        ("PATH".into(), OsText(others.collect::<Vec<_>>().join(&b':')))
    }));
}

/// Removes from a caller's variables those that describe the job that it runs in, which a new job must not inherit.
pub fn leave(variables: &mut Variables) {
    if variables.iter().any(|(name, _)| name.0 == b"NEAP_JOB_ID" || name.0 == b"SLURM_JOB_ID") {
        withdraw_commands(variables);
        variables.retain(|(name, value)| {
            let name = name.lossy();
            let is_for_mpi = NOT_FOR_MPI.contains(&&*name) && value.0 == NOT_SLURM.as_bytes();
            !(variables::describes_a_job(&name) || is_for_mpi || open_mpi::is_remote_shell(&name, &value.0))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_passes_on_what_it_was_given_and_nothing_of_its_own() {
        let pairs =
            |pairs: &[(&str, &str)]| Vec::from_iter(pairs.iter().map(|&(name, value)| (name.into(), value.into())));
        let given: Variables = pairs(&[("SLURM_MPI_TYPE", "pmi2"), ("BASH_ENV", "/modules"), ("PATH", "/bin")]);
        let mut variables = given.clone();
        offer_commands(&mut variables, Path::new("/a$b"));
        assert_eq!(environment::value_of(&variables, &"BASH_ENV".into()).unwrap().lossy(), "/a\\$b/start.bash");
        variables.extend(pairs(&[("SLURM_JOB_ID", "1"), ("SLURM_MEM_PER_CPU", "1"), ("OMPI_MCA_ras", NOT_SLURM)]));
        leave(&mut variables);
        assert_eq!(variables, given);
    }
}
