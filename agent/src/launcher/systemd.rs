//! The launcher that runs each shim as a transient systemd service, which confines the task.
//!
//! The shim is the service's main process, and stays root. systemd itself starts it, so it inherits none of the agent's
//! own sandbox, and outlives the agent.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::BoxFuture;
use neap_protocol::wire::Assignment;
use neap_spec::capability::Capabilities;
use neap_spec::environment::SYSTEM_PATH;
use neap_spec::ids::TaskId;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::{Availability, Launcher, Launching, NodeInfo, OnStart, Registration, TaskHandle};
use crate::isolation::{Protection, cgroup, private_tmp, self_test};
use crate::processes;
use crate::shim::control::Control;
use crate::shim::{self, Stage};
use crate::store::{LauncherState, Store, TaskRecord};

pub const REGISTRATION: Registration = Registration {
    probe: |node| Box::pin(probe(node)),
    recover: |_, record| Some(Arc::new(Unit::deserialize(&record.launcher_state).ok()?)),
};

const SLICE: &str = "neap.slice";
/// The devices that every task may open: `nvidiactl`, `nvidia-modeset`, then some by name. None gives access to a GPU.
const SHARED_DEVICES: [&str; 8] = [
    "/dev/char/195:255",
    "/dev/char/195:254",
    "char-nvidia-uvm",
    // For NVLink between nodes. The channels' file permissions decide which ones a user may open.
    "char-nvidia-caps-imex-channels",
    "char-infiniband_verbs",
    "/dev/infiniband/rdma_cm",
    "/dev/gdrdrv",
    "/dev/fuse",
];
/// Memory added to a task's limit for the shim, which is in the same cgroup.
const SHIM_MEMORY: u64 = 16 << 20;
/// The limit on processes and threads. It is far above what data loaders need, and stops a fork bomb.
const TASKS_PER_CORE: u64 = 1024;
const MIN_TASKS: u64 = 8192;
/// How long systemd waits beyond the grace and the epilog before it kills a shim that it has asked to stop.
const STOP_MARGIN: Duration = Duration::from_secs(10);

struct SystemdLauncher {
    store: Store,
    binary: String,
    agent_tag: String,
    shared_devices: Vec<String>,
    node_memory: u64,
    unenforced: Vec<Protection>,
}

async fn probe(NodeInfo { config, store, isolation, memory }: NodeInfo<'_>) -> Result<Availability> {
    if let Some(reason) = isolation.why_unconfined {
        return Ok(Availability::Unavailable(reason));
    }
    if !Path::new("/run/systemd/system").is_dir() {
        return Ok(Availability::Unavailable("this host does not run systemd"));
    }
    // Read this now: the path ends in "(deleted)" once an upgrade has replaced the file.
    let binary = std::env::current_exe().context("cannot find neap's own binary")?;
    let binary = binary.to_str().context("the path of neap's binary is not UTF-8; move it")?.to_owned();
    let name = format!("neap-trial-{}-{}.service", std::process::id(), isolation.agent_tag);
    let test_unit = Unit { name, binary: binary.clone(), ..Unit::default() };
    let failures = run_self_test(&test_unit, store, *isolation.cpus.0.first().unwrap_or(&0))
        .await
        .context("cannot start a systemd unit; mend that, or set `confine = false` to run tasks without")?;
    if failures.is_empty() {
        tracing::info!("tasks run as their users, each confined in a systemd unit");
    }
    for alike in failures.chunk_by(|one, other| one.1 == other.1) {
        let names = Vec::from_iter(alike.iter().map(|(protection, _)| protection.name())).join(", ");
        tracing::warn!("not enforced: {names}, because {}", alike[0].1);
    }
    Ok(Availability::Available(Arc::new(SystemdLauncher {
        store: store.clone(),
        binary,
        agent_tag: isolation.agent_tag.clone(),
        shared_devices: SHARED_DEVICES.into_iter().map(str::to_owned).chain(config.devices.clone()).collect(),
        node_memory: memory,
        unenforced: failures.into_iter().map(|(protection, _)| protection).collect(),
    })))
}

/// Returns what a unit fails to enforce on this host, and why.
async fn run_self_test(unit: &Unit, store: &Store, cpu: usize) -> Result<Vec<(Protection, String)>> {
    let properties = [
        "Type=oneshot".to_owned(),
        format!("Environment={}={}", Stage::VARIABLE, Stage::SELF_TEST),
        "DevicePolicy=strict".to_owned(),
        "DeviceAllow=/dev/null rw".to_owned(),
        allowed_cpus(&[cpu]),
        format!("MemoryMax={}", self_test::MEMORY_LIMIT),
        removal_at_stop(&self_test::tmp_prefix(store)),
    ];
    let mut command = unit.command(&properties, store, TaskId(0));
    let ended = tokio::time::timeout(self_test::TIMEOUT, command.output()).await.context("systemd does not answer")?;
    let ended = ended.context("cannot run systemd-run")?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
    Ok(self_test::read_failures(store)?)
}

impl Launcher for SystemdLauncher {
    fn capabilities(&self) -> Capabilities {
        shim::CAPABILITIES
    }

    fn enforces(&self, protection: Protection) -> bool {
        !self.unenforced.contains(&protection)
    }

    fn prepare(&self, assignment: &Assignment, devices: &[String]) -> LauncherState {
        serde_json::json!(Unit {
            name: format!("neap-job-{}-task-{}-{}.service", assignment.job, assignment.task, self.agent_tag),
            binary: self.binary.clone(),
            devices: devices
                .iter()
                .chain(self.shared_devices.iter().filter(|device| may_exist(device)))
                .cloned()
                .collect(),
            memory: if assignment.memory > 0 { assignment.memory } else { self.node_memory },
        })
    }

    fn launch(&self, record: &TaskRecord, fifo: File, on_start: OnStart) -> io::Result<Launching> {
        let (unit, task) = (Unit::deserialize(&record.launcher_state)?, record.assignment.task);
        let systemd_run = unit.command(&unit.properties(record), &self.store, task).spawn()?;
        let fifo_path = self.store.control(task);
        Ok(Box::pin(async move {
            // `systemd-run` exits when the job's command has started, or the shim has ended.
            let failure = systemd_run.wait_with_output().await.ok().filter(|ended| !ended.status.success());
            drop(fifo);
            // `systemd-run` may have lost its connection to systemd, while the unit has started all the same.
            if failure.is_none() || matches!(Control::connect(&fifo_path), Ok(Some(_))) {
                on_start();
            }
            let stderr = failure.map(|ended| ended.stderr).unwrap_or_default();
            match String::from_utf8_lossy(&stderr).lines().next() {
                Some(line) => Err(format!("systemd did not start it: {line:.500}")),
                None => Ok(()),
            }
        }))
    }
}

/// A task's unit. This is the launcher's state in the task's record.
#[derive(Default, Serialize, Deserialize)]
struct Unit {
    name: String,
    /// The path of neap. After an upgrade it may be a later release than the agent, which can read the agent's records.
    binary: String,
    devices: Vec<String>,
    /// The memory that the task asked for, or else all that the node offers.
    memory: u64,
}

impl TaskHandle for Unit {
    fn processes(&self) -> BTreeSet<u32> {
        // Match the whole path, since users can create any name below their own cgroup.
        let root = cgroup_of(1).unwrap_or_default();
        let wanted = format!("{}/{SLICE}/{}", root.trim_end_matches("init.scope").trim_end_matches('/'), self.name);
        processes::all().filter(|&pid| cgroup_of(pid).as_ref() == Some(&wanted)).collect()
    }

    fn has_own_cgroup(&self) -> bool {
        true
    }

    fn set_cpus(&self, cpus: &[usize]) -> BoxFuture<'static, ()> {
        let mut command = Command::new("systemctl");
        command.args(["set-property", "--runtime", "--no-ask-password", &self.name, &allowed_cpus(cpus)]);
        command.env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null());
        // This fails if the task has ended meanwhile.
        Box::pin(async move { drop(command.output().await) })
    }
}

impl Unit {
    fn properties(&self, record: &TaskRecord) -> Vec<String> {
        let assignment = &record.assignment;
        let stop_timeout = assignment.grace.saturating_add(record.scripts.limit).saturating_add(STOP_MARGIN);
        let fixed = [
            "Type=notify",
            "TimeoutStartSec=infinity",
            // Only the shim gets SIGTERM, and gives the job its grace. Whatever outlives the shim is killed.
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
            format!("TimeoutStopSec={}", stop_timeout.as_secs()),
            format!("MemoryMax={}", self.memory.saturating_add(SHIM_MEMORY)),
            format!("TasksMax={}", (TASKS_PER_CORE * u64::from(assignment.cores)).max(MIN_TASKS)),
        ]);
        // With `m`, the driver's helper can make a device file that is missing.
        properties.extend(self.devices.iter().map(|device| format!("DeviceAllow={device} rwm")));
        if !record.cpus.is_empty() {
            properties.push(allowed_cpus(&record.all_cpus()));
        }
        // systemd removes the task's `/tmp` however the shim ends, and the GPUs need not wait for that.
        properties.extend(record.sandbox.tmp_prefix.as_deref().map(removal_at_stop));
        // CUDA loads this module on first use, which is too late for the filter to learn its number.
        if !assignment.gpus.is_empty()
            && Path::new("/sys/module/nvidia").exists()
            && !Path::new("/sys/module/nvidia_uvm").exists()
        {
            properties.extend(["Wants", "After"].map(|key| format!("{key}=modprobe@nvidia_uvm.service")));
        }
        properties
    }

    /// The `systemd-run` command that starts the shim in this unit.
    fn command(&self, properties: &[String], store: &Store, task: TaskId) -> Command {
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

/// The path of a process's cgroup, in the hierarchy that systemd manages.
fn cgroup_of(pid: u32) -> Option<String> {
    let membership = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let under = |controller| cgroup::entries(&membership).find(|&(each, path)| each == controller && path != "/");
    under("").or_else(|| under("name=systemd")).map(|(_, path)| path.to_owned())
}

fn removal_at_stop(tmp_prefix: &str) -> String {
    format!("ExecStopPost=-{}", private_tmp::removal_command(tmp_prefix).join(" "))
}

/// Whether to list a device. systemd logs a warning, for every unit, about a path that does not exist.
fn may_exist(device: &str) -> bool {
    !device.starts_with('/') || device.starts_with("/dev/char/") || Path::new(device).exists()
}

fn allowed_cpus(cpus: &[usize]) -> String {
    format!("AllowedCPUs={}", cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
}
