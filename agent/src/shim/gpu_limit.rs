//! Has the driver hold a share to its memory. NVML may hang, so a process of its own makes the call.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Stage;
use crate::discovery::memory_limit;
use crate::isolation::cgroup;
use crate::processes;
use crate::store::TaskRecord;

const REQUEST: &str = "NEAP_GPU_LIMIT";
const TIMEOUT: Duration = Duration::from_secs(20);

/// Limits the task's cgroup. If that fails, the agent still stops a share that takes too much.
pub fn apply(TaskRecord { assignment, .. }: &TaskRecord) {
    let (Some(bytes), [gpu]) = (assignment.gpu_memory, &assignment.gpus[..]) else { return };
    let mut command = processes::own_binary();
    command
        .args(["shim", Stage::GPU_LIMIT])
        .env(Stage::VARIABLE, Stage::GPU_LIMIT)
        .env(REQUEST, format!("{bytes} {gpu}"));
    let (Ok(mut process), began) = (command.stdin(Stdio::null()).spawn(), Instant::now()) else { return };
    while matches!(process.try_wait(), Ok(None)) && began.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn run() -> Result<()> {
    let request = std::env::var(REQUEST)?;
    let (bytes, gpu) = request.split_once(' ').context("it has no GPU")?;
    memory_limit::set(gpu, &cgroup::own_folder().context("the task has no cgroup of version 2")?, bytes.parse()?)
}
