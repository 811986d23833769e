//! Reads files that people bring: job files for `neap submit`, job histories for `neap replay`, and
//! accounts for `neap policy import`.

pub mod accounts;
pub mod job;
mod problems;
pub mod sheet;
mod slurm_units;
pub mod trace;
