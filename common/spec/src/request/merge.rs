//! How one request is laid over another.

use super::{JobRequest, RangeRequest, Totals};

impl JobRequest {
    /// Merges two requests: each option comes from `self` if it is given there, and otherwise from `base`.
    ///
    /// Flags go over a job file, and that over `#SBATCH` lines. An update or a rerun goes over the job's own request.
    pub fn merge(mut self, mut base: Self) -> Self {
        // Variables add up, and the last for a name wins.
        self.env.splice(..0, base.env.drain(..));
        // The following options only make sense together, so each group comes from one side.
        if self.command.is_some() {
            base.script = None;
        }
        if self.dependencies().next().is_some() {
            base.dependency_lists().into_iter().for_each(Vec::clear);
        }
        // Memory has one measure: a size for each task, core or GPU, or all of it.
        if self.asks_for_memory() {
            let Totals { memory_per_core, memory_per_gpu, all_memory, .. } = &mut base.totals;
            (base.memory_bytes, *memory_per_core, *memory_per_gpu, *all_memory) = Default::default();
        }
        // GPUs have one form: whole ones, a share, or MIG instances.
        if self.gpu_memory_bytes.is_some() || self.mig.is_some() || self.gpus == Some(0) {
            (base.gpu_memory_bytes, base.mig) = (None, None);
            base.gpus.take_if(|_| self.gpu_memory_bytes > Some(0));
        }
        if self.nodes.is_some() {
            base.max_nodes = None;
        }
        if self.run_once == Some(true) {
            (base.requeue, base.requeue_at_limit, base.retries) = Default::default();
        } else if self.asks_to_run_again() {
            base.run_once = None;
        }
        self.totals = self.totals.or(base.totals);
        self.range = self.range.merge(base.range);
        self.serving = self.serving.or(base.serving.clone());
        self.or(base)
    }

    fn asks_for_memory(&self) -> bool {
        let Totals { memory_per_core, memory_per_gpu, all_memory, .. } = self.totals;
        self.memory_bytes.or(memory_per_core).or(memory_per_gpu).is_some() || all_memory.is_some()
    }
}

impl RangeRequest {
    /// Each end comes whole from `self` if it is given there, in either unit, and otherwise from `base`.
    pub fn merge(self, mut base: Self) -> Self {
        if self.min_gpu.or(self.min_replicas).is_some() {
            (base.min_gpu, base.min_replicas) = (None, None);
        }
        if self.max_gpu.or(self.max_replicas).is_some() {
            (base.max_gpu, base.max_replicas) = (None, None);
        }
        self.or(base)
    }
}
