//! The variables that a script with `#SBATCH` lines gets.

use crate::output_file::Names;

/// `SLURM_NTASKS` and `SLURM_PROCID` are left out, since they make libraries expect `srun` to start each process.
pub fn slurm_variables(names: &Names, nodes: u32, cores: u32, directory: &str) -> Vec<(&'static str, String)> {
    let mut variables = vec![
        ("SLURM_JOB_ID", names.job.to_string()),
        ("SLURM_JOBID", names.job.to_string()),
        ("SLURM_JOB_NAME", names.name.to_owned()),
        ("SLURM_SUBMIT_DIR", directory.to_owned()),
        ("SLURM_CPUS_PER_TASK", cores.to_string()),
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
