//! Reads cgroup membership, and a task's own memory cgroup, in cgroup v1 or v2.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// The controllers and path in each line of a `/proc/PID/cgroup` file. The line for cgroup v2 names no controllers.
pub fn entries(membership: &str) -> impl Iterator<Item = (&str, &str)> {
    membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

/// The name of a cgroup that a launcher has made for a task or for the self-test. `None` for any other cgroup.
pub fn task_cgroup_name(path: &str) -> Option<&str> {
    let name = path.rsplit('/').next()?.trim_end_matches(".service");
    (name.starts_with("neap-job-") || name.starts_with("neap-trial-")).then_some(name)
}

/// The folder of this process's cgroup, in version 2.
pub fn own_folder() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let (_, path) = entries(&membership).find(|(controllers, _)| controllers.is_empty())?;
    ["", "/unified"].map(|top| PathBuf::from(format!("/sys/fs/cgroup{top}{path}"))).into_iter().find(|it| it.is_dir())
}

/// A file of the task's memory cgroup, given its names in v1 and v2. `None` if the task has no memory cgroup.
fn memory_file(in_v1: &str, in_v2: &str) -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let groups = entries(&membership).filter_map(|entry| match entry {
        ("memory", path) if task_cgroup_name(path).is_some() => Some(format!("/sys/fs/cgroup/memory{path}/{in_v1}")),
        ("", path) => Some(format!("/sys/fs/cgroup{path}/{in_v2}")),
        _ => None,
    });
    groups.map(PathBuf::from).find(|file| file.exists())
}

/// The memory that a process's task could not give back, which leaves out the files that it has read. `None` if the task
/// has no memory cgroup.
pub fn memory_in_use(pid: u32) -> Option<u64> {
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    entries(&membership).filter(|(_, path)| task_cgroup_name(path).is_some()).find_map(|(controllers, path)| {
        let (top, keys) = match controllers {
            "memory" => ("/memory", ["total_rss", "total_shmem"]),
            "" => ("", ["anon", "shmem"]),
            _ => return None,
        };
        let stat = fs::read_to_string(format!("/sys/fs/cgroup{top}{path}/memory.stat")).ok()?;
        let fields = stat.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| keys.contains(key));
        fields.map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()
    })
}

fn limit_file() -> Option<PathBuf> {
    memory_file("memory.limit_in_bytes", "memory.max")
}

pub fn memory_limit() -> Option<u64> {
    fs::read_to_string(limit_file()?).ok()?.trim().parse().ok()
}

/// The task's memory limit while it is lifted.
pub struct LiftedLimit(PathBuf, u64);

impl LiftedLimit {
    /// Lifts the limit, if there is one. This writes the file directly, since a full cgroup has no memory to run a
    /// helper.
    pub fn lift() -> Option<Self> {
        let (file, limit) = (limit_file()?, memory_limit()?);
        // v1 and v2 spell "no limit" differently, but both accept this number.
        fs::write(&file, i64::MAX.to_string()).ok().map(|()| Self(file, limit))
    }

    pub fn restore(self) -> io::Result<()> {
        fs::write(self.0, self.1.to_string())
    }
}

/// Tells whether the kernel's OOM killer has killed one of the task's processes.
pub struct OomCounter(PathBuf);

impl OomCounter {
    pub fn find() -> Option<Self> {
        memory_file("memory.oom_control", "memory.events").map(Self)
    }

    pub fn has_killed(&self) -> bool {
        kills(&self.0).is_some_and(|kills| kills > 0)
    }
}

fn kills(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oom_kills_are_read_from_cgroup_v1_and_v2() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, wanted) in [
            ("oom_kill_disable 1\nunder_oom 0\noom_kill 2\n", 2),
            ("low 0\nhigh 0\nmax 41\noom 3\noom_kill 1\noom_group_kill 0\n", 1),
        ] {
            fs::write(&file, text).unwrap();
            assert_eq!(kills(file.path()), Some(wanted));
        }
    }
}
