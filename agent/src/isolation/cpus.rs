//! Sets of CPUs: choosing them for a task, and pinning threads to them.

use std::collections::BTreeSet;
use std::fs;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// A list of CPUs. The threads of one physical core are adjacent, so that tasks rarely share a core.
pub struct Cpus(pub Vec<usize>);

impl Cpus {
    pub fn of_this_process() -> Self {
        Self::of(0)
    }

    pub fn of(pid: u32) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(pid as i32)).unwrap_or_default();
        let mut cpus: Vec<usize> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        cpus.sort_by_cached_key(|&cpu| first_sibling(cpu).unwrap_or(cpu));
        Self(cpus)
    }

    /// As a cpuset takes them.
    pub fn list(cpus: &[usize]) -> String {
        Vec::from_iter(cpus.iter().map(usize::to_string)).join(",")
    }

    pub fn pin_this_process(&self) -> nix::Result<()> {
        self.pin(0)
    }

    pub fn pin(&self, thread: u32) -> nix::Result<()> {
        let mut set = CpuSet::new();
        self.0.iter().try_for_each(|&cpu| set.set(cpu))?;
        sched_setaffinity(Pid::from_raw(thread as i32), &set)
    }

    /// Chooses `count` free CPUs: an even share from those `near` each of the task's GPUs, then any. Returns none if
    /// too few are free, which happens only on a simulated node that offers more than its host has.
    pub fn choose(&self, count: usize, near: &[&[usize]], taken: &BTreeSet<usize>) -> Vec<usize> {
        let mut free: Vec<usize> = self.0.iter().copied().filter(|cpu| !taken.contains(cpu)).collect();
        if free.len() < count {
            return Vec::new();
        }
        let mut chosen = Vec::new();
        for (done, near) in near.iter().enumerate().map(|(at, each)| ((at + 1) * count / near.len(), each)) {
            chosen.extend(free.extract_if(.., |cpu| near.contains(cpu)).take(done - chosen.len()).collect::<Vec<_>>());
        }
        // Take the rest from the end of the list, since tasks with GPUs take from the start.
        free.reverse();
        free.sort_by_key(|cpu| !near.iter().any(|near| near.contains(cpu)));
        chosen.extend(&free[..count - chosen.len()]);
        chosen.sort_unstable();
        chosen
    }
}

fn first_sibling(cpu: usize) -> Option<usize> {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()?;
    list.split([',', '-', '\n']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_near_the_gpus_while_those_last_and_are_never_shared() {
        // Two sockets of two cores, with two threads each.
        let (cpus, left, right) = (Cpus(vec![0, 4, 1, 5, 2, 6, 3, 7]), &[0, 1, 4, 5][..], &[2, 3, 6, 7][..]);
        let choose =
            |count, near: &[&[usize]], taken: &[usize]| cpus.choose(count, near, &taken.iter().copied().collect());
        assert_eq!(choose(2, &[right], &[]), [2, 6]);
        assert_eq!(choose(4, &[left, right], &[]), [0, 2, 4, 6]);
        assert_eq!(choose(3, &[left], &[0, 4]), [1, 5, 7]);
        assert_eq!(choose(2, &[], &[7]), [3, 6]);
        assert_eq!(choose(2, &[left], &[0, 1, 2, 3, 4, 5, 6]), [0; 0]);
    }
}
