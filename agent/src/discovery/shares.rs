//! Stops a share that uses more of its GPU's memory than it asked for.

use neap_spec::units::format_size;

use super::nvml::{Origin, SeenGpu, SeenProcess};
use crate::processes;
use crate::tasks::Tasks;

/// `is_clean` says that no process of an ended task can still be listed.
pub fn stop_greedy_shares(seen: &SeenGpu, is_clean: bool, tasks: &mut Tasks) {
    let holders: Vec<_> = tasks.holders(&seen.gpu.uuid).collect();
    // In a container the driver's process ids mean nothing, so only a share that is alone can be measured.
    let has_all = is_clean && holders.len() == 1 && processes::has_own_pid_namespace();
    for (task, share) in holders.into_iter().filter_map(|(task, share)| Some((task, share?))) {
        let is_its = |process: &&SeenProcess| match process.origin {
            Origin::Task(its) => its == task,
            Origin::Unknown => has_all,
            Origin::Foreign => false,
        };
        let used: u64 = seen.processes.iter().flatten().filter(is_its).filter_map(|process| process.memory_used).sum();
        if used > share {
            let (index, share) = (seen.gpu.index, format_size(share));
            let used = Some(format_size(used)).filter(|used| *used != share).unwrap_or(format!("{used} bytes"));
            let remedy = "ask for more with --gpu-memory, or make the program take less";
            tasks.stop_at_once(
                task,
                format!("it used {used} of GPU {index}'s memory, and its share is {share}; {remedy}"),
            );
        }
    }
}
