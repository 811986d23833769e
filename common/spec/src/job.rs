//! A job as the scheduler accepted it.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::array::{Array, Element};
use crate::capability::Capabilities;
use crate::fraction::{Fraction, FractionKind};
use crate::gpu_model::is_model;
use crate::hardware::GpuType;
use crate::ids::{JobId, NodeName};
use crate::is_default;
use crate::lazy_box::LazyBox;
use crate::notify::Notify;
use crate::program::Program;
use crate::request::Totals;
use crate::serving::Serving;
use crate::text::counted;
use crate::units::{Time, format_size};

/// In bytes.
pub const MAX_COMMENT_LENGTH: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum JobKind {
    #[default]
    Training,
    Inference,
}

/// A user in a bank. Limits apply to associations.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Association {
    pub user: Arc<str>,
    pub bank: Arc<str>,
}

/// What one task needs on its node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub gpus: u32,
    pub cores: u32,
    pub memory: u64,
    /// Words that the GPUs' model must have, in lower case.
    pub gpu_model: Option<Arc<str>>,
    /// Set if each of the `gpus` is less than a whole one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fraction: Option<Arc<Fraction>>,
    /// The labels that the node must have, from `--constraint` and from the queue.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constraint: Vec<String>,
    /// The capabilities that the node's agent must have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capabilities: Capabilities,
    /// Whether each task takes its whole node. The amounts are then the least that the node must have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclusive: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_lists: Option<Arc<NodeLists>>,
    /// The largest whole node that the job's limits have room for. It is set only during placement.
    #[serde(skip)]
    pub largest_node: Option<Box<NodeSize>>,
    /// The GPU models to avoid because their limits are used up. It is set only during placement.
    #[serde(skip)]
    pub barred_models: Vec<String>,
}

/// The nodes that a job asks for by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeLists {
    /// The nodes that must all be among the job's.
    pub required: BTreeSet<NodeName>,
    pub excluded: BTreeSet<NodeName>,
    /// Whether the job needs no other nodes than the required ones.
    pub is_complete: bool,
}

/// The amounts of a whole node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeSize {
    pub gpus: u64,
    pub cores: u64,
    pub memory: u64,
}

impl NodeSize {
    pub fn is_within(self, most: Self) -> bool {
        self.covering(most) == most
    }

    /// The larger of each amount.
    pub fn covering(self, other: Self) -> Self {
        Self {
            gpus: self.gpus.max(other.gpus),
            cores: self.cores.max(other.cores),
            memory: self.memory.max(other.memory),
        }
    }
}

impl Shape {
    pub fn required_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.node_lists.iter().flat_map(|lists| &lists.required)
    }

    pub fn excluded_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.node_lists.iter().flat_map(|lists| &lists.excluded)
    }

    /// The required nodes, if the job takes others too. Otherwise [`Self::accepts_node`] says all.
    pub fn required_among_others(&self) -> impl Iterator<Item = &NodeName> {
        self.node_lists.iter().filter(|lists| !lists.is_complete).flat_map(|lists| &lists.required)
    }

    pub fn requires_node(&self, node: &NodeName) -> bool {
        self.node_lists.as_ref().is_some_and(|lists| lists.required.contains(node))
    }

    pub fn accepts_node(&self, node: &NodeName) -> bool {
        self.node_lists.as_ref().is_none_or(|lists| match lists.is_complete {
            true => lists.required.contains(node),
            false => !lists.excluded.contains(node),
        })
    }

    /// The memory and the owner of a share.
    pub fn share(&self) -> Option<(u64, &Association)> {
        match &self.fraction.as_ref()?.kind {
            FractionKind::Share { memory, owner } => Some((*memory, owner)),
            FractionKind::Instance { .. } => None,
        }
    }

    pub fn gpu_memory(&self) -> Option<u64> {
        self.share().map(|(memory, _)| memory)
    }

    pub fn mig(&self) -> Option<&str> {
        match &self.fraction.as_ref()?.kind {
            FractionKind::Instance { profile } => Some(profile),
            FractionKind::Share { .. } => None,
        }
    }

    /// What a task's GPUs count for in limits and quotas.
    pub fn gpu_charge(&self) -> Amount {
        self.fraction.as_ref().map_or(Amount::ONE, |fraction| fraction.charge).times(self.gpus.into())
    }

    /// How much of a GPU that it accepts a task takes. A MIG instance is taken whole.
    pub fn units_on(&self, gpu: GpuType) -> u64 {
        self.gpu_memory().zip(gpu.memory).map_or(Amount::ONE, |(share, all)| Amount::ratio(share, all)).0
    }

    /// Whether [`Self::accepts_gpu`] is true of every whole GPU.
    pub fn accepts_any_gpu(&self) -> bool {
        self.gpu_model.is_none() && self.barred_models.is_empty() && self.fraction.is_none()
    }

    pub fn accepts_gpu(&self, gpu: GpuType) -> bool {
        self.fraction.as_ref().map_or(gpu.instance.is_none(), |fraction| fraction.size_on(gpu).is_some())
            && self.gpu_model.as_deref().is_none_or(|wanted| is_model(gpu.model, wanted))
            && !self.barred_models.iter().any(|barred| is_model(gpu.model, barred))
    }

    /// Whether an exclusive task may be given all of a node that has this size and these GPUs.
    pub fn accepts_whole<'a>(&self, size: NodeSize, mut gpus: impl Iterator<Item = GpuType<'a>>) -> bool {
        self.largest_node.as_deref().is_none_or(|&most| size.is_within(most))
            && !gpus.any(|gpu| self.barred_models.iter().any(|barred| is_model(gpu.model, barred)))
    }

    /// The kind of hardware that the shape needs, whatever the amounts. Jobs that differ in it wait for different nodes.
    pub fn hardware_kind(&self) -> impl PartialEq + use<'_> {
        // Every field is named, so that the compiler asks about a new one.
        let Self {
            gpus,
            gpu_model,
            fraction: _,
            constraint,
            node_lists,
            cores: _,
            memory: _,
            exclusive: _,
            capabilities: _,
            largest_node: _,
            barred_models: _,
        } = self;
        let only_nodes = node_lists.as_ref().filter(|lists| lists.is_complete).map(|lists| &lists.required);
        (*gpus > 0, gpu_model, self.mig(), constraint, only_nodes)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.exclusive {
            formatter.write_str("no other job and at least ")?;
        }
        if self.gpus > 0 {
            let model = self.gpu_model.as_ref().map(|model| format!(" matching {model:?}")).unwrap_or_default();
            let gpus = match &self.fraction {
                None => counted(self.gpus, "GPU"),
                Some(fraction) if self.gpus == 1 => fraction.kind.to_string(),
                Some(fraction) => format!("{} of {}", counted(self.gpus, "instance"), fraction.kind),
            };
            write!(formatter, "{gpus}{model}, ")?;
        }
        write!(formatter, "{}", counted(self.cores, "core"))?;
        if self.memory > 0 {
            write!(formatter, ", {} of memory", format_size(self.memory))?;
        }
        if !self.constraint.is_empty() {
            write!(formatter, ", labelled {}", self.constraint.join(" and "))?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaRange {
    pub min: u32,
    pub max: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    Training { nodes: u32, preemptible: bool, time_limit: Option<Duration> },
    Inference(ReplicaRange),
}

impl Work {
    pub fn kind(self) -> JobKind {
        if matches!(self, Self::Inference(_)) { JobKind::Inference } else { JobKind::Training }
    }
}

/// A job as it was accepted, with every default filled in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: Arc<str>,
    pub association: Association,
    #[serde(default, skip_serializing_if = "is_default")]
    pub program: Arc<Program>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub element: Option<Element>,
    #[serde(flatten)]
    pub terms: Arc<Terms>,
}

/// The terms read as the spec's own fields. Writing to one gives the job its own copy of them.
impl Deref for JobSpec {
    type Target = Terms;

    fn deref(&self) -> &Terms {
        &self.terms
    }
}

impl DerefMut for JobSpec {
    fn deref_mut(&mut self) -> &mut Terms {
        Arc::make_mut(&mut self.terms)
    }
}

impl JobSpec {
    pub fn with_terms(&self, terms: Terms) -> Self {
        Self { terms: terms.into(), ..self.clone() }
    }
}

/// The part of a [`JobSpec`] that many jobs have in common, and so keep one copy of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// An element has none: its array's applies. The same goes for `notify`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notify: Option<Arc<Notify>>,
    pub shape: Shape,
    pub work: Work,
    pub grace: Duration,
    /// Set by `--requeue`: a shim stops its task after losing the coordinator for this long, so that it can run elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<Duration>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub serving: LazyBox<Serving>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub nice: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<Dependency>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timing: LazyBox<Timing>,
    /// Set if admission worked out the job's nodes and shape from totals.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sizing: Option<Arc<Sizing>>,
    /// Set for an array, which is a job that never runs itself. It holds the program, and its elements' are empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Arc<Array>>,
    /// `None` for a job from release 3afa9a4, which did not record its defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Defaults>,
}

/// The options that say when a training job runs, other than its dependencies.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    /// The earliest start, by the wall clock.
    pub begin: Option<Time>,
    /// Whether the job waits for its user's earlier jobs with the same name.
    pub singleton: bool,
    pub requeue_at_limit: bool,
    /// Whether the job fails, where another would run again.
    pub run_once: bool,
}

crate::shared_default!(Timing);

/// The size of a job that gave totals, as it was asked for. A rerun or an update resolves it again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sizing {
    pub nodes: Option<u32>,
    pub max_nodes: Option<u32>,
    pub gpus: Option<u32>,
    pub cores: Option<u32>,
    pub memory: Option<u64>,
    pub totals: Totals,
    /// The number of processes in all, if the totals give or imply one.
    pub processes: Option<u32>,
}

/// Which of a job's values were left to the policy. A rerun or an update works those out again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    #[serde(skip_serializing_if = "is_default")]
    pub bank: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub queue: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub nodes: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub cores: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub time: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub grace: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub drain: bool,
    /// The part of the constraint that only the queue asked for.
    #[serde(skip_serializing_if = "is_default")]
    pub labels: LazyBox<Vec<String>>,
}

crate::shared_default!(Vec<String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Dependency {
    pub job: JobId,
    pub on: DependencyKind,
}

/// What a job must do to satisfy a dependency on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "Ending")]
pub enum DependencyKind {
    Success,
    /// It fails or is cancelled.
    Failure,
    Any,
    /// It starts, or ends without having started. For an array, every element does.
    Start,
    /// Each element of the array succeeds. An element waits only for the one with its own index.
    Each,
}

/// `job 7 to succeed`.
impl fmt::Display for Dependency {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.on {
            DependencyKind::Success => "succeed",
            DependencyKind::Failure => "fail",
            DependencyKind::Any => "end",
            DependencyKind::Start => "start",
            DependencyKind::Each => "succeed, element by element",
        };
        write!(formatter, "job {} to {verb}", self.job)
    }
}
