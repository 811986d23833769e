//! Reads a job's request from a job file, or from a script's `#SBATCH` lines.

pub mod file;
pub mod sbatch;
mod sbatch_amounts;
mod sbatch_values;
pub mod script;
