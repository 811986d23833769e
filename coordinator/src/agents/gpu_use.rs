//! Each task's GPU utilisation, from the samples in agents' reports.

use std::collections::BTreeMap;

use neap_protocol::api::{GpuUse, TaskView};
use neap_scheduler::{State, view};
use neap_spec::hardware::{Gpu, GpuActivity};
use neap_spec::ids::TaskId;
use tokio::time::Instant;

use super::Agents;

/// Each GPU's samples, by UUID.
pub type SamplesByGpu = BTreeMap<String, Samples>;

pub struct Samples {
    task: TaskId,
    last: u32,
    sum: u64,
    count: u64,
    /// When the GPU was last seen busy, or else when the first sample was taken.
    busy_at: Instant,
    taken_at: Instant,
}

pub fn sample<'a>(
    mut earlier: SamplesByGpu,
    activity: &BTreeMap<String, GpuActivity>,
    held: impl Iterator<Item = (&'a Gpu, TaskId)>,
) -> SamplesByGpu {
    let now = Instant::now();
    let add = |(gpu, task): (&Gpu, TaskId)| {
        let last = activity.get(&gpu.uuid)?.utilisation?;
        let own = earlier.remove(&gpu.uuid).filter(|samples| samples.task == task);
        let (sum, count, busy_at) = own.map_or((0, 0, now), |own| (own.sum, own.count, own.busy_at));
        let busy_at = if last > 0 { now } else { busy_at };
        Some((
            gpu.uuid.clone(),
            Samples { task, last, sum: sum + u64::from(last), count: count + 1, busy_at, taken_at: now },
        ))
    };
    held.filter_map(add).collect()
}

impl Agents {
    pub(super) fn idle_seconds(&self, samples: &Samples) -> Option<u64> {
        Some(samples.taken_at - samples.busy_at).filter(|&idle| idle > self.idle_after).map(|idle| idle.as_secs())
    }

    pub fn gpu_use(&self, task: &TaskView, state: &State) -> Vec<GpuUse> {
        let is_current = task.exit.is_none() && self.is_reporting(&task.node);
        let Some(latest) = self.last_reports.get(&task.node).filter(|_| is_current) else { return Vec::new() };
        let describe = |(gpu, holder): (&Gpu, TaskId)| {
            let samples =
                latest.samples.get(&gpu.uuid).filter(|samples| holder == task.id && samples.task == task.id)?;
            Some(GpuUse {
                node: task.node.clone(),
                index: gpu.index,
                utilisation: samples.last,
                mean_utilisation: (samples.sum / samples.count) as u32,
                memory_used: latest.activity.get(&gpu.uuid)?.memory_used,
                memory: gpu.memory,
                idle_seconds: self.idle_seconds(samples),
            })
        };
        view::gpus_at_work(state, &task.node).filter_map(describe).collect()
    }
}
