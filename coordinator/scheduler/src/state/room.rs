//! Amounts of one node's hardware.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use neap_spec::amount::Amount;
use neap_spec::job::Shape;
use serde::{Deserialize, Serialize};

use super::GpuParts;

/// Some of a node's GPUs: bit `n` is the node's slot `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct GpuSet(u64);

impl GpuSet {
    pub fn of(slot: usize) -> Self {
        Self(1 << slot)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn slots(self) -> impl Iterator<Item = usize> {
        (0..64 - self.0.leading_zeros() as usize).filter(move |slot| self.0 >> slot & 1 == 1)
    }

    pub fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl FromIterator<usize> for GpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(slots: I) -> Self {
        Self(slots.into_iter().fold(0, |bits, slot| bits | 1 << slot))
    }
}

impl Add for GpuSet {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + (other - self).0)
    }
}

impl Sub for GpuSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// Its parts make it large, so code that runs for every node changes it in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// The GPUs that are in this whole.
    pub gpus: GpuSet,
    #[serde(default, skip_serializing_if = "GpuParts::is_empty")]
    pub parts: GpuParts,
    pub cores: u64,
    pub memory: u64,
}

impl Resources {
    pub fn new(gpus: GpuSet, cores: u64, memory: u64) -> Self {
        Self { gpus, parts: GpuParts::default(), cores, memory }
    }

    /// The GPUs of which this has all or a part.
    pub fn slots(&self) -> GpuSet {
        self.gpus + self.parts.slots()
    }

    /// How much of a GPU this has, in the units of [`Amount`].
    pub fn units(&self, slot: usize) -> u64 {
        if self.gpus.overlaps(GpuSet::of(slot)) { Amount::WHOLE } else { self.parts.get(slot) }
    }

    pub fn set_units(&mut self, slot: usize, units: u64) {
        self.gpus = if units >= Amount::WHOLE { self.gpus + GpuSet::of(slot) } else { self.gpus - GpuSet::of(slot) };
        self.parts.set(slot, units);
    }

    pub fn gpus_only(self) -> Self {
        Self { cores: 0, memory: 0, ..self }
    }

    pub fn remove_gpus(&mut self, whole: GpuSet, parts: GpuSet) {
        self.gpus = self.gpus - whole;
        self.parts.slots().common(parts).slots().for_each(|slot| self.parts.set(slot, 0));
    }

    /// Combines each amount with the other's. `whole` is the result for the GPUs that neither has a part of.
    #[inline]
    fn combine(&mut self, other: &Self, whole: GpuSet, combine: impl Fn(u64, u64) -> u64) {
        let split = self.parts.slots() + other.parts.slots();
        split.slots().for_each(|slot| self.set_units(slot, combine(self.units(slot), other.units(slot))));
        self.gpus = self.gpus.common(split) + (whole - split);
        (self.cores, self.memory) = (combine(self.cores, other.cores), combine(self.memory, other.memory));
    }

    pub fn keep_common(&mut self, other: &Self) {
        self.combine(other, self.gpus.common(other.gpus), u64::min);
    }

    /// The resources that are in both.
    pub fn common(mut self, other: Self) -> Self {
        self.keep_common(&other);
        self
    }

    /// Whether the GPUs have room for `other` beside this load.
    pub fn leaves_gpus_for(&self, other: &Self) -> bool {
        self.slots().common(other.slots()).slots().all(|slot| self.units(slot) + other.units(slot) <= Amount::WHOLE)
    }

    pub fn covers(self, other: Self) -> bool {
        self.common(other) == other
    }

    /// How many tasks of a shape fit, given the number of GPUs or shares that there is room for.
    pub fn capacity(&self, shape: &Shape, gpus: u64) -> u64 {
        let times = |have: u64, need: u64| have.checked_div(need).unwrap_or(u64::MAX);
        times(gpus, shape.gpus.into())
            .min(if shape.exclusive { 1 } else { u64::MAX })
            .min(times(self.cores, shape.cores.into()))
            .min(times(self.memory, shape.memory))
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, self.gpus + other.gpus, u64::saturating_add);
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self += &other;
        self
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

/// Subtraction stops at zero, because a node may come back with less hardware than is placed on it.
impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, self.gpus - other.gpus, u64::saturating_sub);
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(mut self, other: Self) -> Self {
        self -= &other;
        self
    }
}
