//! Less than a GPU: a share of one GPU's memory, or a MIG instance.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::hardware::GpuType;
use crate::job::Association;
use crate::units::format_size;

/// What a task takes in place of each whole GPU.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fraction {
    pub kind: FractionKind,
    /// What each counts for in limits and quotas: the largest part of a GPU that it could be when it was submitted. It
    /// never runs where it would be a larger one, so a limit holds wherever it is placed.
    pub charge: Amount,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FractionKind {
    /// The owner decides whose shares may be on the same GPU.
    Share {
        memory: u64,
        owner: Association,
    },
    Instance {
        profile: String,
    },
}

impl Fraction {
    /// The part of this GPU, or of this instance's parent, that it would be. `None` if it cannot run there.
    pub fn size_on(&self, gpu: GpuType) -> Option<Amount> {
        let size = match (&self.kind, gpu.instance) {
            (FractionKind::Share { memory, .. }, None) => Amount::ratio(*memory, gpu.memory?),
            (FractionKind::Instance { profile }, Some((its, size))) if its.eq_ignore_ascii_case(profile) => size,
            _ => return None,
        };
        (size <= self.charge).then_some(size)
    }
}

/// `10G of a GPU`, or `MIG 1g.10gb`.
impl fmt::Display for FractionKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Share { memory, .. } => write!(formatter, "{} of a GPU", format_size(*memory)),
            Self::Instance { profile } => write!(formatter, "MIG {profile}"),
        }
    }
}
