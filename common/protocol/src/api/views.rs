//! The API's views of jobs and tasks, and the coordinator's status.

use std::sync::Arc;

use neap_spec::amount::Amount;
use neap_spec::array::Element;
use neap_spec::exit::Exit;
use neap_spec::fraction::{Fraction, FractionKind};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::job::{Association, Dependency, JobKind, JobSpec, Shape, Work};
use neap_spec::notify::Occasion;
use neap_spec::program::RunOn;
use neap_spec::request::Totals;
use neap_spec::states::{EndReason, JobState, Tier};
use neap_spec::text::OsText;
use neap_spec::units::{Time, format_duration};
use neap_spec::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ArrayView, Efficiency, GpuUse, HistoryEntry, IdleView, ReplicaView, ServingView, SizeView};

words!(Hold {
    MaxRunningJobs = "max-running-jobs",
    MaxResources = "max-resources",
    BankQuota = "bank-quota",
    Budget = "budget",
    BehindHeldJob = "behind-held-job",
    Dependency = "dependency",
    ArrayLimit = "array-limit",
    BeginTime = "begin-time",
    Singleton = "singleton",
});

words!(TaskState { Planned = "planned", Starting = "starting", Running = "running", Stopping = "stopping", Ended = "ended" });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobView {
    pub id: JobId,
    pub name: String,
    pub kind: JobKind,
    pub user: String,
    pub bank: String,
    pub state: JobState,
    pub holds: Vec<Hold>,
    /// The GPUs in use now.
    pub gpus: Amount,
    /// The number of replicas running now. 0 for training.
    pub replicas: u32,
    /// 0 until the job first starts.
    pub attempt: u32,
    /// The nodes that the job runs on, or that a finished training job last ran on, in order of rank.
    #[serde(default)]
    pub nodes: Vec<NodeName>,
    pub exit_code: Option<i32>,
    /// The signal that killed the command of a finished job.
    pub exit_signal: Option<i32>,
    /// Why a finished job ended. It is `null` for one that an earlier release archived.
    pub end_reason: Option<EndReason>,
    pub cancelled_by: Option<String>,
    /// Where a gateway serves an unfinished inference job; `null` if there is no gateway.
    pub endpoint: Option<String>,
    /// Why the job failed, or why it or a replica was last stopped. It also says if output was lost.
    pub message: Option<String>,
    pub request: RequestView,
    pub submitted_at: String,
    pub started_at: Option<String>,
    pub finished_at: Option<String>,
    /// When a running job reaches its time limit.
    pub deadline: Option<String>,
    /// A counter that rises when the job or one of its tasks changes. Being held or released does not count.
    pub revision: u64,
    /// Set while the job's GPUs do nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle: Option<Box<IdleView>>,
    /// Only for inference.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving: Option<Box<ServingView>>,
    /// Only for an array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Box<ArrayView>>,
    /// Only for an element of an array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub element: Option<Element>,
}

impl JobView {
    /// The job's name in listings: its id, or for an element of an array, `7_3`.
    pub fn label(&self) -> String {
        self.element.map_or_else(|| self.id.to_string(), |element| element.to_string())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RequestView {
    /// GPUs for each task. `cores` and `memory_bytes` are for each task too.
    pub gpus: u32,
    pub cores: u32,
    pub memory_bytes: u64,
    pub gpu_model: Option<String>,
    /// Set if each task has a share of one GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_memory_bytes: Option<u64>,
    /// Set if the GPUs are MIG instances, to their profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig: Option<String>,
    /// What each share or MIG instance counts for in limits and quotas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_fraction: Option<Amount>,
    pub grace: String,
    /// The nodes of a training job, or of each replica if a model's span several.
    pub nodes: Option<u32>,
    pub time: Option<String>,
    pub preemptible: bool,
    pub requeue: bool,
    pub min_replicas: Option<u32>,
    pub max_replicas: Option<u32>,
    pub queue: Option<String>,
    /// The node labels that the job needs, including those of its queue.
    pub constraint: Vec<String>,
    pub nice: u32,
    pub retries: u32,
    pub after: Vec<Dependency>,
    pub signal: Option<String>,
    /// Whether the job takes whole nodes. Its amounts are then minimums, and each task says what it was given.
    pub exclusive: bool,
    pub on_nodes: Vec<NodeName>,
    pub exclude_nodes: Vec<NodeName>,
    /// The earliest start, in RFC 3339.
    pub begin: Option<String>,
    pub singleton: bool,
    pub requeue_at_limit: bool,
    pub run_once: bool,
    /// The number of processes in all, if the job's totals give or imply one.
    pub processes: Option<u32>,
    pub cores_per_process: Option<u32>,
    /// The totals, as they were asked for.
    pub totals: Totals,
    pub comment: Option<String>,
    /// What its owner is told of. Where is not shown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notify: Vec<Occasion>,
    /// `null` means on each node.
    pub run_on: Option<RunOn>,
}

impl RequestView {
    /// `origin` has the program: it is the job's array, or else the job itself.
    pub fn new(spec: &JobSpec, origin: &JobSpec) -> Self {
        let (nodes, preemptible, time_limit, range) = match spec.work {
            Work::Training { nodes, preemptible, time_limit } => (Some(nodes), preemptible, time_limit, None),
            Work::Inference(range) => (Some(spec.serving.nodes).filter(|&nodes| nodes > 1), false, None, Some(range)),
        };
        let Shape { gpus, cores, memory, gpu_model, constraint, exclusive, .. } = &spec.shape;
        let totals = spec.sizing.as_ref().map(|sizing| sizing.totals).unwrap_or_default();
        Self {
            gpus: *gpus,
            cores: *cores,
            memory_bytes: *memory,
            gpu_model: gpu_model.as_deref().map(str::to_owned),
            gpu_memory_bytes: spec.shape.gpu_memory(),
            mig: spec.shape.mig().map(str::to_owned),
            gpu_fraction: spec.shape.fraction.as_ref().map(|fraction| fraction.charge),
            constraint: constraint.clone(),
            grace: format_duration(spec.grace),
            nodes,
            time: time_limit.map(format_duration),
            preemptible,
            requeue: spec.lease.is_some(),
            min_replicas: range.map(|range| range.min),
            max_replicas: range.map(|range| range.max),
            queue: spec.queue.as_deref().map(str::to_owned),
            nice: spec.nice,
            retries: spec.retries,
            after: spec.after.clone(),
            signal: origin.program.warning.as_ref().map(ToString::to_string),
            exclusive: *exclusive,
            on_nodes: spec.shape.required_nodes().cloned().collect(),
            exclude_nodes: spec.shape.excluded_nodes().cloned().collect(),
            begin: spec.timing.begin.map(Time::rfc3339),
            singleton: spec.timing.singleton,
            requeue_at_limit: spec.timing.requeue_at_limit,
            run_once: spec.timing.run_once,
            processes: spec.sizing.as_ref().and_then(|sizing| sizing.processes),
            cores_per_process: totals.cores_per_process,
            totals,
            run_on: origin.program.options.run_on,
            notify: origin.notify.iter().flat_map(|notify| notify.on.iter().copied()).collect(),
            comment: origin.comment.as_deref().map(str::to_owned),
        }
    }

    /// The shape, for describing it.
    pub fn shape(&self) -> Shape {
        let owner = Association { user: Arc::default(), bank: Arc::default() };
        let share = self.gpu_memory_bytes.map(|memory| FractionKind::Share { memory, owner });
        let kind = share.or(self.mig.clone().map(|profile| FractionKind::Instance { profile }));
        Shape {
            fraction: kind.zip(self.gpu_fraction).map(|(kind, charge)| Arc::new(Fraction { kind, charge })),
            gpus: self.gpus,
            cores: self.cores,
            memory: self.memory_bytes,
            gpu_model: self.gpu_model.as_deref().map(Into::into),
            constraint: self.constraint.clone(),
            exclusive: self.exclusive,
            ..Shape::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobDetail {
    #[serde(flatten)]
    pub job: JobView,
    /// Shown only to the job's owner and to administrators, as are `directory`, `image`, `trial_command`, `output` and
    /// `error`. It is empty if the image's own runs.
    pub command: Option<Vec<OsText>>,
    pub directory: Option<OsText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// What the image was found to be, when the job first started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<String>,
    /// The command of a new version that has not yet been ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial_command: Option<Vec<OsText>>,
    /// Every task so far, oldest first.
    pub tasks: Vec<TaskView>,
    /// The job's latest steps, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<super::StepView>,
    /// The pattern of `--output`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<OsText>,
    /// The pattern of `--error`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<OsText>,
    /// The job's history, oldest first. The middle of a long history is left out.
    pub history: Vec<HistoryEntry>,
    /// An inference job's latest changes of size, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<SizeView>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu_use: Vec<GpuUse>,
    /// What the job has used, over all its attempts or elements, once anything has been measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub efficiency: Option<Efficiency>,
    /// The indices of an array's elements that failed or were cancelled, like `3,7-9`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsuccessful: Option<String>,
    /// The job is unfinished, and the caller may cancel, pause, resume and scale it.
    pub may_control: bool,
}

impl JobDetail {
    /// The tasks of a training job's latest attempt, in order of rank.
    pub fn last_ranks(&self) -> Vec<&TaskView> {
        let is_latest = |task: &&TaskView| self.job.kind == JobKind::Training && task.attempt == self.job.attempt;
        let mut tasks: Vec<_> = self.tasks.iter().filter(is_latest).collect();
        tasks.sort_by_key(|task| task.index);
        tasks
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskView {
    pub id: TaskId,
    /// The rank, or the replica's number.
    pub index: u32,
    pub attempt: u32,
    pub tier: Tier,
    pub state: TaskState,
    pub node: NodeName,
    pub simulated: bool,
    pub address: String,
    pub port: Option<u16>,
    /// The GPUs' indices on the node.
    pub gpus: Vec<u32>,
    /// The cores and memory that the task was given, if it took its whole node. Otherwise it has the request's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub whole_node: Option<WholeNode>,
    pub exit: Option<Exit>,
    /// Only for inference.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<ReplicaView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WholeNode {
    pub cores: u64,
    pub memory_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    pub journal: String,
    /// The TCP listener's URL, if there is one.
    pub url: Option<String>,
    /// The authenticated caller.
    pub user: String,
    pub administrator: bool,
    /// The cluster was set up by `neap init`, for users who need not trust each other.
    #[serde(default)]
    pub shared: bool,
    /// The id of the token that the caller used.
    pub token: Option<String>,
    /// This coordinator is the leader: it has appended to the journal in the last few seconds.
    pub leading: bool,
}
