//! Slurm counts resources for each task, GPU, node or job. neap counts them for each node.

use neap_spec::problem::Problem;
use neap_spec::request::JobRequest;
use neap_spec::slurm::CORES_PER_TASK;
use neap_spec::text::counted;

use crate::problems::problem;

/// Amounts that depend on one another, so they are worked out last. A `usize` is a line.
#[derive(Default)]
pub struct Amounts {
    pub gpus_in_all: Option<(usize, u32)>,
    pub gpus_per_task: Option<u32>,
    pub tasks_in_all: Option<(usize, u32)>,
    pub tasks_per_node: Option<(usize, u32)>,
    pub cores_per_task: Option<u32>,
    pub cores_per_gpu: Option<u32>,
    pub memory_per_core: Option<u64>,
    pub memory_per_gpu: Option<u64>,
}

impl Amounts {
    pub fn divide_among_nodes(
        self,
        request: &mut JobRequest,
        overrides: &JobRequest,
        remarks: &mut Vec<Problem>,
    ) -> Result<(), Problem> {
        if let (None, Some((_, all)), Some((_, each @ 1..))) = (request.nodes, self.tasks_in_all, self.tasks_per_node) {
            request.nodes = Some(all.div_ceil(each));
        }
        let nodes = overrides.nodes.or(request.nodes).unwrap_or(1).max(1);
        let tasks = self.tasks_per_node.or(self.tasks_in_all.map(|(at, all)| (at, all.div_ceil(nodes))));
        if let Some((at, tasks @ 2..)) = tasks {
            let text = format!(
                "each node gets the resources of {tasks} tasks, and runs the script once; torchrun starts a process for each GPU"
            );
            remarks.push(problem(at, text));
        }
        let tasks = tasks.map_or(1, |(_, tasks)| tasks.max(1));
        request.gpus = request.gpus.or(self.gpus_per_task.map(|each| each.saturating_mul(tasks)));
        if let Some((at, all)) = self.gpus_in_all.filter(|_| overrides.gpus.is_none()) {
            if request.gpus.map_or(all % nodes != 0, |each| each.checked_mul(nodes) != Some(all)) {
                let (all, nodes) = (counted(all, "GPU"), counted(nodes, "node"));
                return Err(problem(
                    at,
                    format!("--gpus: {all} in all do not come out even on {nodes}; give only --gpus-per-node"),
                ));
            }
            request.gpus = Some(all / nodes);
        }
        let gpus = overrides.gpus.or(request.gpus).unwrap_or(0);
        let by_gpus = self.cores_per_gpu.map(|each| each.saturating_mul(gpus).max(1));
        let by_tasks = || (tasks > 1 || self.memory_per_core.is_some()).then_some(tasks);
        request.cores = self.cores_per_task.map(|each| each.saturating_mul(tasks)).or(by_gpus).or_else(by_tasks);
        let cores = overrides.cores.or(request.cores).unwrap_or(1);
        let by_cores = self.memory_per_core.map(|each| each.saturating_mul(cores.into()));
        request.memory_bytes =
            request.memory_bytes.or(by_cores).or(self.memory_per_gpu.map(|each| each.saturating_mul(gpus.into())));
        if tasks > 1 && overrides.cores.is_none() {
            request.env.push((CORES_PER_TASK.into(), Some((cores / tasks).max(1).to_string().as_str().into())));
        }
        if gpus == 0 {
            request.gpu_model = None;
        }
        Ok(())
    }
}
