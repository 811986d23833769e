//! A unit's view of its own memory cgroup, in either version of cgroups.

use std::fs;
use std::path::{Path, PathBuf};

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

pub fn memory_limit() -> Option<u64> {
    fs::read_to_string(memory_file("memory.limit_in_bytes", "memory.max")?).ok()?.trim().parse().ok()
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
