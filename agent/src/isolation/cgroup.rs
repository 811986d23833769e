//! A unit's view of its own memory cgroup, in either version of cgroups.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// The file of this name in cgroup v1, or that in v2. `None` unless the unit has a memory cgroup of its own.
fn memory_file(in_v1: &str, in_v2: &str) -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let groups = membership.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("memory", path) if path.ends_with(".service") => Some(format!("/sys/fs/cgroup/memory{path}/{in_v1}")),
        ("", path) => Some(format!("/sys/fs/cgroup{path}/{in_v2}")),
        _ => None,
    });
    groups.map(PathBuf::from).find(|file| file.exists())
}

fn limit_file() -> Option<PathBuf> {
    memory_file("memory.limit_in_bytes", "memory.max")
}

pub fn memory_limit() -> Option<u64> {
    fs::read_to_string(limit_file()?).ok()?.trim().parse().ok()
}

/// The unit's memory limit, while it does not apply.
pub struct LiftedLimit(PathBuf, u64);

impl LiftedLimit {
    /// It writes the file itself, since a full cgroup has no room to run `systemctl`. `None` if nothing was lifted.
    pub fn lift() -> Option<Self> {
        let (file, limit) = (limit_file()?, memory_limit()?);
        // The two versions have different words for no limit, and both take this.
        fs::write(&file, i64::MAX.to_string()).ok().map(|()| Self(file, limit))
    }

    pub fn restore(self) -> io::Result<()> {
        fs::write(self.0, self.1.to_string())
    }
}

/// Tells whether the kernel has killed one of this unit's processes for want of memory.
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
    fn kills_are_read_from_both_versions() {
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
