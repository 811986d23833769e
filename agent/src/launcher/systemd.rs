//! The launcher that runs each shim as a transient systemd service, with a cgroup subtree in which it confines its tasks.
//!
//! The shim is the service's main process, and stays root. systemd itself starts it, so it inherits none of the agent's
//! own sandbox, and outlives the agent. Shims are started ahead of need and used again, so no task waits for systemd.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_protocol::wire::Assignment;
use neap_spec::capability::Capabilities;
use neap_spec::environment::SYSTEM_PATH;
use neap_spec::ids::TaskId;
use rustix::net::{RecvFlags, recv};
use serde::Deserialize;
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;

use super::pool::Pool;
use super::{Availability, Launcher, Launching, NodeInfo, OnStart, Registration, TaskHandle};
use crate::isolation::{CgroupPlan, Cpus, Protection, Unit, cgroup, private_tmp, self_test, task_cgroup};
use crate::processes;
use crate::shim::{self, Stage};
use crate::store::{LauncherState, Store, TaskRecord};

pub const REGISTRATION: Registration = Registration {
    probe: |node| Box::pin(probe(node)),
    recover: |_, record| Some(Arc::new(CgroupPlan::deserialize(&record.launcher_state).ok()?)),
};

const SLICE: &str = "neap.slice";
const TRANSIENT_UNITS: &str = "/run/systemd/transient";
/// The devices that every task may open. None gives access to a GPU.
const SHARED_DEVICES: [&str; 16] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "char-pts",
    // `nvidiactl` and `nvidia-modeset`.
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
/// Memory added to a task's limit for neap's own processes there, such as a step's daemon.
const HELPER_MEMORY: u64 = 16 << 20;
/// The limit on processes and threads. It is far above what data loaders need, and stops a fork bomb.
const TASKS_PER_CORE: u64 = 1024;
const MIN_TASKS: u64 = 8192;
const SPARE_SHIMS: usize = 2;
/// A task that has run for this long gets a unit with its name. Nobody could type the name of a shorter one.
const NAMED_AFTER: Duration = Duration::from_secs(1);

struct SystemdLauncher {
    units: Arc<Units>,
    pool: Pool,
    shared_devices: Vec<String>,
    node_memory: u64,
    unenforced: Vec<Protection>,
}

/// Starts `neap shim` in transient units.
struct Units {
    store: Store,
    /// The path of neap. After an upgrade it may be a later release than the agent, which can read the agent's records.
    binary: String,
    agent_tag: String,
    script_limit: Duration,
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
    let (agent_tag, script_limit) = (isolation.agent_tag.clone(), config.script_limit);
    let units = Arc::new(Units { store: store.clone(), binary, agent_tag, script_limit });
    let failures = (units.run_self_test().await)
        .context("cannot start a systemd unit; mend that, or set `confine = false` to run tasks without")?;
    if failures.is_empty() {
        tracing::info!("tasks run as their users, each confined in a cgroup of a systemd unit");
    }
    for alike in failures.chunk_by(|one, other| one.1 == other.1) {
        let names = Vec::from_iter(alike.iter().map(|(protection, _)| protection.name())).join(", ");
        tracing::warn!("not enforced: {names}, because {}", alike[0].1);
    }
    let unenforced: Vec<Protection> = failures.into_iter().map(|(protection, _)| protection).collect();
    let stage = if unenforced.contains(&Protection::Ports) { Stage::UNIT } else { Stage::UNIT_WITH_FIREWALL };
    // The last agent may have stopped before it named its latest tasks.
    for record in store.tasks()?.into_iter().filter_map(|task| store.read_task(task).ok()) {
        tokio::spawn(units.clone().name_task(record.assignment));
    }
    let (_folder, path) = store.shims_socket()?;
    let _ = fs::remove_file(&path);
    let (listener, starter) = (Arc::new(UnixListener::bind(path)?), units.clone());
    let start_shim = move || Box::pin(starter.clone().start_shim(stage, listener.clone())) as _;
    Ok(Availability::Available(Arc::new(SystemdLauncher {
        units,
        pool: Pool::new(SPARE_SHIMS, Arc::new(start_shim)),
        shared_devices: SHARED_DEVICES.into_iter().map(str::to_owned).chain(config.devices.clone()).collect(),
        node_memory: memory,
        unenforced,
    })))
}

impl Launcher for SystemdLauncher {
    fn capabilities(&self) -> Capabilities {
        shim::CAPABILITIES
    }

    fn enforces(&self, protection: Protection) -> bool {
        !self.unenforced.contains(&protection)
    }

    fn prepare(&self, assignment: &Assignment, devices: &[String]) -> LauncherState {
        let memory = if assignment.memory > 0 { assignment.memory } else { self.node_memory };
        serde_json::json!(CgroupPlan {
            name: self.units.name_of(assignment),
            devices: self.enforces(Protection::Gpus).then(|| [devices, &self.shared_devices].concat()),
            memory: self.enforces(Protection::Memory).then_some(memory.saturating_add(HELPER_MEMORY)),
            processes: Some((TASKS_PER_CORE * u64::from(assignment.cores)).max(MIN_TASKS)),
            confines_cpus: self.enforces(Protection::Cores),
        })
    }

    fn launch(&self, record: &TaskRecord, fifo: File, on_start: OnStart) -> Launching {
        tokio::spawn(self.units.clone().name_task(record.assignment.clone()));
        self.pool.launch(record, fifo, on_start)
    }

    fn forget(&self, task: TaskId) {
        self.pool.forget(task);
    }
}

impl Units {
    fn name_of(&self, assignment: &Assignment) -> String {
        format!("neap-job-{}-task-{}-{}", assignment.job, assignment.task, self.agent_tag)
    }

    /// Returns what a shim fails to enforce on this host, and why.
    async fn run_self_test(&self) -> Result<Vec<(Protection, String)>> {
        let running = self.run_shim("neap-trial", Stage::SELF_TEST, "oneshot");
        tokio::time::timeout(self_test::TIMEOUT, running).await.context("systemd does not answer")??;
        Ok(self_test::read_failures(&self.store)?)
    }

    async fn start_shim(self: Arc<Self>, stage: &str, listener: Arc<UnixListener>) -> Result<UnixStream, String> {
        // The name starts like a task's, so that one pattern spares or stops both.
        let started = self.run_shim("neap-job-shim", stage, "notify").await;
        started.map_err(|error| format!("systemd did not start it: {:.500}", format!("{error:#}")))?;
        // A shim connects before it tells systemd that it is ready. They are all alike, so any connection will do.
        loop {
            let accepted = tokio::time::timeout(self_test::TIMEOUT, listener.accept()).await.map_err(io::Error::from);
            let (shim, _) = accepted.flatten().map_err(|error| format!("cannot reach its shim: {error}"))?;
            // One that an earlier agent started may have waited there, and gone.
            if recv(&shim, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_err() {
                return Ok(shim);
            }
        }
    }

    async fn run_shim(&self, name: &str, stage: &str, kind: &str) -> Result<()> {
        let name = format!("{name}-{:.12}-{}", uuid::Uuid::new_v4().simple().to_string(), self.agent_tag);
        let fixed = [
            "Description=neap shim",
            "Delegate=memory pids cpuset devices",
            // Only the shim gets SIGTERM, and gives the job its grace. Whatever outlives the shim is killed.
            "KillMode=mixed",
            "OOMPolicy=continue",
            "OOMScoreAdjust=-900",
            "TasksMax=infinity",
            // NCCL needs to lock memory, and data loaders need many files.
            "LimitMEMLOCK=infinity",
            "LimitNOFILE=1048576",
        ];
        let removal = private_tmp::removal_command(&Unit::tmp_prefix(&name, "neap-*-")).join(" ");
        let others = [
            format!("Type={kind}"),
            format!("Environment={}={stage}", Stage::VARIABLE),
            // The shim asks for more, if it has a job to stop.
            format!("TimeoutStopSec={}", shim::time_to_stop(Duration::ZERO, self.script_limit).as_secs()),
            format!("ExecStopPost=-{removal}"),
        ];
        self.run(&name, fixed.into_iter().chain(others.iter().map(String::as_str)), None).await
    }

    /// Starts the unit that stands for a task, in `systemctl list-units` and `systemctl stop`.
    async fn name_task(self: Arc<Self>, assignment: Assignment) {
        tokio::time::sleep(NAMED_AFTER).await;
        let name = self.name_of(&assignment);
        if self.store.is_live(assignment.task) && !Path::new(&format!("{TRANSIENT_UNITS}/{name}.service")).exists() {
            let description = format!("Description=neap job {}, task {}", assignment.job, assignment.task);
            let timeout =
                format!("TimeoutStopSec={}", shim::time_to_stop(assignment.grace, self.script_limit).as_secs());
            if let Err(error) = self.run(&name, [&*description, &*timeout].into_iter(), Some(assignment.task)).await {
                tracing::warn!("task {} runs, but systemd does not list it as {name}: {error:#}", assignment.task);
            }
        }
    }

    async fn run(&self, name: &str, properties: impl Iterator<Item = &str>, task: Option<TaskId>) -> Result<()> {
        // systemd expands variables in arguments.
        let pieces: Vec<&[u8]> = self.store.root().as_os_str().as_bytes().split(|&byte| byte == b'$').collect();
        let mut command = Command::new("systemd-run");
        command.args(["--quiet", "--collect", "--no-ask-password", "--slice", SLICE, "--unit", name]);
        command.args(["--property", "After=network.target remote-fs.target"]);
        command.args(properties.flat_map(|property| ["--property", property]));
        command.arg(&self.binary).arg("shim").arg(OsStr::from_bytes(&pieces.join(&b"$$"[..])));
        command.args(task.map(|task| task.to_string())).env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null());
        let ended = command.output().await.context("cannot run systemd-run")?;
        ensure!(
            ended.status.success(),
            "{}",
            String::from_utf8_lossy(&ended.stderr).lines().next().unwrap_or_default()
        );
        Ok(())
    }
}

impl CgroupPlan {
    /// Whether a cgroup is this task's. The whole path counts, since users can create any name below their own cgroup.
    fn is_at(&self, path: &str, slice: &str) -> bool {
        // A task that release 3afa9a4 started is a unit itself.
        let below = path.strip_prefix(slice).and_then(|path| path.strip_prefix('/'));
        below.is_some_and(|below| below.split_once('/').map_or(below, |(_, name)| name) == self.name)
    }
}

impl TaskHandle for CgroupPlan {
    fn processes(&self) -> BTreeSet<u32> {
        let slice = slice_path();
        processes::all().filter(|&pid| cgroup_of(pid).is_some_and(|path| self.is_at(&path, &slice))).collect()
    }

    fn set_cpus(&self, cpus: &[usize]) {
        if !self.confines_cpus {
            return;
        }
        let units = fs::read_dir(cgroup::folder("", &slice_path())).into_iter().flatten().flatten();
        if let Some(folder) = units.map(|unit| unit.path().join(&self.name)).find(|folder| folder.is_dir()) {
            // This fails if the task has ended meanwhile.
            let _ = task_cgroup::set(&folder, "cpuset.cpus", &Cpus::list(cpus));
        }
    }
}

fn slice_path() -> String {
    format!("{}/{SLICE}", cgroup_of(1).unwrap_or_default().trim_end_matches("init.scope").trim_end_matches('/'))
}

/// The path of a process's cgroup, in the hierarchy that systemd manages.
fn cgroup_of(pid: u32) -> Option<String> {
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let under = |controller| cgroup::entries(&membership).find(|&(each, path)| each == controller && path != "/");
    under("").or_else(|| under("name=systemd")).map(|(_, path)| path.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_known_by_the_whole_path_of_its_cgroup() {
        let is_at =
            |name: &str, path| CgroupPlan { name: name.into(), ..Default::default() }.is_at(path, "/neap.slice");
        assert!(is_at("neap-job-1", "/neap.slice/neap-job-shim-a.service/neap-job-1"));
        assert!(is_at("neap-job-1.service", "/neap.slice/neap-job-1.service"));
        assert!(!is_at("neap-job-1", "/neap.slice/neap-job-shim-a.service/shim"));
        assert!(!is_at("neap-job-1", "/user.slice/user@7.service/neap.slice/a.service/neap-job-1"));
    }
}
