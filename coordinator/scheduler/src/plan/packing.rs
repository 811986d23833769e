//! Packs shares onto as few GPUs as they can take.

use super::trial::PreemptionTrial;
use crate::state::{GpuSet, NodeId, ReclaimLevel, Resources};

impl PreemptionTrial<'_> {
    /// How many tasks fit on the node's GPUs that have shares already. It is 0 for a job that wants whole GPUs.
    pub(super) fn tasks_beside_shares(&self, id: NodeId) -> u64 {
        let shape = &self.request.demand.shape;
        if shape.gpu_memory().is_none() {
            return 0;
        }
        let open = Resources { gpus: GpuSet::default(), ..self.room(id) };
        self.state.nodes()[id].capacity(shape, open).min(self.capacities[&id])
    }

    /// Fills the GPUs that have shares, on every node, before it takes a free one.
    pub(super) fn pack(&self, nodes: &[NodeId], capacity: impl Fn(NodeId) -> u64) -> Vec<(NodeId, u64)> {
        let mut left = u64::from(self.request.demand.count);
        let mut counts: Vec<(NodeId, u64)> = nodes.iter().map(|&node| (node, 0)).collect();
        for may_take_free in [false, true] {
            for (node, tasks) in &mut counts {
                let most = capacity(*node).min(if may_take_free { u64::MAX } else { self.tasks_beside_shares(*node) });
                let added = (most - *tasks).min(left);
                (*tasks, left) = (*tasks + added, left - added);
            }
        }
        counts.retain(|&(_, tasks)| tasks > 0);
        counts
    }

    /// Gives each task the GPU with the least room that is enough, among those that need no further wait.
    pub(super) fn choose_shares(&self, id: NodeId, tasks: u64) -> Vec<(NodeId, GpuSet)> {
        let (node, shape) = (&self.state.nodes()[id], &self.request.demand.shape);
        let (mut room, mut soon) = (self.room(id), node.room_after(ReclaimLevel::Idle, self.freed(id)));
        let choose = |_| {
            let share_of = |slot| node.resources_for(shape, GpuSet::of(slot)).gpus_only();
            let fitting = room.slots().slots().filter(|&slot| room.covers(share_of(slot)));
            let slot = fitting.min_by_key(|&slot| (!soon.covers(share_of(slot)), room.units(slot)))?;
            (room, soon) = (room - share_of(slot), soon - share_of(slot));
            Some((id, GpuSet::of(slot)))
        };
        (0..tasks).filter_map(choose).collect()
    }
}
