//! One node: its hardware, and how much of it is promised and occupied.
//!
//! A node's *room* is its free GPUs, cores and memory. Snapshots store the fields that are not skipped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::wire::AgentId;
use neap_spec::hardware::{Fault, Gpu, GpuCondition, Hardware, MAX_GPUS_PER_NODE};
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::is_default;
use neap_spec::job::{NodeSize, Shape};
use neap_spec::labels::satisfies;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{GpuSet, Resources, Sharers};

/// How much of a node's work to count as reclaimed when measuring its room. Each level has at least the room of the one
/// before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReclaimLevel {
    /// Room that is neither promised nor occupied, so a task could start on it now.
    Idle,
    /// Room that is free or being freed, and is promised to no task.
    Unpromised,
    /// The room if all surplus replicas were gone.
    WithoutSurplus,
    /// The room if all surplus replicas and preemptible training were gone.
    WithoutPreemptible,
    /// The room if only inference minimums were left.
    WithoutTraining,
}

impl ReclaimLevel {
    pub const ALL: [Self; 5] =
        [Self::Idle, Self::Unpromised, Self::WithoutSurplus, Self::WithoutPreemptible, Self::WithoutTraining];

    /// The highest level that work of a tier can reach by preemption.
    pub fn within_reach_of(tier: Tier) -> Self {
        match tier {
            Tier::Guaranteed | Tier::Minimum => Self::WithoutPreemptible,
            Tier::Preemptible => Self::WithoutSurplus,
            Tier::Surplus => Self::Unpromised,
        }
    }

    /// The tiers whose work stays at this level.
    fn tiers(self) -> &'static [Tier] {
        const LAST_RECLAIMED_FIRST: &[Tier] = &[Tier::Minimum, Tier::Guaranteed, Tier::Preemptible, Tier::Surplus];
        match self {
            Self::Idle | Self::Unpromised => LAST_RECLAIMED_FIRST,
            Self::WithoutSurplus => &LAST_RECLAIMED_FIRST[..3],
            Self::WithoutPreemptible => &LAST_RECLAIMED_FIRST[..2],
            Self::WithoutTraining => &LAST_RECLAIMED_FIRST[..1],
        }
    }
}

/// One GPU of a node. A GPU keeps its slot by UUID, whatever index the driver gives it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub gpu: Gpu,
    /// False once the card has been taken out.
    pub present: bool,
    pub drained: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain_reason: Option<String>,
    /// The fault that the GPU had when it was last undrained, which is ignored from then on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cleared: Option<Fault>,
}

impl Slot {
    /// Why work on this GPU cannot go on.
    pub fn failure(&self) -> Option<&str> {
        let fault = self.gpu.fault.as_ref().filter(|_| self.gpu.fault != self.cleared);
        fault.map(|fault| fault.reason.as_str()).or((self.gpu.condition == GpuCondition::Lost).then_some(Fault::LOST))
    }

    /// Whether this is that GPU, or one of its MIG instances.
    pub fn is_within(&self, uuid: &str) -> bool {
        self.gpu.uuid == uuid || self.gpu.instance.as_ref().is_some_and(|instance| instance.parent == uuid)
    }

    pub fn set_drained(&mut self, drained: bool, reason: Option<String>) {
        (self.drained, self.drain_reason) = (drained, reason);
        if !drained {
            self.cleared.clone_from(&self.gpu.fault);
        }
    }

    fn is_in_service(&self) -> bool {
        self.present && !self.drained && self.gpu.condition == GpuCondition::Usable && self.failure().is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: NodeName,
    /// The hardware, as last reported.
    pub hardware: Hardware,
    pub slots: Vec<Slot>,
    /// The run of the agent that last reported.
    pub agent: AgentId,
    /// Whether the node reports, and is fit to take tasks.
    pub online: bool,
    /// Whether the node has left, or has been silent for `node_lost_after`.
    pub absent: bool,
    /// Whether the node has been removed. It is then kept only for the history of its tasks.
    pub removed: bool,
    pub drained: bool,
    /// Why the node is drained, or is to be.
    pub drain_reason: Option<String>,
    /// Whether an advance reservation for maintenance has the node now.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_maintenance: bool,
    /// How many launches in a row have failed through the node's fault.
    pub faults: u32,
    /// The users whose launches those were.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub faulted_users: BTreeSet<Arc<str>>,
    /// The tasks that were given up while the node was silent, each with its grace. They may still run, so the node is
    /// told to stop them.
    pub written_off: BTreeMap<TaskId, Duration>,
    /// The slots that are in service.
    #[serde(skip)]
    usable: GpuSet,
    /// The slots that are MIG instances.
    #[serde(skip)]
    instances: GpuSet,
    #[serde(skip)]
    pub sharers: Sharers,
    #[serde(skip)]
    pub tasks: BTreeSet<TaskId>,
    /// The resources of placed tasks that are not stopping, by [`Tier`]. A task is placed only beside these.
    #[serde(skip)]
    pub promised: [Resources; 4],
    /// The resources of tasks that have been told to start, and are not known to be gone. A task starts only beside
    /// these.
    #[serde(skip)]
    pub occupied: Resources,
    /// Each time that the idle room grew, with the room just before. `grow_delay` is measured against this.
    pub(super) history: Vec<(Time, Resources)>,
}

impl Node {
    pub fn new(name: NodeName, hardware: Hardware) -> Self {
        Self {
            name,
            hardware,
            slots: Vec::new(),
            agent: AgentId::default(),
            online: false,
            absent: false,
            removed: false,
            drained: false,
            drain_reason: None,
            in_maintenance: false,
            faults: 0,
            faulted_users: BTreeSet::new(),
            written_off: BTreeMap::new(),
            usable: GpuSet::default(),
            instances: GpuSet::default(),
            sharers: Sharers::default(),
            tasks: BTreeSet::new(),
            promised: Default::default(),
            occupied: Resources::default(),
            history: Vec::new(),
        }
    }

    pub fn set_hardware(&mut self, hardware: &Hardware) {
        self.hardware = hardware.clone();
        self.removed = false;
        let Some(gpus) = &hardware.gpus else {
            return self.slots.iter_mut().for_each(|slot| slot.gpu.condition = GpuCondition::Unknown);
        };
        let gpus = gpus.iter().chain(&hardware.instances);
        for slot in &mut self.slots {
            slot.present = gpus.clone().any(|gpu| gpu.uuid == slot.gpu.uuid);
        }
        let in_use = (self.load(ReclaimLevel::Unpromised) + self.occupied).slots();
        for gpu in gpus {
            let new = Slot { gpu: gpu.clone(), present: true, drained: false, drain_reason: None, cleared: None };
            let is_vacant = |&at: &usize| !self.slots[at].present && !in_use.slots().any(|slot| slot == at);
            if let Some(known) = self.slots.iter().position(|slot| slot.gpu.uuid == gpu.uuid) {
                self.slots[known].gpu = new.gpu;
            } else if self.slots.len() < MAX_GPUS_PER_NODE {
                self.slots.push(new);
            } else if let Some(vacant) = (0..self.slots.len()).find(is_vacant) {
                self.slots[vacant] = new;
            }
        }
    }

    pub fn clear_faults(&mut self) {
        (self.faults, self.faulted_users) = Default::default();
    }

    /// Whether the node is drained, or is in maintenance.
    pub fn is_closed(&self) -> bool {
        self.drained || self.in_maintenance
    }

    pub fn takes_tasks(&self) -> bool {
        self.online && !self.is_closed()
    }

    pub fn present_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.slots.iter().filter(|slot| slot.present).map(|slot| &slot.gpu)
    }

    /// The GPUs and MIG instances that could be given to tasks if all were in service.
    pub fn offered_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.present_gpus().filter(|gpu| gpu.condition != GpuCondition::Mig)
    }

    fn whole_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.offered_gpus().filter(|gpu| gpu.instance.is_none())
    }

    pub fn instances(&self) -> GpuSet {
        self.instances
    }

    /// What a task of this shape is given on these GPUs.
    pub fn resources_for(&self, shape: &Shape, gpus: GpuSet) -> Resources {
        let mut resources = match shape.exclusive {
            true => Resources::new(gpus, self.hardware.cores.into(), self.hardware.memory),
            false => Resources::new(gpus, shape.cores.into(), shape.memory),
        };
        for slot in gpus.slots().filter(|_| shape.fraction.is_some()) {
            resources.set_units(slot, shape.units_on(self.slots[slot].gpu.gpu_type()));
        }
        resources
    }

    fn gpus_where(&self, is_wanted: impl Fn(&Slot) -> bool) -> GpuSet {
        (0..self.slots.len()).filter(|&at| is_wanted(&self.slots[at])).collect()
    }

    /// The GPUs that are drained or faulty.
    pub fn slots_out_of_service(&self) -> GpuSet {
        self.gpus_where(|slot| slot.present && (self.is_closed() || slot.drained || slot.failure().is_some()))
    }

    /// Works out which GPUs are in service. Call this after each change.
    pub(super) fn recount_gpus(&mut self) {
        self.usable = self.gpus_where(Slot::is_in_service);
        self.instances = self.gpus_where(|slot| slot.gpu.instance.is_some());
    }

    /// The hardware that new tasks may be given.
    pub fn in_service(&self) -> Resources {
        if !self.takes_tasks() {
            return Resources::default();
        }
        Resources::new(self.usable, self.hardware.cores.into(), self.hardware.memory)
    }

    /// The room that no task occupies, whether or not it is promised.
    pub fn unoccupied(&self) -> Resources {
        let mut room = self.in_service();
        room -= &self.occupied;
        room
    }

    /// The resources of the promised tasks that stay at this level.
    pub fn load(&self, level: ReclaimLevel) -> Resources {
        let mut load = Resources::default();
        level.tiers().iter().for_each(|&tier| load += &self.promised[tier as usize]);
        load
    }

    pub fn room(&self, level: ReclaimLevel) -> Resources {
        let mut room = self.in_service();
        level.tiers().iter().for_each(|&tier| room -= &self.promised[tier as usize]);
        if level == ReclaimLevel::Idle {
            room.keep_common(&self.unoccupied());
        }
        room
    }

    /// The room if `freed`, which is part of the level's load, were gone.
    pub fn room_after(&self, level: ReclaimLevel, freed: Resources) -> Resources {
        let in_service = self.in_service();
        let room = in_service - (self.load(level) - freed);
        if level == ReclaimLevel::Idle { room.common(in_service - (self.occupied - freed)) } else { room }
    }

    /// The part of `room` that a shape can use: only GPUs of its model, and nothing if the node lacks one of its
    /// labels or its name is ruled out. An exclusive shape gets the whole node or nothing. A share gets a part of a GPU
    /// only beside those whom the policy allows.
    pub fn usable_by(&self, shape: &Shape, mut room: Resources) -> Resources {
        self.keep_usable(shape, &mut room);
        room
    }

    fn keep_usable(&self, shape: &Shape, room: &mut Resources) {
        if !satisfies(&self.hardware.labels, &shape.constraint)
            || !self.hardware.capabilities.contains(shape.capabilities)
            || !shape.accepts_node(&self.name)
            || shape.exclusive && !self.is_whole_for(shape, *room)
        {
            *room = Resources::default();
            return;
        }
        if shape.exclusive {
            return;
        }
        if shape.accepts_any_gpu() {
            return room.remove_gpus(self.instances, room.parts.slots());
        }
        let unsuited = self.gpus_where(|slot| !shape.accepts_gpu(slot.gpu.gpu_type()));
        let strangers = shape.share().map(|(_, owner)| self.sharers.strangers(owner, |each| each.is_promised));
        room.remove_gpus(unsuited, unsuited + strangers.unwrap_or(room.parts.slots()));
    }

    fn is_whole_for(&self, shape: &Shape, room: Resources) -> bool {
        let size = || NodeSize {
            gpus: self.whole_gpus().count() as u64,
            cores: self.hardware.cores.into(),
            memory: self.hardware.memory,
        };
        room.covers(self.in_service())
            && room.gpus.common(self.gpus_where(|slot| shape.accepts_gpu(slot.gpu.gpu_type()))).count() >= shape.gpus
            && shape.accepts_whole(size(), self.whole_gpus().map(Gpu::gpu_type))
    }

    /// How many tasks of a shape fit in `room` on this node.
    pub fn capacity(&self, shape: &Shape, mut room: Resources) -> u64 {
        self.keep_usable(shape, &mut room);
        let shares = |slot| room.units(slot) / shape.units_on(self.slots[slot].gpu.gpu_type());
        let gpus =
            if shape.fraction.is_some() { room.slots().slots().map(shares).sum() } else { room.gpus.count().into() };
        room.capacity(shape, gpus)
    }

    pub fn fits(&self, shape: &Shape, level: ReclaimLevel) -> bool {
        self.capacity(shape, self.room(level)) > 0
    }

    /// The room that has been idle for the whole of `delay`.
    pub fn spare(&self, now: Time, delay: Duration) -> Resources {
        self.history_within(now, delay).fold(self.room(ReclaimLevel::Idle), |spare, &(_, before)| spare.common(before))
    }

    /// When [`Self::spare`] may next grow by itself.
    pub fn next_spare(&self, now: Time, delay: Duration) -> Option<Time> {
        self.history_within(now, delay).next().map(|&(at, _)| at + delay)
    }

    fn history_within(&self, now: Time, delay: Duration) -> impl Iterator<Item = &(Time, Resources)> {
        self.history.iter().filter(move |(at, _)| *at + delay > now)
    }

    /// Records the idle room from before a change, if the change has made it grow. Call this after each change.
    pub fn note_idle_room(&mut self, before: Resources, now: Time, delay: Duration) {
        if before.covers(self.room(ReclaimLevel::Idle)) {
            return;
        }
        // A short history is kept whole, so that it still serves if the delay is raised.
        let is_long = self.history.len() > 32;
        self.history.retain(|&(at, older)| !older.covers(before) && (!is_long || at + delay > now));
        self.history.push((now, before));
    }
}
