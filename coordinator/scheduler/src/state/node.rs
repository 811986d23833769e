//! One node: its hardware, and how much of it is promised and occupied. Snapshots store the unskipped fields.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::wire::AgentId;
use neap_spec::hardware::{Fault, Gpu, GpuCondition, Hardware, MOST_GPUS_PER_NODE};
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::job::Shape;
use neap_spec::labels::satisfies;
use neap_spec::states::Tier;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{GpuSet, Resources};

/// Ways to count a node's room. Each has at least as much as the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Neither promised nor occupied: a task could start here now.
    Idle,
    /// Free, or being freed, and promised to nobody.
    Unpromised,
    WithoutSurplus,
    /// As if all surplus and preemptible training were gone.
    WithoutBorrowers,
    /// As if only inference minimums were left.
    WithoutTraining,
}

impl Level {
    pub const ALL: [Self; 5] =
        [Self::Idle, Self::Unpromised, Self::WithoutSurplus, Self::WithoutBorrowers, Self::WithoutTraining];

    /// The most room that work of a tier can get, by preemption.
    pub fn within_reach_of(tier: Tier) -> Self {
        match tier {
            Tier::Guaranteed | Tier::Minimum => Self::WithoutBorrowers,
            Tier::Preemptible => Self::WithoutSurplus,
            Tier::Surplus => Self::Unpromised,
        }
    }

    fn tiers(self) -> &'static [Tier] {
        const BY_FIRMNESS: &[Tier] = &[Tier::Minimum, Tier::Guaranteed, Tier::Preemptible, Tier::Surplus];
        match self {
            Self::Idle | Self::Unpromised => BY_FIRMNESS,
            Self::WithoutSurplus => &BY_FIRMNESS[..3],
            Self::WithoutBorrowers => &BY_FIRMNESS[..2],
            Self::WithoutTraining => &BY_FIRMNESS[..1],
        }
    }
}

/// A GPU keeps its slot by UUID, whatever index the driver gives it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub gpu: Gpu,
    /// False once the card has been taken out.
    pub present: bool,
    pub drained: bool,
    /// The fault that it had when it was last undrained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cleared: Option<Fault>,
}

impl Slot {
    /// Why work on it cannot go on.
    pub fn failure(&self) -> Option<&str> {
        let fault = self.gpu.fault.as_ref().filter(|_| self.gpu.fault != self.cleared);
        fault.map(|fault| fault.reason.as_str()).or((self.gpu.condition == GpuCondition::Lost).then_some(Fault::LOST))
    }

    pub fn set_drained(&mut self, drained: bool) {
        self.drained = drained;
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
    /// As last reported.
    pub hardware: Hardware,
    pub slots: Vec<Slot>,
    pub agent: AgentId,
    pub online: bool,
    pub absent: bool,
    /// It is kept only for the history of its tasks.
    pub removed: bool,
    pub drained: bool,
    pub drain_reason: Option<String>,
    /// How many launches in a row have failed through its own fault.
    pub faults: u32,
    /// Whose launches those were.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub faulted_users: BTreeSet<Arc<str>>,
    /// Tasks that were given up in its silence and may still run, with their grace. Its commands stop them.
    pub written_off: BTreeMap<TaskId, Duration>,
    /// The slots that are in service.
    #[serde(skip)]
    usable: GpuSet,
    #[serde(skip)]
    pub tasks: BTreeSet<TaskId>,
    /// Placed, less what is stopping, by [`Tier`]. Placing a task needs room here.
    #[serde(skip)]
    pub promised: [Resources; 4],
    /// Told to start, and not yet known to be gone. Starting a task needs room here.
    #[serde(skip)]
    pub occupied: Resources,
    /// The idle room just before each time that it grew: what `grow_delay` is measured against.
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
            faults: 0,
            faulted_users: BTreeSet::new(),
            written_off: BTreeMap::new(),
            usable: GpuSet::default(),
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
        for slot in &mut self.slots {
            slot.present = gpus.iter().any(|gpu| gpu.uuid == slot.gpu.uuid);
        }
        let in_use = (self.load(Level::Unpromised) + self.occupied).gpus;
        for gpu in gpus {
            let new = Slot { gpu: gpu.clone(), present: true, drained: false, cleared: None };
            let is_vacant = |&at: &usize| !self.slots[at].present && !in_use.slots().any(|slot| slot == at);
            if let Some(known) = self.slots.iter().position(|slot| slot.gpu.uuid == gpu.uuid) {
                self.slots[known].gpu = new.gpu;
            } else if self.slots.len() < MOST_GPUS_PER_NODE {
                self.slots.push(new);
            } else if let Some(vacant) = (0..self.slots.len()).find(is_vacant) {
                self.slots[vacant] = new;
            }
        }
    }

    pub fn clear_faults(&mut self) {
        (self.faults, self.faulted_users) = Default::default();
    }

    pub fn takes_tasks(&self) -> bool {
        self.online && !self.drained
    }

    pub fn present_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.slots.iter().filter(|slot| slot.present).map(|slot| &slot.gpu)
    }

    fn gpus_where(&self, is_wanted: impl Fn(&Slot) -> bool) -> GpuSet {
        (0..self.slots.len()).filter(|&at| is_wanted(&self.slots[at])).collect()
    }

    /// Call after each change.
    pub(super) fn recount_gpus(&mut self) {
        self.usable = self.gpus_where(Slot::is_in_service);
    }

    /// The hardware that new tasks may be given.
    pub fn in_service(&self) -> Resources {
        if !self.takes_tasks() {
            return Resources::default();
        }
        Resources { gpus: self.usable, cores: self.hardware.cores.into(), memory: self.hardware.memory }
    }

    /// What a task could start on now, whoever it is promised to.
    pub fn unoccupied(&self) -> Resources {
        self.in_service() - self.occupied
    }

    pub fn load(&self, level: Level) -> Resources {
        level.tiers().iter().map(|&tier| self.promised[tier as usize]).sum()
    }

    pub fn room(&self, level: Level) -> Resources {
        self.room_after(level, Resources::default())
    }

    /// The room if `freed`, which is part of the level's load, were gone.
    pub fn room_after(&self, level: Level, freed: Resources) -> Resources {
        let in_service = self.in_service();
        let room = in_service - (self.load(level) - freed);
        if level == Level::Idle { room.common(in_service - (self.occupied - freed)) } else { room }
    }

    /// `room` without the GPUs of other models than the shape asks for, or nothing if a label or capability is missing.
    pub fn suiting(&self, shape: &Shape, room: Resources) -> Resources {
        if !satisfies(&self.hardware.labels, &shape.constraint)
            || !self.hardware.capabilities.contains(shape.capabilities)
        {
            return Resources::default();
        }
        if shape.accepts_any_model() {
            return room;
        }
        Resources { gpus: room.gpus.common(self.gpus_where(|slot| shape.accepts(&slot.gpu.model))), ..room }
    }

    pub fn capacity(&self, shape: &Shape, room: Resources) -> u64 {
        self.suiting(shape, room).capacity(shape)
    }

    pub fn fits(&self, shape: &Shape, level: Level) -> bool {
        self.capacity(shape, self.room(level)) > 0
    }

    /// The room that has been idle for the whole of `delay`.
    pub fn spare(&self, now: Time, delay: Duration) -> Resources {
        self.history_within(now, delay).fold(self.room(Level::Idle), |spare, &(_, before)| spare.common(before))
    }

    /// When [`Self::spare`] may next grow by itself.
    pub fn next_spare(&self, now: Time, delay: Duration) -> Option<Time> {
        self.history_within(now, delay).next().map(|&(at, _)| at + delay)
    }

    fn history_within(&self, now: Time, delay: Duration) -> impl Iterator<Item = &(Time, Resources)> {
        self.history.iter().filter(move |(at, _)| *at + delay > now)
    }

    /// Call after each change, with the idle room from before it.
    pub fn remember(&mut self, before: Resources, now: Time, delay: Duration) {
        if before.covers(self.room(Level::Idle)) {
            return;
        }
        // A short history is kept whole, so that it still serves if the delay is raised.
        let is_long = self.history.len() > 32;
        self.history.retain(|&(at, older)| !older.covers(before) && (!is_long || at + delay > now));
        self.history.push((now, before));
    }
}
