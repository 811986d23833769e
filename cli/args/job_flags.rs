//! The flags that describe a job, and the submission that they make.

use std::env;
use std::ffi::OsString;

use anyhow::{Context, Result};
use clap::Args;
use neap_common::api::Submission;
use neap_common::labels::parse_constraint;
use neap_common::units::{parse_duration, parse_size};
use nix::sys::stat::{Mode, umask};

#[derive(Args)]
pub struct TaskFlags {
    /// GPUs for each task [default: 0; for serve, 1]
    #[arg(short, long, value_name = "N")]
    gpus: Option<u32>,
    /// Cores for each task [default: the policy's cores_per_gpu for each GPU, at least 1]
    #[arg(short, long, value_name = "N")]
    cores: Option<u32>,
    /// Memory to reserve for each task: 512M, 16G [default: none]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Only GPUs whose model contains TEXT, in any letter case
    #[arg(long, value_name = "TEXT")]
    gpu_model: Option<String>,
    /// The time from SIGTERM to SIGKILL [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    grace: Option<String>,
}

#[derive(Args)]
pub struct CommonFlags {
    #[command(flatten)]
    task: TaskFlags,
    /// The bank to charge [default: the user's first]
    #[arg(long)]
    bank: Option<String>,
    /// Submit as this user; for administrators
    #[arg(long)]
    user: Option<String>,
    /// The queue [default: the policy's default queue, if it has one]
    #[arg(short, long)]
    queue: Option<String>,
    /// Only nodes with these labels: `ib,rack-1|rack-2` asks for ib and one of the two racks
    #[arg(short = 'C', long, value_name = "LABELS", value_parser = constraint)]
    constraint: Option<String>,
    /// Give up this many points of priority [default: 0]
    #[arg(long, value_name = "N")]
    nice: Option<u32>,
}

#[derive(Args)]
pub struct TrainingFlags {
    #[command(flatten)]
    common: CommonFlags,
    /// Tasks, each on a node of its own [default: 1]
    #[arg(short = 'N', long, value_name = "N")]
    nodes: Option<u32>,
    /// The time limit: 90s, 6h, 1h30m, 6:00:00, 2-00:00:00 [default: none]
    #[arg(short, long, value_name = "DURATION", value_parser = duration)]
    time: Option<String>,
    /// May borrow beyond the bank's quota, and is stopped and queued again when guaranteed work needs the room
    #[arg(long)]
    preemptible: bool,
    /// Run it again from the start if its node is lost or reboots. Two attempts never overlap
    #[arg(long)]
    requeue: bool,
    /// A name to show [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// The program and its arguments, which no shell reads
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn duration(text: &str) -> Result<String, String> {
    parse_duration(text).map(|_| text.to_owned())
}

fn constraint(text: &str) -> Result<String, String> {
    parse_constraint(text).map(|_| text.to_owned())
}

fn own_umask() -> u32 {
    // The only call that reads it also sets it.
    let mask = umask(Mode::empty());
    umask(mask);
    mask.bits()
}

/// A command, with the caller's folder, environment and umask.
pub fn here(command: Vec<OsString>) -> Result<Submission> {
    let directory = env::current_dir().context("the working directory is gone; `cd` to one that exists")?;
    Ok(Submission {
        command: command.into_iter().map(Into::into).collect(),
        directory: Some(directory.into_os_string().into()),
        environment: Some(env::vars_os().map(|(name, value)| (name.into(), value.into())).collect()),
        umask: Some(own_umask()),
        ..Submission::default()
    })
}

impl TaskFlags {
    pub fn add_to(self, submission: Submission) -> Submission {
        let Self { gpus, cores, memory: memory_bytes, gpu_model, grace } = self;
        Submission { gpus, cores, memory_bytes, gpu_model, grace, ..submission }
    }
}

impl CommonFlags {
    pub fn submission(self, command: Vec<OsString>) -> Result<Submission> {
        let Self { task, bank, user, queue, constraint, nice } = self;
        Ok(task.add_to(Submission { user, bank, queue, constraint, nice: nice.unwrap_or(0), ..here(command)? }))
    }
}

impl TrainingFlags {
    pub fn submission(self) -> Result<Submission> {
        let Self { common, nodes, time, preemptible, requeue, name, command } = self;
        Ok(Submission { nodes, time, preemptible, requeue, name, ..common.submission(command)? })
    }
}
