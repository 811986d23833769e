//! The variables that a script for Slurm gets.

use crate::array::{Element, Indices};
use crate::output_file::Names;

/// The client sets this variable when a script asks for several tasks on each node.
pub const CORES_PER_TASK: &str = "SLURM_CPUS_PER_TASK";

/// Variables that turn off Open MPI's Slurm support.
///
/// Open MPI 4 and 5 take a job's id to mean that `srun` and Slurm's lists of nodes are there, and fail without them.
pub const NOT_FOR_MPI: [(&str, &str); 4] =
    [("OMPI_MCA_ras", "^slurm"), ("OMPI_MCA_plm", "^slurm"), ("PRTE_MCA_ras", "^slurm"), ("PRTE_MCA_plm", "^slurm")];

pub fn all_names() -> Vec<&'static str> {
    let names = Names { element: Some(Element { array: Default::default(), index: 0 }), ..Names::default() };
    let variables = slurm_variables(&names, 1, 1, "").into_iter().chain(array_variables(&Indices::default()));
    variables.map(|(name, _)| name).collect()
}

/// The variables that describe a whole array. The client sets them, so that a rerun of some elements keeps them.
pub fn array_variables(indices: &Indices) -> [(&'static str, String); 3] {
    [
        ("SLURM_ARRAY_TASK_COUNT", indices.count()),
        ("SLURM_ARRAY_TASK_MIN", indices.iter().next().unwrap_or(0)),
        ("SLURM_ARRAY_TASK_MAX", indices.iter().last().unwrap_or(0)),
    ]
    .map(|(name, number)| (name, number.to_string()))
}

/// `SLURM_NTASKS` and `SLURM_PROCID` are left out, since they make libraries expect `srun` to start each process.
pub fn slurm_variables(names: &Names, nodes: u32, cores: u32, directory: &str) -> Vec<(&'static str, String)> {
    let mut variables = vec![
        ("SLURM_JOB_ID", names.job.to_string()),
        ("SLURM_JOBID", names.job.to_string()),
        ("SLURM_JOB_NAME", names.name.to_owned()),
        ("SLURM_SUBMIT_DIR", directory.to_owned()),
        (CORES_PER_TASK, cores.to_string()),
        ("SLURM_JOB_NUM_NODES", nodes.to_string()),
        ("SLURM_NNODES", nodes.to_string()),
        ("SLURM_NODEID", names.rank.to_string()),
    ];
    if let Some(element) = names.element {
        variables.push(("SLURM_ARRAY_JOB_ID", element.array.to_string()));
        variables.push(("SLURM_ARRAY_TASK_ID", element.index.to_string()));
    }
    variables
}
