//! Amounts of one node's hardware.

use std::iter::Sum;
use std::ops::{Add, Sub};

use neap_spec::job::Shape;
use serde::{Deserialize, Serialize};

/// Some of a node's GPUs: bit `n` is the node's slot `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct GpuSet(u64);

impl GpuSet {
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub gpus: GpuSet,
    pub cores: u64,
    pub memory: u64,
}

impl Resources {
    /// The resources that are in both.
    pub fn common(self, other: Self) -> Self {
        Self {
            gpus: self.gpus.common(other.gpus),
            cores: self.cores.min(other.cores),
            memory: self.memory.min(other.memory),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.common(other) == other
    }

    /// How many tasks of a shape fit, given that all of these GPUs suit it.
    pub fn capacity(self, shape: &Shape) -> u64 {
        let times = |have: u64, need: u64| have.checked_div(need).unwrap_or(u64::MAX);
        times(self.gpus.count().into(), shape.gpus.into())
            .min(if shape.exclusive { 1 } else { u64::MAX })
            .min(times(self.cores, shape.cores.into()))
            .min(times(self.memory, shape.memory))
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { gpus: self.gpus + other.gpus, cores: self.cores + other.cores, memory: self.memory + other.memory }
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

/// Subtraction stops at zero, because a node may come back with less hardware than is placed on it.
impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            gpus: self.gpus - other.gpus,
            cores: self.cores.saturating_sub(other.cores),
            memory: self.memory.saturating_sub(other.memory),
        }
    }
}
