//! The limits of an association, and their values.

use std::collections::BTreeMap;
use std::fmt;

use neap_spec::amount::Amount;
use neap_spec::job::Shape;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Defines [`Limit`] and its lists from the one table below.
macro_rules! define_limits {
    ($($list:ident: [$($variant:ident { key: $key:literal, built_in: $built_in:expr, help: $help:literal },)*],)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        pub enum Limit {
            $($(#[serde(rename = $key)] $variant,)*)*
        }

        impl Limit {
            pub const ALL: [Self; [$($($key,)*)*].len()] = [$($(Self::$variant,)*)*];
            $(pub const $list: [Self; [$($key,)*].len()] = [$(Self::$variant,)*];)*

            /// The limit's name in the policy file and in the API.
            pub fn key(self) -> &'static str {
                match self { $($(Self::$variant => $key,)*)* }
            }

            /// The value that applies where the policy sets none.
            pub fn built_in(self) -> Bound {
                match self { $($(Self::$variant => $built_in,)*)* }
            }

            /// The description of the limit's flag in `neap limits set`.
            pub fn help(self) -> &'static str {
                match self { $($(Self::$variant => $help,)*)* }
            }
        }
    };
}

// A row here gives a limit its key in the policy, its field in the API, its flag and its column in `neap limits`.
// `Limit::per_task` below says how the scheduler measures it. Show it in systemd/policy.toml too.
define_limits! {
    // A job over one of these is refused when it is submitted.
    REFUSING: [
        // Unfinished jobs take the coordinator's memory, so by default a runaway loop of submissions is stopped.
        ActiveJobs {
            key: "max_active_jobs", built_in: Bound::AtMost(200_000), help: "Unfinished jobs; one more is refused"
        },
    ],
    // These limit placed work, and a job over one is held. Queues may set them too.
    HOLDING: [
        RunningJobs { key: "max_running_jobs", built_in: Bound::Unlimited, help: "Placed jobs; one more is held" },
        Nodes { key: "max_nodes", built_in: Bound::Unlimited, help: "Nodes, summed over placed jobs" },
        Cores { key: "max_cores", built_in: Bound::Unlimited, help: "Cores, summed over placed jobs" },
        Gpus { key: "max_gpus", built_in: Bound::Unlimited, help: "GPUs, summed over placed jobs" },
    ],
}

/// The resources of one task.
#[derive(Clone, Copy)]
pub struct TaskSize {
    pub gpus: Amount,
    pub cores: u64,
    /// In bytes.
    pub memory: u64,
}

impl Limit {
    /// What one task counts towards this limit. Usage is the sum over tasks, so that a task can be subtracted again.
    pub fn per_task(self, task: TaskSize) -> u64 {
        match self {
            // The scheduler counts jobs and nodes itself.
            Self::ActiveJobs | Self::RunningJobs | Self::Nodes => 0,
            Self::Cores => task.cores,
            Self::Gpus => task.gpus.0,
        }
    }

    /// An amount in the units that usage is added up in. Those of GPUs are fractions, and the others are whole.
    pub fn units(self, amount: Amount) -> u64 {
        if self == Self::Gpus { amount.0 } else { amount.rounded_up() }
    }

    /// The inverse of [`Self::units`].
    pub fn amount(self, units: u64) -> Amount {
        if self == Self::Gpus { Amount(units) } else { Amount::whole(units) }
    }
}

impl From<&Shape> for TaskSize {
    fn from(shape: &Shape) -> Self {
        Self { gpus: shape.gpu_charge(), cores: shape.cores.into(), memory: shape.memory }
    }
}

/// The limits that one table of the policy sets.
pub type Limits = BTreeMap<Limit, Bound>;

/// Limits on GPUs by model. Each key is in lower case, and matches whole words of a model's name.
pub type ModelLimits = BTreeMap<String, Bound>;

/// The value of a limit. It is encoded as in the policy file: a number, or `"unlimited"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    AtMost(u32),
    Unlimited,
}

impl Bound {
    pub fn maximum(self) -> Option<u64> {
        match self {
            Self::AtMost(max) => Some(max.into()),
            Self::Unlimited => None,
        }
    }
}

impl Serialize for Bound {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::AtMost(max) => serializer.serialize_u32(*max),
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
