//! A job's `SLURM_*` variables. Some repeat its options, and are set when it is submitted. The rest describe what it
//! was given. Libraries take any one of them as a promise of the others, so a job gets all or none.

use std::ffi::OsString;

use anyhow::Result;
use neap_protocol::api::JobDetail;
use neap_protocol::wire::{Outline, OutlineNode};
use neap_spec::array::{Array, Element};
use neap_spec::ids::JobId;

use crate::hostlist;
use crate::options::{Command, Options};
use crate::units::{megabytes, parse_size};

pub const CLUSTER_NAME: &str = "neap";
/// The one quality of service that every job is shown with.
pub const QOS: &str = "normal";
pub const SUBMIT_DIRECTORY: &str = "SLURM_SUBMIT_DIR";

/// The options whose values are passed on as they were written.
const COPIED: [(&str, &str); 10] = [
    ("gpus", "SLURM_GPUS"),
    ("gpus-per-node", "SLURM_GPUS_PER_NODE"),
    ("gpus-per-task", "SLURM_GPUS_PER_TASK"),
    ("gpu-bind", "SLURM_GPU_BIND"),
    ("distribution", "SLURM_DISTRIBUTION"),
    ("dependency", "SLURM_JOB_DEPENDENCY"),
    ("ntasks-per-core", "SLURM_NTASKS_PER_CORE"),
    ("ntasks-per-socket", "SLURM_NTASKS_PER_SOCKET"),
    ("threads-per-core", "SLURM_THREADS_PER_CORE"),
    ("qos", "SLURM_JOB_QOS"),
];
const COUNTS: [(&str, &str); 4] = [
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
    ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
];
const SIZES: [(&str, &str); 3] =
    [("mem", "SLURM_MEM_PER_NODE"), ("mem-per-cpu", "SLURM_MEM_PER_CPU"), ("mem-per-gpu", "SLURM_MEM_PER_GPU")];

/// How the names that describe a job or a step go on after `SLURM_`. Others, such as `SLURM_CONF`, are a user's own.
#[rustfmt::skip]
const OF_A_JOB: [&str; 33] = [
    "ARRAY_", "CLUSTER_NAME", "CPUS_", "CPU_BIND", "DISTRIBUTION", "EXPORT_ENV", "GET_USER_ENV", "GPUS", "GPU_BIND",
    "GTIDS", "JOBID", "JOB_", "LAUNCH_NODE_", "LOCALID", "MEM_PER_", "NNODES", "NODEID", "NODELIST", "NODE_ALIASES",
    "NPROCS", "NTASKS", "OPEN_MODE", "OVERCOMMIT", "PRIO_PROCESS", "PROCID", "RESTART_COUNT", "SRUN_COMM_", "STEP",
    "SUBMIT_", "TASKS_PER_NODE", "TASK_PID",
    "THREADS_PER_CORE", "TOPOLOGY_",
];

pub fn describes_a_job(name: &str) -> bool {
    match name.strip_prefix("SLURM_") {
        Some(rest) => OF_A_JOB.iter().any(|start| rest.starts_with(start)),
        None => ["SLURMD_NODENAME", "SRUN_CPUS_PER_TASK"].contains(&name),
    }
}

/// The variables that repeat a new job's options, and say where it was submitted.
pub fn of_options(options: &Options) -> Result<Vec<(&'static str, OsString)>> {
    let mut variables = vec![
        (SUBMIT_DIRECTORY, std::env::current_dir().unwrap_or_default().into()),
        ("SLURM_SUBMIT_HOST", nix::unistd::gethostname().unwrap_or_default()),
    ];
    let mut add = |name, value: Option<String>| variables.extend(value.map(|value| (name, value.into())));
    if !options.has("uid") {
        add("SLURM_JOB_UID", Some(nix::unistd::getuid().to_string()));
        add("SLURM_JOB_GID", Some(nix::unistd::getgid().to_string()));
    }
    add("SLURM_JOB_QOS", (!options.has("qos")).then(|| QOS.to_owned()));
    COPIED.iter().for_each(|&(option, name)| add(name, options.text(option)));
    for (option, name) in COUNTS {
        add(name, options.count(option)?.map(|count| count.to_string()));
    }
    for (option, name) in SIZES {
        add(name, options.parsed(option, parse_size)?.filter(|&size| size > 0).map(|size| megabytes(size).to_string()));
    }
    if options.has("overcommit") {
        add("SLURM_OVERCOMMIT", Some("1".to_owned()));
        add("SLURM_NTASKS", options.count("ntasks")?.map(|count| count.to_string()));
    }
    if options.command == Command::Sbatch {
        add("SLURM_OPEN_MODE", options.text("open-mode").map(|mode| format!("{:.1}", mode.to_lowercase())));
        // The steps of a script choose their variables as the script did.
        add(
            "SLURM_EXPORT_ENV",
            options.text("export").filter(|list| !crate::export::Export::parse(list.as_ref()).is_all),
        );
    }
    Ok(variables)
}

/// The variables that describe a whole array. They are set when it is submitted, so a rerun of a part keeps them.
pub fn of_array(Array { indices, .. }: &Array) -> [(&'static str, String); 4] {
    let (count, first, last) =
        (indices.count(), indices.iter().next().unwrap_or(0), indices.iter().last().unwrap_or(0));
    let step = indices.iter().nth(1).map_or(1, |second| second - first);
    let is_regular = indices.iter().zip(indices.iter().skip(1)).all(|(one, next)| next - one == step);
    [
        ("SLURM_ARRAY_TASK_COUNT", count),
        ("SLURM_ARRAY_TASK_MIN", first),
        ("SLURM_ARRAY_TASK_MAX", last),
        ("SLURM_ARRAY_TASK_STEP", if is_regular { step } else { 1 }),
    ]
    .map(|(name, number)| (name, number.to_string()))
}

/// What a job has been given.
pub struct Allocation<'a> {
    pub job: JobId,
    pub element: Option<Element>,
    pub name: &'a str,
    pub user: &'a str,
    pub attempt: u32,
    pub outline: &'a Outline,
    /// The number of tasks, if the job's options give or imply one.
    pub tasks: Option<u32>,
    pub cores_per_task: Option<u32>,
}

impl Allocation<'_> {
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let Outline { queue, bank, nodes, .. } = self.outline;
        let (list, cores) =
            (hostlist::compress(nodes.iter().map(|node| node.name.as_str())), nodes.iter().map(|node| node.cores));
        let cores = Vec::from_iter(cores);
        let mut variables = vec![
            ("SLURM_JOB_ID", self.job.to_string()),
            ("SLURM_JOBID", self.job.to_string()),
            ("SLURM_JOB_NAME", self.name.to_owned()),
            ("SLURM_JOB_USER", self.user.to_owned()),
            ("SLURM_JOB_ACCOUNT", bank.clone()),
            ("SLURM_JOB_PARTITION", queue.clone().unwrap_or_else(|| crate::NO_QUEUE.to_owned())),
            ("SLURM_CLUSTER_NAME", CLUSTER_NAME.to_owned()),
            ("SLURM_JOB_NUM_NODES", nodes.len().to_string()),
            ("SLURM_NNODES", nodes.len().to_string()),
            ("SLURM_JOB_NODELIST", list.clone()),
            ("SLURM_NODELIST", list),
            ("SLURM_NODE_ALIASES", "(null)".to_owned()),
            ("SLURM_JOB_CPUS_PER_NODE", repeated(&cores)),
            ("SLURM_TASKS_PER_NODE", repeated(&tasks_per_node(&cores, self.tasks, self.cores_per_task))),
        ];
        if let Some(tasks) = self.tasks {
            variables.extend(["SLURM_NTASKS", "SLURM_NPROCS"].map(|name| (name, tasks.to_string())));
        }
        if let Some(Element { array, index }) = self.element {
            variables.extend([("SLURM_ARRAY_JOB_ID", array.to_string()), ("SLURM_ARRAY_TASK_ID", index.to_string())]);
        }
        variables.extend((self.attempt > 1).then(|| ("SLURM_RESTART_COUNT", (self.attempt - 1).to_string())));
        variables
    }
}

/// The variables that describe what a running job was given.
pub fn of_job(JobDetail { job, tasks, .. }: &JobDetail) -> Vec<(&'static str, String)> {
    let mut tasks = Vec::from_iter(tasks.iter().filter(|task| task.attempt == job.attempt));
    tasks.sort_by_key(|task| task.index);
    let request = &job.request;
    let nodes = tasks.iter().map(|task| OutlineNode {
        name: task.node.clone(),
        cores: task.whole_node.map_or(request.cores, |node| node.cores.try_into().unwrap_or(u32::MAX)),
    });
    let outline = &Outline {
        queue: request.queue.clone(),
        bank: job.bank.clone(),
        nodes: nodes.collect(),
        processes: request.processes,
    };
    let (name, user, tasks, cores_per_task) = (&job.name, &job.user, request.processes, request.cores_per_process);
    Allocation { job: job.id, element: job.element, name, user, attempt: job.attempt, outline, tasks, cores_per_task }
        .variables()
}

/// Spreads the tasks evenly. Without a number of them, each node has as many as its cores allow.
fn tasks_per_node(cores: &[u32], tasks: Option<u32>, cores_per_task: Option<u32>) -> Vec<u32> {
    let nodes = cores.len() as u32;
    let on_node = |(place, cores): (u32, &u32)| match tasks {
        Some(tasks) => tasks / nodes + u32::from(place < tasks % nodes),
        None => (cores / cores_per_task.unwrap_or(1).max(1)).max(1),
    };
    (0..).zip(cores).map(on_node).collect()
}

/// Writes a count for each node as Slurm does: `4(x2),3`.
pub fn repeated(counts: &[u32]) -> String {
    let runs = counts.chunk_by(|one, next| one == next).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_are_spread_evenly_or_fill_the_cores() {
        assert_eq!(repeated(&tasks_per_node(&[4, 4, 4], Some(8), None)), "3(x2),2");
        assert_eq!(repeated(&tasks_per_node(&[16, 8, 2], None, Some(4))), "4,2,1");
    }

    #[test]
    fn an_array_has_a_step_only_if_it_is_regular() {
        for (indices, expected) in [("0-4:2", ["3", "0", "4", "2"]), ("1,5,7", ["3", "1", "7", "1"])] {
            assert_eq!(of_array(&indices.parse().unwrap()).map(|(_, value)| value), expected);
        }
    }

    #[test]
    fn every_variable_that_is_set_is_also_cleared() {
        let outline = &Outline::default();
        let element = Some(Element { array: JobId(1), index: 0 });
        let job = Allocation {
            job: JobId(2),
            element,
            name: "",
            user: "",
            attempt: 2,
            outline,
            tasks: Some(1),
            cores_per_task: None,
        };
        let of_options = COPIED.iter().chain(&COUNTS).chain(&SIZES).map(|&(_, name)| name);
        for name in job.variables().into_iter().map(|(name, _)| name).chain(of_options) {
            assert!(describes_a_job(name), "{name}");
        }
    }
}
