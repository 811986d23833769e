//! `--mpi`: whether a step's tasks may become one MPI world.

use anyhow::{Result, bail};
use neap_client::step::Mpi;
use neap_spec::ids::JobId;

use crate::options::Options;
use crate::print;

pub const LIST: &str = "MPI plugin types are...\n\tnone\n\tpmi2";

pub fn of(options: &Options) -> Result<Mpi> {
    let mpi = options.parsed("mpi", |text| match text {
        "none" | "openmpi" => Ok(Mpi::Unwanted),
        "pmi2" => Ok(Mpi::Always),
        // Many scripts have it for programs that use no MPI. One that does ask for PMIx ends the step.
        _ if text.starts_with("pmix") => {
            if options.is_on_command_line("mpi") {
                print::note("--mpi: neap serves PMI-1 and PMI-2, so a program that needs PMIx will be refused");
            }
            Ok(Mpi::AmongSeveral)
        }
        _ => bail!("neap has no {text:.40}; use pmi2, or start the program with mpirun"),
    });
    Ok(mpi?.unwrap_or_default())
}

/// The variables that Slurm adds for `--mpi=pmi2`. Some libraries that use no MPI change their ways for them.
pub fn variables(job: JobId, step: u32, rank: u32, tasks: usize) -> [(&'static str, String); 3] {
    [("PMI_JOBID", format!("{job}.{step}")), ("PMI_RANK", rank.to_string()), ("PMI_SIZE", tasks.to_string())]
}
