//! Nodes and their GPUs.

use neap_protocol::api::{GpuShareView, GpuState, GpuView, NodeState, NodeView};
use neap_protocol::wire::AgentId;
use neap_spec::hardware::{Gpu, GpuActivity, GpuCondition};
use neap_spec::ids::{NodeName, TaskId};

use crate::state::{Node, NodeId, Slot, State, Task};

/// The registered nodes. What only reports carry (activity, the note and the report's age) is left empty.
pub fn node_views(state: &State) -> Vec<NodeView> {
    state.nodes().ids().map(|id| node_view(state, id)).collect()
}

pub fn node_view(state: &State, id: NodeId) -> NodeView {
    let node = &state.nodes()[id];
    let present = node.slots.iter().enumerate().filter(|(_, slot)| slot.present);
    let mut gpus: Vec<GpuView> = present.map(|(at, slot)| gpu_view(state, id, at, slot)).collect();
    gpus.sort_by_key(|gpu| gpu.index);
    let reservation = state.active_reservation(id);
    let maintenance = reservation.filter(|_| node.in_maintenance).map(|(name, each)| {
        let reason = each.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("in the maintenance {name} until {}{reason}", each.until.rfc3339())
    });
    let planned =
        state.advance_reservations().iter().filter(|(_, each)| !each.has_begun && each.nodes.contains(&node.name));
    NodeView {
        name: node.name.clone(),
        state: match (node.online, node.is_closed()) {
            (false, _) => NodeState::Silent,
            (true, true) => NodeState::Drained,
            (true, false) => NodeState::Ready,
        },
        drained: node.drained,
        drain_reason: node.drain_reason.clone().into_iter().chain(maintenance).reduce(|own, more| own + "; " + &more),
        drain_at: state.planned_drains().get(&id).map(|at| at.rfc3339()),
        reserved_for: state.reserved_for(id),
        reservation: reservation.map(|(name, _)| name.clone()),
        next_reservation: planned.min_by_key(|(_, each)| each.from).map(|(name, _)| name.clone()),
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
        awaiting_driver: false,
        reported_seconds_ago: None,
    }
}

pub fn node_view_of(state: &State, name: &NodeName) -> Option<NodeView> {
    state.nodes().find(name).map(|id| node_view(state, id))
}

/// The node's GPUs that a running task holds, with that task.
pub fn gpus_at_work<'a>(state: &'a State, node: &NodeName) -> impl Iterator<Item = (&'a Gpu, TaskId)> {
    let running = state.occupying(node).filter(|task| task.running_since.is_some());
    running.flat_map(|task| {
        task.resources.slots().slots().map(|slot| (&state.nodes()[task.node].slots[slot].gpu, task.id))
    })
}

/// The UUIDs of the node's GPUs that are drained or faulty, and so wait for an administrator.
pub fn gpus_out_of_service(state: &State, node: &NodeName) -> Vec<String> {
    let Some(id) = state.nodes().find(node) else { return Vec::new() };
    state.nodes()[id].slots_out_of_service().slots().map(|at| state.nodes()[id].slots[at].gpu.uuid.clone()).collect()
}

fn gpu_view(state: &State, node: NodeId, at: usize, slot: &Slot) -> GpuView {
    let holders = || state.tasks_on(node).filter(|task| task.resources.units(at) > 0);
    let holder = holders().max_by_key(|task| task.is_occupying());
    let share = |task: &Task| {
        Some(GpuShareView {
            job: task.job,
            tier: task.effective_tier(),
            memory_bytes: state.spec(task.job).shape.gpu_memory()?,
        })
    };
    let reason = slot.failure().or(match slot.gpu.condition {
        GpuCondition::Dirty => Some("memory is still in use after its last task; reset it with `nvidia-smi -r`"),
        GpuCondition::Mig => Some("MIG is enabled, so only its instances are given out"),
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
            GpuCondition::Usable if !state.nodes()[node].online => GpuState::Unknown,
            GpuCondition::Usable if slot.drained || state.nodes()[node].is_closed() => GpuState::Drained,
            GpuCondition::Usable => GpuState::Free,
        },
        reason: reason
            .into_iter()
            .chain(obstacle)
            .chain(slot.drain_reason.as_deref())
            .map(str::to_owned)
            .reduce(|cause, more| cause + ", and " + &more),
        drained: slot.drained,
        job: holder.map(|task| task.job),
        tier: holder.map(Task::effective_tier),
        mig: slot.gpu.instance.as_ref().map(|instance| instance.profile.clone()),
        shares: holders().filter(|task| task.is_occupying()).filter_map(share).collect(),
        idle_seconds: None,
        activity: GpuActivity::default(),
    }
}

/// Whether a node is registered and in service, according to the journal.
pub struct Presence<'a> {
    pub name: &'a NodeName,
    pub agent: &'a AgentId,
    pub online: bool,
    pub absent: bool,
    pub removed: bool,
    pub drained: bool,
    pub has_tasks: bool,
}

impl<'a> Presence<'a> {
    fn of(node: &'a Node) -> Self {
        let Node { name, online, absent, removed, .. } = node;
        let (agent, has_tasks) = (&node.agent, node.occupied.cores > 0);
        Self { name, agent, online: *online, absent: *absent, removed: *removed, drained: node.is_closed(), has_tasks }
    }
}

pub fn presences(state: &State) -> impl ExactSizeIterator<Item = Presence<'_>> {
    state.nodes().all().iter().map(|node| Presence::of(node))
}

pub fn presence<'a>(state: &'a State, name: &NodeName) -> Option<Presence<'a>> {
    state.nodes().find(name).map(|id| Presence::of(&state.nodes()[id]))
}
