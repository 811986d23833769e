//! The cores and memory that this process, and so its tasks, can really use.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::isolation::cgroup;

/// The number of cores, within the CPU affinity mask and the cgroup's quota.
pub fn cores() -> u64 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64)
}

pub fn memory() -> Result<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").context("cannot read /proc/meminfo")?;
    let total =
        meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok());
    let kibibytes: u64 = total.context("/proc/meminfo has no MemTotal")?;
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Ok((kibibytes << 10).min(cgroup_memory_limit(Path::new(cgroup::MOUNT), &membership).unwrap_or(u64::MAX)))
}

/// The lowest limit on the process's cgroup or any above it, in either version of cgroups.
fn cgroup_memory_limit(mount: &Path, membership: &str) -> Option<u64> {
    let groups = cgroup::entries(membership).filter_map(|entry| match entry {
        ("", path) => Some((mount.to_owned(), path, "memory.max")),
        ("memory", path) => Some((mount.join("memory"), path, "memory.limit_in_bytes")),
        _ => None,
    });
    let files = groups.flat_map(|(root, path, file)| {
        Path::new(path.trim_start_matches('/')).ancestors().map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_among_a_cgroup_and_its_ancestors_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in
            [("a/memory.max", "4096\n"), ("a/b/memory.max", "max\n"), ("memory/c/memory.limit_in_bytes", "2048\n")]
        {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_memory_limit(mount.path(), "0::/a/b\n"), Some(4096));
        assert_eq!(cgroup_memory_limit(mount.path(), "4:memory:/c\n1:cpu:/a\n0::/\n"), Some(2048));
        assert_eq!(cgroup_memory_limit(mount.path(), "0::/elsewhere\n"), None);
    }
}
