//! Reads what other programs export: job histories for `neap replay`, and accounts for `neap policy import`.

pub mod accounts;
mod problems;
pub mod sheet;
mod slurm_units;
pub mod trace;
