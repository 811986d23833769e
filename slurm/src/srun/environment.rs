//! The variables of a step's tasks: what they inherit, and the `SLURM_*` variables that describe the step.

use std::net::UdpSocket;

use anyhow::Result;
use neap_client::step::{FOR_TORCHRUN, Step};
use neap_protocol::api::{JobDetail, StepNode};
use neap_protocol::step::stream::Launch;
use neap_spec::environment::{self, SYSTEM_PATH, Variables};
use neap_spec::text::OsText;
use nix::unistd::{getgid, getuid};

use super::Origin;
use super::layout::Layout;
use crate::export::Export;
use crate::options::Options;
use crate::{hostlist, job, variables};

pub const TASK_PID: &str = "SLURM_TASK_PID";
/// What a task must not inherit from a script or another step, since this step may not set it.
const NOT_INHERITED: [&str; 2] = ["SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS"];
/// The options that a task finds in its variables, if they were given.
const REPEATED: [(&str, &str); 4] = [
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
    ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
    ("distribution", "SLURM_DISTRIBUTION"),
    ("mpi", "SLURM_MPI_TYPE"),
];

type Named = Vec<(&'static str, String)>;

pub fn set_all(variables: &mut Variables, named: impl IntoIterator<Item = (&'static str, String)>) {
    named.into_iter().for_each(|(name, value)| environment::set(variables, name.into(), OsText(value.into())));
}

/// What `--export` passes on of the caller's variables, with those that describe the job.
pub fn inherited(mut callers: Variables, options: &Options, detail: &JobDetail, origin: Origin) -> Result<Variables> {
    if origin != Origin::Inside {
        job::leave(&mut callers);
        // Outside a job, these are options.
        callers.retain(|(name, _)| !variables::describes_a_job(&name.lossy()));
    }
    callers.retain(|(name, _)| !NOT_INHERITED.iter().chain(&FOR_TORCHRUN).any(|own| name.0 == own.as_bytes()));
    let mut export = Export::parse(options.value("export").unwrap_or_default());
    if export.is_all {
        // Unlike sbatch, srun lets the caller's value win.
        export.settings.retain(|(name, _)| environment::value_of(&callers, name).is_none());
    }
    let commands = environment::value_of(&callers, &job::COMMANDS_VARIABLE.into());
    let path =
        commands.map_or(SYSTEM_PATH.into(), |folder| OsText([&folder.0, &b":"[..], SYSTEM_PATH.as_bytes()].concat()));
    let mut passed = export.apply(callers);
    let mut defaults = vec![("PATH", path), ("TMPDIR", "/tmp".into())];
    if origin == Origin::Own {
        defaults.extend(variables::of_options(options)?.into_iter().map(|(name, value)| (name, value.into())));
    }
    // Tools such as Snakemake remove most of a job's variables before they call srun, and count on getting them back.
    let ids = [("SLURM_JOB_UID", getuid().to_string()), ("SLURM_JOB_GID", getgid().to_string())];
    let of_job = variables::of_job(detail).into_iter().chain(ids).chain([("SLURM_JOB_QOS", variables::QOS.to_owned())]);
    for (name, value) in defaults.into_iter().chain(of_job.map(|(name, value)| (name, OsText(value.into())))) {
        if environment::value_of(&passed, &name.into()).is_none() {
            passed.push((name.into(), value));
        }
    }
    Ok(passed)
}

/// The variables that are the same in every task.
pub fn of_step(options: &Options, detail: &JobDetail, layout: &Layout, step: &Step, launch: &Launch) -> Named {
    let (tasks, nodes) = (layout.tasks.len().to_string(), step.nodes.len().to_string());
    let per_node = variables::repeated(&Vec::from_iter(layout.shares.iter().map(|share| share.processes)));
    let (address, port) = (own_address(detail, &step.nodes).unwrap_or_default(), step.nodes[0].port.to_string());
    let mut named = vec![
        ("SLURM_STEP_ID", step.id.to_string()),
        ("SLURM_STEPID", step.id.to_string()),
        ("SLURM_STEP_NODELIST", hostlist::compress(step.nodes.iter().map(|node| node.node.as_str()))),
        ("SLURM_STEP_NUM_NODES", nodes.clone()),
        ("SLURM_STEP_NUM_TASKS", tasks.clone()),
        ("SLURM_STEP_TASKS_PER_NODE", per_node.clone()),
        ("SLURM_LAUNCH_NODE_IPADDR", address.clone()),
        ("SLURM_SRUN_COMM_HOST", address),
        // srun listens nowhere, and programs take this only as a number that all of the tasks share.
        ("SLURM_SRUN_COMM_PORT", port.clone()),
        ("SLURM_STEP_LAUNCHER_PORT", port),
        ("SLURM_DISTRIBUTION", "block".to_owned()),
        ("SLURM_PRIO_PROCESS", "0".to_owned()),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", "node".to_owned()),
        ("SLURM_UMASK", format!("{:04o}", launch.umask.unwrap_or_default())),
        ("SRUN_DEBUG", if options.has("quiet") { "2" } else { "3" }.to_owned()),
        ("NEAP_STEP", step.id.to_string()),
        ("NEAP_PROCESSES", tasks.clone()),
    ];
    if !options.has("preserve-env") {
        named.extend([("SLURM_NTASKS", tasks.clone()), ("SLURM_NPROCS", tasks), ("SLURM_TASKS_PER_NODE", per_node)]);
        named.push(("SLURM_NNODES", nodes));
    }
    named.extend(REPEATED.into_iter().filter_map(|(option, name)| Some((name, options.text(option)?))));
    named.extend(
        options
            .text("job-name")
            .filter(|_| options.is_on_command_line("job-name"))
            .map(|name| ("SLURM_JOB_NAME", name)),
    );
    named.extend(options.has("overcommit").then(|| ("SLURM_OVERCOMMIT", "1".to_owned())));
    named
}

/// The variables of the step's node number `at`, which runs the tasks `ranks`.
pub fn of_node(layout: &Layout, step: &Step, at: usize, ranks: &[u32]) -> Named {
    let (name, share) = (step.nodes[at].node.to_string(), layout.shares[at]);
    let mut named = vec![
        ("SLURMD_NODENAME", name.clone()),
        ("SLURM_TOPOLOGY_ADDR", name),
        ("SLURM_NODEID", at.to_string()),
        ("SLURM_GTIDS", listed(ranks.iter())),
        ("SLURM_CPUS_ON_NODE", share.cores.to_string()),
    ];
    named.extend((share.gpus > 0).then(|| ("SLURM_GPUS_ON_NODE", share.gpus.to_string())));
    named
}

/// The variables of one task. `bound` has the positions of its GPUs, if it does not see all of the step's.
pub fn of_task(node: &StepNode, rank: u32, local: u32, bound: Option<&[u32]>) -> Named {
    let is_seen = |(at, _): &(u32, &u32)| bound.is_none_or(|bound| bound.contains(at));
    let gpus = listed((0..).zip(&node.gpus).filter(is_seen).map(|(_, gpu)| gpu));
    let numbers =
        [("SLURM_PROCID", rank), ("NEAP_PROCESS", rank), ("SLURM_LOCALID", local), ("NEAP_LOCAL_PROCESS", local)];
    let numbers = numbers.into_iter().map(|(name, number)| (name, number.to_string()));
    numbers.chain((!gpus.is_empty()).then_some(("SLURM_STEP_GPUS", gpus))).collect()
}

fn listed<'a>(numbers: impl Iterator<Item = &'a u32>) -> String {
    numbers.map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// This host's address, as the step's nodes reach it. Scripts use it as the place where their ranks meet.
fn own_address(detail: &JobDetail, nodes: &[StepNode]) -> Option<String> {
    let here = std::env::var("NEAP_NODE").unwrap_or_default();
    if let Some(task) = detail.tasks.iter().rfind(|task| task.node.as_str() == here) {
        return Some(task.address.clone());
    }
    // Connecting sends nothing, and makes the kernel choose the address.
    let StepNode { address, port, .. } = nodes.last()?;
    ["0.0.0.0:0", "[::]:0"].into_iter().find_map(|any| {
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect((address.as_str(), *port)).ok()?;
        Some(socket.local_addr().ok()?.ip().to_string())
    })
}
