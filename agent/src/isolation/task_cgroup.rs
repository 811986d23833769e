//! The cgroup of a task, which its shim makes in the subtree that systemd has delegated to it.
//!
//! ```text
//! neap.slice/neap-job-shim-ID.service/shim                          the shim, outside the task's limits
//!                                    /neap-job-JOB-task-TASK-AGENT  the task's processes
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::device_filter::{Device, FilterCache};
use super::{Cpus, cgroup};

const SHIM: &str = "shim";
/// The limit on what a shim holds for its task, such as a tunnel's connections and the cache of its output.
const SHIM_MEMORY: u64 = 1 << 30;

/// What a task's cgroup is to enforce. This is the systemd launcher's state in the task's record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CgroupPlan {
    pub name: String,
    /// The only devices that may be opened, as systemd's `DeviceAllow` names them. `None` allows all.
    pub devices: Option<Vec<String>>,
    /// In bytes.
    pub memory: Option<u64>,
    #[serde(default)]
    pub processes: Option<u64>,
    #[serde(default)]
    pub confines_cpus: bool,
}

/// A cgroup's folder in each hierarchy.
#[derive(Clone, Debug)]
struct Folders {
    unified: Option<PathBuf>,
    /// The hierarchies of cgroup v1, by controller.
    legacy: Vec<(String, PathBuf)>,
}

impl Folders {
    fn all(&self) -> impl Iterator<Item = &Path> {
        self.unified.iter().chain(self.legacy.iter().map(|(_, folder)| folder)).map(PathBuf::as_path)
    }

    fn legacy(&self, controller: &str) -> Option<&Path> {
        self.legacy.iter().find(|(each, _)| each == controller).map(|(_, folder)| &**folder)
    }

    fn create_child(&self, name: &str) -> io::Result<Self> {
        let legacy = self.legacy.iter().map(|(controller, folder)| (controller.clone(), folder.join(name))).collect();
        let child = Self { unified: self.unified.as_ref().map(|folder| folder.join(name)), legacy };
        child.all().try_for_each(fs::create_dir)?;
        Ok(child)
    }

    /// Moves this process here. That takes the kernel some milliseconds.
    fn join(&self) -> io::Result<()> {
        self.all().try_for_each(|folder| set(folder, "cgroup.procs", "0"))
    }
}

/// The cgroups of this process's unit.
pub struct Subtree {
    /// The unit's name, without `.service`.
    pub unit: String,
    top: Folders,
    own: Folders,
    filters: FilterCache,
}

impl Subtree {
    /// Moves this process into a leaf, since a cgroup that has processes cannot give limits to its children.
    pub fn take() -> io::Result<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let unit_of = |path: &str| {
            let name = path.rsplit('/').next()?.strip_suffix(".service")?;
            name.starts_with("neap-").then(|| name.to_owned())
        };
        let delegated = || cgroup::entries(&membership).filter(|(_, path)| unit_of(path).is_some());
        let unit =
            delegated().find_map(|(_, path)| unit_of(path)).ok_or_else(|| io::Error::other("it is in no unit"))?;
        let unified = delegated().find(|(each, _)| each.is_empty()).map(|(_, path)| cgroup::folder("", path));
        // With cgroup v2 beside v1, devices are filtered there, and systemd tracks the processes there.
        let wanted = &["memory", "pids", "devices", "name=systemd"][..if unified.is_some() { 2 } else { 4 }];
        let legacy = delegated().filter(|(controller, _)| wanted.contains(controller));
        let legacy = legacy.map(|(controller, path)| (controller.to_owned(), cgroup::folder(controller, path)));
        let top = Folders { unified, legacy: legacy.collect() };
        let own = top.create_child(SHIM)?;
        own.join()?;
        for controller in ["+memory", "+pids", "+cpuset"] {
            // The self-test finds out which ones this host lacks.
            top.unified.iter().for_each(|top| _ = set(top, "cgroup.subtree_control", controller));
        }
        let _ = TaskCgroup { folders: own.clone(), shims: own.clone(), memory: None }.set_memory_limit(SHIM_MEMORY);
        Ok(Self { unit, top, own, filters: FilterCache::default() })
    }

    /// The unit's folder in cgroup v2.
    pub fn unified(&self) -> Option<&Path> {
        self.top.unified.as_deref()
    }

    /// Makes a cgroup with every limit of the plan but memory, for which see [`TaskCgroup::limit_memory`].
    pub fn create(&self, plan: &CgroupPlan, cpus: &[usize]) -> io::Result<TaskCgroup> {
        let (folders, shims) = (self.top.create_child(&plan.name)?, self.own.clone());
        let cgroup = TaskCgroup { folders, shims, memory: plan.memory };
        if let Some(devices) = &plan.devices {
            cgroup.filter_devices(&self.filters.resolve(devices), &self.filters)?;
        }
        if plan.confines_cpus && !cpus.is_empty() {
            cgroup.set("cpuset", "cpuset.cpus", &Cpus::list(cpus))?;
        }
        plan.processes.map_or(Ok(()), |most| if_supported(cgroup.set("pids", "pids.max", &most.to_string())))?;
        Ok(cgroup)
    }
}

pub struct TaskCgroup {
    folders: Folders,
    shims: Folders,
    memory: Option<u64>,
}

/// The open files through which a new process gets into a cgroup.
pub struct Entrance {
    /// The folder in cgroup v2.
    pub unified: Option<File>,
    /// The `tasks` file in each hierarchy of cgroup v1.
    pub legacy: Vec<File>,
}

impl TaskCgroup {
    fn set(&self, controller: &str, file: &str, value: &str) -> io::Result<()> {
        let folder = self.folders.legacy(controller).or(self.folders.unified.as_deref());
        set(folder.ok_or(io::ErrorKind::NotFound)?, file, value)
    }

    fn filter_devices(&self, devices: &[Device], filters: &FilterCache) -> io::Result<()> {
        if let Some(folder) = &self.folders.unified {
            return filters.attach(devices, &File::open(folder)?);
        }
        self.set("devices", "devices.deny", "a")?;
        devices.iter().try_for_each(|device| self.set("devices", "devices.allow", &format!("{device} rwm")))
    }

    fn set_memory_limit(&self, bytes: u64) -> io::Result<()> {
        let file = if self.folders.legacy("memory").is_some() { "memory.limit_in_bytes" } else { "memory.max" };
        self.set("memory", file, &bytes.to_string())
    }

    /// Applies the memory limit. The prolog comes first, or a job could drain the node by asking for too little for it.
    pub fn limit_memory(&self) -> io::Result<()> {
        let Some(bytes) = self.memory else { return Ok(()) };
        self.set_memory_limit(bytes)?;
        if_supported(self.set("memory", "memory.swap.max", "0"))
    }

    /// Makes room for the epilog, in a cgroup that the job may have left full.
    pub fn lift_memory_limit(&self) {
        // v1 and v2 spell "no limit" differently, but both accept this number.
        let _ = self.set_memory_limit(i64::MAX.cast_unsigned());
    }

    /// Whether the kernel has killed one of the task's processes for want of memory.
    pub fn has_run_out_of_memory(&self) -> bool {
        let in_v1 = self.folders.legacy("memory").map(|folder| folder.join("memory.oom_control"));
        let file = in_v1.or_else(|| Some(self.folders.unified.as_ref()?.join("memory.events")));
        file.and_then(|file| oom_kills(&fs::read_to_string(file).ok()?)).is_some_and(|kills| kills > 0)
    }

    /// Does some work with this process in the cgroup, so that whatever it starts is there too.
    pub fn visit<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        let done = self.folders.join().map(|()| work());
        self.shims.join().and(done)
    }

    pub fn entrance(&self) -> io::Result<Entrance> {
        let open = |file: PathBuf| File::options().write(true).open(file);
        let legacy = self.folders.legacy.iter().map(|(_, folder)| open(folder.join("tasks")));
        Ok(Entrance {
            unified: self.folders.unified.as_ref().map(File::open).transpose()?,
            legacy: legacy.collect::<io::Result<_>>()?,
        })
    }

    /// Fails if a process is left.
    pub fn remove(&self) -> io::Result<()> {
        self.folders.all().try_for_each(fs::remove_dir)
    }
}

/// Writes a cgroup's file. A missing file gives `NotFound`, where `fs::write` would fail to create it.
pub fn set(folder: &Path, file: &str, value: &str) -> io::Result<()> {
    let written = File::options().write(true).open(folder.join(file));
    let written = written.and_then(|mut file| io::Write::write_all(&mut file, value.as_bytes()));
    written.map_err(|error| io::Error::new(error.kind(), format!("cannot set {file}: {error}")))
}

fn if_supported(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn oom_kills(counters: &str) -> Option<u64> {
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oom_kills_are_read_from_cgroup_v1_and_v2() {
        assert_eq!(oom_kills("oom_kill_disable 1\nunder_oom 0\noom_kill 2\n"), Some(2));
        assert_eq!(oom_kills("low 0\nhigh 0\nmax 41\noom 3\noom_kill 1\noom_group_kill 0\n"), Some(1));
    }
}
