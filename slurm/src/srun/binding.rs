//! `--gpu-bind`: which of a step's GPUs on a node each of its tasks sees.

use anyhow::{Context, Result, bail, ensure};
use neap_protocol::api::MAX_PROCESSES_PER_NODE;

use crate::options::Options;
use crate::units::parse_count;

#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    /// Every task sees them all.
    None,
    GpusPerTask(u32),
    TasksPerGpu(u32),
    /// The GPUs of each task in turn. The list repeats.
    Listed(Vec<Vec<u32>>),
}

impl Binding {
    pub fn of(options: &Options) -> Result<Self> {
        if let Some(binding) = options.parsed("gpu-bind", Self::parse)? {
            return Ok(binding);
        }
        let per_task = options.gpus("gpus-per-task")?.map(|gpus| gpus.count).filter(|&count| count > 0);
        let per_gpu = options.count("ntasks-per-gpu")?.map(Self::TasksPerGpu);
        Ok(per_task.map(Self::GpusPerTask).or(per_gpu).unwrap_or(Self::None))
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        let text = text.trim_start_matches("verbose").trim_start_matches(',');
        let positive =
            |text| parse_count(text).and_then(|count| (count > 0).then_some(count).context("give 1 or more"));
        Ok(match text.split_once(':').unwrap_or((text, "")) {
            // A task may run on any of the job's cores, so no GPU is closer than another.
            ("" | "none" | "closest", "") => Self::None,
            ("per_task", count) => Self::GpusPerTask(positive(count)?),
            ("single", count) => Self::TasksPerGpu(positive(count)?),
            ("map_gpu", list) => listed(list, |gpu| Some(vec![gpu.parse().ok()?]))?,
            ("mask_gpu", list) => listed(list, |mask| {
                let mask = u64::from_str_radix(mask.trim_start_matches("0x"), 16).ok()?;
                Some((0..u64::BITS).filter(|bit| mask >> bit & 1 == 1).collect())
            })?,
            _ => {
                bail!("\"{text:.40}\" is not a binding; use none, closest, per_task:N, single:N, map_gpu: or mask_gpu:")
            }
        })
    }

    /// Returns the positions, among the step's `gpus` on a node, for that node's task number `task`. `None` is all.
    pub fn gpus_of(&self, task: u32, gpus: u32) -> Result<Option<Vec<u32>>> {
        let positions: Vec<u32> = match self {
            _ if gpus == 0 => return Ok(None),
            Self::None => return Ok(None),
            &Self::GpusPerTask(each) => {
                (0..each.min(gpus + 1)).map(|gpu| task.saturating_mul(each).saturating_add(gpu)).collect()
            }
            Self::TasksPerGpu(tasks) => vec![task / tasks % gpus],
            Self::Listed(list) => list[task as usize % list.len()].clone(),
        };
        if let Some(missing) = positions.iter().find(|&&position| position >= gpus) {
            let last = gpus - 1;
            bail!(
                "--gpu-bind: a task is bound to GPU {missing}, and the step has GPUs 0 to {last} on its node; ask for \
                 more GPUs, or bind to those"
            );
        }
        Ok(Some(positions))
    }
}

/// Reads items such as `3` or `0*4`, which is four times `0`.
fn listed(list: &str, gpus: impl Fn(&str) -> Option<Vec<u32>>) -> Result<Binding> {
    let mut tasks = Vec::new();
    for item in list.split(',') {
        let (value, times) = item.split_once('*').unwrap_or((item, "1"));
        let gpus = gpus(value).with_context(|| format!("\"{value:.40}\" names no GPUs; write it like 0,1 or 0x3*2"))?;
        let room = MAX_PROCESSES_PER_NODE as usize - tasks.len();
        tasks.extend(std::iter::repeat_n(gpus, room.min(parse_count(times)? as usize)));
    }
    ensure!(!tasks.is_empty(), "the list is empty; name the GPUs of at least one task");
    Ok(Binding::Listed(tasks))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_binding_picks_among_the_steps_gpus() {
        let seen = |text, task| Binding::parse(text).and_then(|binding| binding.gpus_of(task, 4));
        for (text, task, expected) in [
            ("verbose,per_task:2", 1, &[2, 3][..]),
            ("single:2", 3, &[1]),
            ("single:1", 5, &[1]),
            ("map_gpu:3*2,1", 3, &[3]),
            ("mask_gpu:0x3,C", 1, &[2, 3]),
        ] {
            assert_eq!(seen(text, task).unwrap().unwrap(), expected, "{text}");
        }
        assert_eq!(seen("closest", 0).unwrap(), None);
        for text in ["per_task:3", "per_task:5", "map_gpu:4", "map_gpu:", "map_gpu:1*0", "single:0", "nearest"] {
            assert!(seen(text, 1).is_err(), "{text}");
        }
    }
}
