//! A task's transient systemd service. Its main process is the shim, which stays root.
//!
//! systemd itself starts it, so it has nothing of the agent's sandbox, and outlives the agent.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_protocol::wire::Assignment;
use neap_spec::environment::SYSTEM_PATH;
use neap_spec::ids::TaskId;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::config::Config;
use crate::isolation::private_tmp;
use crate::store::{Store, TaskRecord};

const SLICE: &str = "neap.slice";
const NVIDIA_MAJOR: u32 = 195;
/// `nvidiactl` and `nvidia-modeset`, then those whose numbers vary. None of them opens a GPU by itself.
const SHARED_DEVICES: [&str; 8] = [
    "/dev/char/195:255",
    "/dev/char/195:254",
    "char-nvidia-uvm",
    // For NVLink between nodes. The channels' own permissions say which of them a user has.
    "char-nvidia-caps-imex-channels",
    "char-infiniband_verbs",
    "/dev/infiniband/rdma_cm",
    "/dev/gdrdrv",
    "/dev/fuse",
];
/// The shim is charged to the task's cgroup, and must not eat what the job asked for.
const SHIM_MEMORY: u64 = 16 << 20;
/// Processes and threads. It is far above what data loaders need, and stops a fork bomb.
const TASKS_PER_CORE: u64 = 1024;
const LEAST_TASKS: u64 = 8192;
/// After the grace and the epilog, before systemd kills a shim that it has asked to stop.
const STOP_MARGIN: Duration = Duration::from_secs(10);

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unit {
    name: String,
    /// By path, so it may be a later release than the agent's, which reads the agent's records.
    binary: PathBuf,
    devices: Vec<String>,
    /// What it asked for, or else all that the node offers.
    memory: u64,
}

pub struct UnitMaker {
    binary: PathBuf,
    /// Keeps the units of two agents on one host apart.
    pub suffix: String,
    devices: Vec<String>,
    node_memory: u64,
}

impl UnitMaker {
    pub fn new(config: &Config, folder_id: &str, node_memory: u64) -> Result<Self> {
        Ok(Self {
            // Now, because this path says "(deleted)" once an upgrade has replaced the file.
            binary: std::env::current_exe().context("cannot find neap's own binary")?,
            suffix: folder_id.chars().take(8).collect(),
            devices: SHARED_DEVICES.into_iter().map(str::to_owned).chain(config.devices.clone()).collect(),
            node_memory,
        })
    }

    pub fn unit_for(&self, assignment: &Assignment, minors: &[u32]) -> Unit {
        let gpus = minors.iter().map(|minor| format!("/dev/char/{NVIDIA_MAJOR}:{minor}"));
        Unit {
            name: format!("neap-job-{}-task-{}-{}.service", assignment.job, assignment.task, self.suffix),
            binary: self.binary.clone(),
            devices: gpus.chain(self.devices.iter().filter(|device| is_known(device)).cloned()).collect(),
            memory: if assignment.memory > 0 { assignment.memory } else { self.node_memory },
        }
    }

    pub fn trial(&self) -> Unit {
        let name = format!("neap-trial-{}-{}.service", std::process::id(), self.suffix);
        Unit { name, binary: self.binary.clone(), ..Unit::default() }
    }
}

pub fn removal_at_stop(tmp_prefix: &str) -> String {
    format!("ExecStopPost=-{}", private_tmp::removal(tmp_prefix).join(" "))
}

/// systemd logs a complaint, for each unit, about a path that is not there.
fn is_known(device: &str) -> bool {
    !device.starts_with('/') || device.starts_with("/dev/char/") || Path::new(device).exists()
}

fn allowed_cpus(cpus: &[usize]) -> String {
    format!("AllowedCPUs={}", cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
}

impl Unit {
    pub fn cgroup(&self) -> String {
        format!("{SLICE}/{}", self.name)
    }

    /// The command ends when the job's own has started, or the shim has ended.
    pub fn starter(&self, record: &TaskRecord, store: &Store) -> Command {
        let assignment = &record.assignment;
        let stop_limit = assignment.grace.saturating_add(record.scripts.limit).saturating_add(STOP_MARGIN);
        let fixed = [
            "Type=notify",
            "TimeoutStartSec=infinity",
            // SIGTERM is for the shim alone, which gives the job its grace. What is left after it is killed.
            "KillMode=mixed",
            "After=network.target remote-fs.target",
            "DevicePolicy=closed",
            "MemorySwapMax=0",
            "OOMPolicy=continue",
            "OOMScoreAdjust=-900",
            // NCCL needs to lock memory, and data loaders need many files.
            "LimitMEMLOCK=infinity",
            "LimitNOFILE=1048576",
        ];
        let mut properties: Vec<String> = fixed.map(str::to_owned).into();
        properties.extend([
            format!("Description=neap job {}, task {}", assignment.job, assignment.task),
            format!("TimeoutStopSec={}", stop_limit.as_secs()),
            format!("MemoryMax={}", self.memory.saturating_add(SHIM_MEMORY)),
            format!("TasksMax={}", (TASKS_PER_CORE * u64::from(assignment.cores)).max(LEAST_TASKS)),
        ]);
        // With `m`, the driver's helper can make a device file that is missing.
        properties.extend(self.devices.iter().map(|device| format!("DeviceAllow={device} rwm")));
        if !record.cpus.is_empty() {
            properties.push(allowed_cpus(&record.all_cpus()));
        }
        // systemd runs it however the shim ends, and the task's GPUs do not wait for it.
        properties.extend(record.privacy.tmp_prefix.as_deref().map(removal_at_stop));
        // CUDA loads this module on first use, which is too late for the filter to learn its number.
        if !assignment.gpus.is_empty()
            && Path::new("/sys/module/nvidia").exists()
            && !Path::new("/sys/module/nvidia_uvm").exists()
        {
            properties.extend(["Wants", "After"].map(|key| format!("{key}=modprobe@nvidia_uvm.service")));
        }
        self.command(&properties, store, assignment.task)
    }

    pub async fn allow_cpus(&self, cpus: &[usize]) {
        let mut command = Command::new("systemctl");
        command.args(["set-property", "--runtime", "--no-ask-password", &self.name, &allowed_cpus(cpus)]);
        // It fails if the task has ended meanwhile.
        let _ = command.env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null()).output().await;
    }

    pub fn command(&self, properties: &[String], store: &Store, task: TaskId) -> Command {
        // systemd expands variables in arguments.
        let pieces: Vec<&[u8]> = store.root().as_os_str().as_bytes().split(|&byte| byte == b'$').collect();
        let mut command = Command::new("systemd-run");
        command.args(["--quiet", "--collect", "--no-ask-password", "--slice", SLICE, "--unit", &self.name]);
        command.args(properties.iter().flat_map(|property| ["--property", property]));
        command.arg(&self.binary).arg("shim").arg(OsStr::from_bytes(&pieces.join(&b"$$"[..]))).arg(task.to_string());
        command.env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        command
    }
}
