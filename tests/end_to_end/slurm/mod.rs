//! Slurm's commands, as scripts call them.

mod accounts;
mod allocations;
mod batch;
mod control;
mod mpi;
mod queries;
mod steps;

use std::process::{Command, Stdio};

use crate::cluster::{Cluster, succeed};

/// A simulated cluster, with Slurm's commands in its folder `bin`.
fn lab(spec: &str) -> Cluster {
    let cluster = Cluster::simulated(spec);
    cluster.neap("slurm link bin");
    cluster
}

/// Builds the command `bash -c SCRIPT`, with Slurm's commands first on `PATH`.
pub fn shell(cluster: &Cluster, script: &str) -> Command {
    let path = format!("{}:{}", cluster.path("bin").display(), std::env::var("PATH").unwrap());
    let mut command = Command::new("bash");
    command.args(["-c", script]).current_dir(cluster.folder.path()).stdin(Stdio::null());
    command.env("PATH", path).env("HOME", cluster.folder.path()).env("NEAP_URL", &cluster.url).env_remove("NEAP_TOKEN");
    command
}

/// Runs a script that must succeed, and returns what it prints.
#[track_caller]
fn sh(cluster: &Cluster, script: &str) -> String {
    succeed(shell(cluster, script))
}
