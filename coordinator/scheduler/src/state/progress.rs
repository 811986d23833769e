//! The fields of a job that most often keep their defaults until it is placed. They are allocated apart, since a large
//! cluster may have a million jobs that wait. Snapshots store this type. Skipped fields are derived.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use neap_spec::exit::LostOutput;
use neap_spec::ids::TaskId;
use neap_spec::is_default;
use neap_spec::lazy_box::LazyBox;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Elements, Idleness, LaunchId, Moment, NodeId, Profile, ServingState, Timeline};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// How many times the job has started.
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// The launch that last placed the job.
    #[serde(skip_serializing_if = "is_default")]
    pub placed_by: LaunchId,
    /// The tasks that are not yet known to be gone.
    #[serde(skip)]
    pub tasks: BTreeSet<TaskId>,
    /// The most recent tasks that are gone, oldest first.
    #[serde(skip_serializing_if = "is_default")]
    pub ended_tasks: VecDeque<TaskId>,
    /// The minimum replicas that are placed and not stopping, each by its first task.
    #[serde(skip)]
    pub minimum: BTreeSet<TaskId>,
    /// The surplus replicas that are placed and not stopping, each by its first task.
    #[serde(skip)]
    pub surplus: BTreeSet<TaskId>,
    /// [`super::Job::missing_gpus`], as last charged to the quota.
    #[serde(skip)]
    pub missing_gpus_charged: u64,
    /// How many times each rank, or each replica number, has started.
    #[serde(skip_serializing_if = "is_default")]
    pub starts: Vec<u32>,
    /// The indices into `starts` that no task has now.
    #[serde(skip)]
    pub vacant: BTreeSet<u32>,
    /// Whether every task of this attempt that has ended did so by succeeding. Each start sets it.
    #[serde(skip_serializing_if = "is_default")]
    pub undisturbed: bool,
    /// Why the job, or one of its replicas, was last stopped.
    #[serde(skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// How many attempts in a row were cut short and queued again, other than by preemption.
    #[serde(skip_serializing_if = "is_default")]
    pub setbacks: u32,
    /// The end of the backoff that follows `setbacks`.
    #[serde(skip_serializing_if = "is_default")]
    pub not_before: Time,
    /// The nodes that have failed to launch the job since it last ran.
    #[serde(skip_serializing_if = "is_default")]
    pub faulty_nodes: BTreeSet<NodeId>,
    /// The nodes on which an attempt has failed and been retried.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_on: BTreeSet<NodeId>,
    /// When this attempt's tasks were all running.
    #[serde(skip_serializing_if = "is_default")]
    pub started_at: Option<Moment>,
    #[serde(skip_serializing_if = "is_default")]
    pub finished_at: Option<Moment>,
    /// When the job last passed its gate, was resumed, or gave way to another borrower. Its wait counts from here.
    #[serde(skip_serializing_if = "is_default")]
    pub resumed_at: Option<Time>,
    /// When the job was last placed.
    #[serde(skip_serializing_if = "is_default")]
    pub placed_at: Time,
    /// The run time that its user's history predicted when the job was placed.
    #[serde(skip_serializing_if = "is_default")]
    pub expected: Option<Duration>,
    /// Whether the runs of that history were alike.
    #[serde(skip_serializing_if = "is_default")]
    pub has_steady_runs: bool,
    /// Whether a launch of the job's next attempt has been withdrawn.
    #[serde(skip_serializing_if = "is_default")]
    pub has_moved: bool,
    /// Whether the job is paused, instead of queued, if this attempt is cut short.
    #[serde(skip_serializing_if = "is_default")]
    pub pauses_later: bool,
    /// Whether someone has asked for the job to be queued again, so that this attempt's success does not finish it.
    #[serde(skip_serializing_if = "is_default")]
    pub must_run_again: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub retries_used: u32,
    /// The output that was lost, from all the job's tasks or all an array's elements.
    #[serde(skip_serializing_if = "is_default")]
    pub lost_output: LazyBox<LostOutput>,
    /// The recent times at which a GPU failed under the job, or under one of its elements.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_faults: LazyBox<Vec<Time>>,
    /// The digest of the job's image, by the version of a model, and otherwise under 0. An array has its elements'.
    #[serde(skip_serializing_if = "is_default")]
    pub image_digests: LazyBox<BTreeMap<u32, String>>,
    /// What the job has used. An array has the sums of its elements.
    #[serde(skip_serializing_if = "is_default")]
    pub profile: LazyBox<Profile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle: Option<Box<Idleness>>,
    /// Whether this attempt has been reported idle before.
    #[serde(skip_serializing_if = "is_default")]
    pub has_idled: bool,
    /// When the job last went back to the queue from its nodes.
    #[serde(skip_serializing_if = "is_default")]
    pub stopped_at: Time,
    /// What only an inference job has.
    #[serde(skip_serializing_if = "is_default")]
    pub model: LazyBox<ServingState>,
    /// The progress of an array. `None` for any other job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elements: Option<Box<Elements>>,
    #[serde(rename = "story", skip_serializing_if = "is_default")]
    pub timeline: LazyBox<Timeline>,
    /// Whether an administrator has put the job first.
    #[serde(skip_serializing_if = "is_default")]
    pub is_expedited: bool,
}

neap_spec::shared_default!(Progress);
