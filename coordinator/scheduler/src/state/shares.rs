//! Shares of GPUs: how much of each GPU is meant, and who is on it.

use std::collections::BTreeMap;
use std::fmt;

use neap_policy::GpuSharing;
use neap_spec::amount::Amount;
use neap_spec::hardware::MAX_GPUS_PER_NODE;
use neap_spec::ids::TaskId;
use neap_spec::job::Association;
use serde::{Deserialize, Serialize};

use super::GpuSet;

/// Parts of some of a node's GPUs, in the units of [`Amount`]. Each is more than none of its GPU, and less than all.
#[derive(Clone, Copy, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u8, u16)>", into = "Vec<(u8, u16)>")]
pub struct GpuParts {
    /// The slots whose units are not zero. Most nodes have none, and then cost no look at `units`.
    slots: GpuSet,
    units: [u16; MAX_GPUS_PER_NODE],
}

impl GpuParts {
    pub fn slots(&self) -> GpuSet {
        self.slots
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn get(&self, slot: usize) -> u64 {
        self.units[slot].into()
    }

    pub(super) fn set(&mut self, slot: usize, units: u64) {
        let (only, is_a_part) = (GpuSet::of(slot), (1..Amount::WHOLE).contains(&units));
        self.units[slot] = if is_a_part { units as u16 } else { 0 };
        self.slots = if is_a_part { self.slots + only } else { self.slots - only };
    }
}

impl Default for GpuParts {
    fn default() -> Self {
        Self { slots: GpuSet::default(), units: [0; MAX_GPUS_PER_NODE] }
    }
}

impl PartialEq for GpuParts {
    fn eq(&self, other: &Self) -> bool {
        self.slots == other.slots && (self.is_empty() || self.units == other.units)
    }
}

impl fmt::Debug for GpuParts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Vec::from(*self).fmt(formatter)
    }
}

impl From<GpuParts> for Vec<(u8, u16)> {
    fn from(parts: GpuParts) -> Self {
        parts.slots.slots().map(|slot| (slot as u8, parts.units[slot])).collect()
    }
}

impl From<Vec<(u8, u16)>> for GpuParts {
    fn from(list: Vec<(u8, u16)>) -> Self {
        let mut parts = Self::default();
        let known = list.into_iter().filter(|&(slot, _)| usize::from(slot) < MAX_GPUS_PER_NODE);
        known.for_each(|(slot, units)| parts.set(slot.into(), units.into()));
        parts
    }
}

/// The live tasks of a node that have a share, and the policy's rule for who may be beside whom.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sharers {
    pub rule: GpuSharing,
    pub by_task: BTreeMap<TaskId, Sharer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sharer {
    pub gpu: GpuSet,
    pub owner: Association,
    pub is_promised: bool,
    pub is_occupying: bool,
}

impl Sharers {
    /// The GPUs on which a share that `counts` belongs to someone whom `owner` may not be beside.
    pub fn strangers(&self, owner: &Association, counts: impl Fn(&Sharer) -> bool) -> GpuSet {
        let strangers = self.by_task.values().filter(|each| counts(each) && !self.rule.allows(owner, &each.owner));
        strangers.fold(GpuSet::default(), |gpus, each| gpus + each.gpu)
    }
}
