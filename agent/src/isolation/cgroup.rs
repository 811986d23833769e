//! Reads which cgroups a process is in, in cgroup v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};

pub const MOUNT: &str = "/sys/fs/cgroup";

/// The controllers and path in each line of a `/proc/PID/cgroup` file. The line for cgroup v2 names no controllers.
pub fn entries(membership: &str) -> impl Iterator<Item = (&str, &str)> {
    membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

/// The folder of a cgroup, given as an entry.
pub fn folder(controllers: &str, path: &str) -> PathBuf {
    let hierarchy = match controllers.trim_start_matches("name=") {
        "" if Path::new(MOUNT).join("unified").exists() => "unified",
        name => name,
    };
    Path::new(MOUNT).join(hierarchy).join(path.trim_start_matches('/'))
}

/// The folder of this process's cgroup, in version 2.
pub fn own_folder() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let (_, path) = entries(&membership).find(|(controllers, _)| controllers.is_empty())?;
    Some(folder("", path)).filter(|folder| folder.is_dir())
}

/// The memory that a process's task could not give back, which leaves out the files that it has read. `None` if the task
/// has no memory cgroup.
pub fn memory_in_use(pid: u32) -> Option<u64> {
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let is_of_a_task = |path: &str| path.rsplit('/').next().is_some_and(|name| name.starts_with("neap-job-"));
    entries(&membership).filter(|(_, path)| is_of_a_task(path)).find_map(|(controllers, path)| {
        let keys = match controllers {
            "memory" => ["total_rss", "total_shmem"],
            "" => ["anon", "shmem"],
            _ => return None,
        };
        let stat = fs::read_to_string(folder(controllers, path).join("memory.stat")).ok()?;
        let fields = stat.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| keys.contains(key));
        fields.map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()
    })
}
