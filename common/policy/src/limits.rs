//! The five limits of an association.

use std::collections::BTreeMap;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Limit {
    #[serde(rename = "max_active_jobs")]
    ActiveJobs,
    #[serde(rename = "max_running_jobs")]
    RunningJobs,
    #[serde(rename = "max_nodes")]
    Nodes,
    #[serde(rename = "max_cores")]
    Cores,
    #[serde(rename = "max_gpus")]
    Gpus,
}

impl Limit {
    pub const ALL: [Self; 5] = [Self::ActiveJobs, Self::RunningJobs, Self::Nodes, Self::Cores, Self::Gpus];
    /// The limits on placed work. A job over one of these is held; one over `max_active_jobs` is refused.
    pub const HOLDING: [Self; 4] = [Self::RunningJobs, Self::Nodes, Self::Cores, Self::Gpus];

    /// Where the policy says nothing. Unfinished jobs take the coordinator's memory, so a runaway loop must end somewhere.
    pub fn built_in(self) -> Bound {
        if self == Self::ActiveJobs { Bound::AtMost(200_000) } else { Bound::Unlimited }
    }

    pub fn key(self) -> &'static str {
        match self {
            Self::ActiveJobs => "max_active_jobs",
            Self::RunningJobs => "max_running_jobs",
            Self::Nodes => "max_nodes",
            Self::Cores => "max_cores",
            Self::Gpus => "max_gpus",
        }
    }
}

/// The limits that one table of the policy sets.
pub type Limits = BTreeMap<Limit, Bound>;

/// GPUs, by words that a model's name may have. They are in lower case.
pub type ModelLimits = BTreeMap<String, Bound>;

/// Encoded as in the policy file: a number, or `"unlimited"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    AtMost(u32),
    Unlimited,
}

impl Bound {
    pub fn most(self) -> Option<u64> {
        match self {
            Self::AtMost(most) => Some(most.into()),
            Self::Unlimited => None,
        }
    }
}

impl Serialize for Bound {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::AtMost(most) => serializer.serialize_u32(*most),
            Self::Unlimited => serializer.serialize_str("unlimited"),
        }
    }
}

impl<'de> Deserialize<'de> for Bound {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrUnlimited)
    }
}

impl JsonSchema for Bound {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Bound".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "type": "integer", "minimum": 0, "maximum": u32::MAX }, { "const": "unlimited" }] })
    }
}

struct NumberOrUnlimited;

impl de::Visitor<'_> for NumberOrUnlimited {
    type Value = Bound;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a whole number from 0 to {}, or \"unlimited\"", u32::MAX)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Bound, E> {
        number.try_into().map(Bound::AtMost).map_err(|_| E::invalid_value(de::Unexpected::Unsigned(number), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Bound, E> {
        text.eq_ignore_ascii_case("unlimited")
            .then_some(Bound::Unlimited)
            .ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}
