//! Scripts for Slurm: their `#SBATCH` lines, and the jobs that `sbatch` and `neap submit` make of them.

mod directives;
mod for_submit;
mod job;

pub use directives::{Directives, has_directives, read};
pub use for_submit::{Submission, for_submit};
pub(crate) use job::{add_streams, add_variables, aim_warning};

/// The commands with which a script reaches its job's other nodes.
const LAUNCHERS: [&str; 4] = ["srun", "mpirun", "mpiexec", "scontrol"];

pub(crate) fn mentions_slurm(script: &str) -> bool {
    script.contains("#SBATCH") || script.contains("SLURM_")
}

/// Finds the first call of a launcher, and its line. Such a script expects to run only once.
fn launcher_in(script: &str) -> Option<(usize, &'static str)> {
    (1..).zip(script.lines().map(str::trim)).find_map(|(number, line)| {
        let code = line.split(" #").next().filter(|code| !code.starts_with('#'))?;
        let only_prints = ["echo ", "printf "].iter().any(|start| code.starts_with(start))
            && !code.contains("$(")
            && !code.contains(['`', ';', '|', '&']);
        let words = code.split(|letter: char| letter.is_whitespace() || "\"'`;|&()={}".contains(letter));
        // Debian has `mpirun.openmpi` and `mpiexec.hydra`.
        let mut programs = words.filter_map(|word| word.rsplit('/').next()).map(|name| match name.split_once('.') {
            Some((stem, "openmpi" | "mpich" | "hydra")) => stem,
            _ => name,
        });
        let found = programs.find_map(|name| LAUNCHERS.into_iter().find(|&launcher| launcher == name));
        Some((number, found.filter(|_| !only_prints)?))
    })
}

#[cfg(test)]
mod tests {
    use super::launcher_in;

    #[test]
    fn a_launcher_counts_only_where_it_may_be_called() {
        for line in ["srun a", "X=\"srun -n1\"", "echo $(scontrol show)", "a && /usr/bin/mpirun.openmpi b"] {
            assert!(launcher_in(line).is_some(), "{line}");
        }
        for line in ["# srun a", "train # not srun", "echo no srun here", "cat srun.log srun/a my-srun"] {
            assert_eq!(launcher_in(line), None, "{line}");
        }
    }
}
