//! Nodes and their GPUs.

use neap_protocol::api::{GpuState, GpuView, NodeState, NodeView};
use neap_spec::hardware::{Gpu, GpuActivity, GpuCondition};
use neap_spec::ids::{NodeName, TaskId};

use crate::state::{GpuSet, NodeId, Slot, State};

impl State {
    /// What only reports carry (activity, the note and the report's age) is left empty.
    pub fn node_views(&self) -> Vec<NodeView> {
        self.nodes.ids().map(|id| self.node_view(id)).collect()
    }

    pub fn node_view(&self, id: NodeId) -> NodeView {
        let node = &self.nodes[id];
        let present = node.slots.iter().enumerate().filter(|(_, slot)| slot.present);
        let mut gpus: Vec<GpuView> = present.map(|(at, slot)| self.gpu_view(id, at, slot)).collect();
        gpus.sort_by_key(|gpu| gpu.index);
        NodeView {
            name: node.name.clone(),
            state: match (node.online, node.drained) {
                (false, _) => NodeState::Silent,
                (true, true) => NodeState::Drained,
                (true, false) => NodeState::Ready,
            },
            drained: node.drained,
            drain_reason: node.drain_reason.clone(),
            drain_at: self.planned_drains.get(&id).map(|at| at.rfc3339()),
            reserved_for: self.reservations.iter().find(|(_, each)| each.seats.contains_key(&id)).map(|(&job, _)| job),
            labels: node.hardware.labels.clone(),
            simulated: node.hardware.simulated,
            address: node.hardware.address.clone(),
            cores: node.hardware.cores,
            cores_used: node.occupied.cores,
            memory_bytes: node.hardware.memory,
            memory_used_bytes: node.occupied.memory,
            gpus,
            unenforced: node.hardware.unenforced.clone(),
            note: None,
            reported_seconds_ago: None,
        }
    }

    pub fn node_view_of(&self, name: &NodeName) -> Option<NodeView> {
        self.nodes.find(name).map(|id| self.node_view(id))
    }

    /// The node's GPUs that a running task holds, with that task.
    pub fn gpus_at_work(&self, node: &NodeName) -> impl Iterator<Item = (&Gpu, TaskId)> {
        let tasks = self.nodes.find(node).into_iter().flat_map(|node| self.tasks_on(node));
        tasks
            .filter(|task| task.running_since.is_some())
            .flat_map(|task| task.resources.gpus.slots().map(|slot| (&self.nodes[task.node].slots[slot].gpu, task.id)))
    }

    /// The UUIDs of those that are drained or faulty, and so wait for an administrator.
    pub fn gpus_out_of_service(&self, node: &NodeName) -> Vec<String> {
        let Some(id) = self.nodes.find(node) else { return Vec::new() };
        self.slots_out_of_service(id).slots().map(|at| self.nodes[id].slots[at].gpu.uuid.clone()).collect()
    }

    pub(crate) fn slots_out_of_service(&self, id: NodeId) -> GpuSet {
        let node = &self.nodes[id];
        let is_out = |slot: &Slot| slot.present && (node.drained || slot.drained || slot.failure().is_some());
        (0..node.slots.len()).filter(|&at| is_out(&node.slots[at])).collect()
    }

    fn gpu_view(&self, node: NodeId, at: usize, slot: &Slot) -> GpuView {
        let holders = self.tasks_on(node).filter(|task| task.resources.gpus.slots().any(|each| each == at));
        let holder = holders.max_by_key(|task| task.is_occupying());
        let reason = slot.failure().or(match slot.gpu.condition {
            GpuCondition::Dirty => Some("memory is still in use after its last task; reset it with `nvidia-smi -r`"),
            GpuCondition::Mig => Some("MIG is enabled, and neap gives out only whole GPUs"),
            _ => None,
        });
        let obstacle = slot.gpu.obstacle.as_deref().filter(|_| slot.gpu.condition == GpuCondition::Unready);
        GpuView {
            index: slot.gpu.index,
            uuid: slot.gpu.uuid.clone(),
            model: slot.gpu.model.clone(),
            memory: slot.gpu.memory,
            state: match slot.gpu.condition {
                GpuCondition::Lost => GpuState::Lost,
                _ if slot.failure().is_some() => GpuState::Faulty,
                GpuCondition::Unready => GpuState::Faulty,
                GpuCondition::Foreign => GpuState::Foreign,
                GpuCondition::Dirty => GpuState::Dirty,
                GpuCondition::Mig => GpuState::Mig,
                GpuCondition::Stuck => GpuState::Stuck,
                GpuCondition::Unknown => GpuState::Unknown,
                GpuCondition::Usable if holder.is_some() => GpuState::Busy,
                GpuCondition::Usable if !self.nodes[node].online => GpuState::Unknown,
                GpuCondition::Usable if slot.drained || self.nodes[node].drained => GpuState::Drained,
                GpuCondition::Usable => GpuState::Free,
            },
            reason: reason
                .into_iter()
                .chain(obstacle)
                .map(str::to_owned)
                .reduce(|cause, more| cause + ", and " + &more),
            drained: slot.drained,
            job: holder.map(|task| task.job),
            tier: holder.map(|task| task.tier),
            idle_seconds: None,
            activity: GpuActivity::default(),
        }
    }
}
