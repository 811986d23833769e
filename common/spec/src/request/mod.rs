//! The options of a job, each defined once.
//!
//! A field of [`JobRequest`] is a flag, a key of a job file, a field of the API and a part of the archived request. Its
//! comment is its `--help` and its description in the OpenAPI file. To add an option:
//!
//! - If only the agent needs it, add it to [`TaskOptions`], and read it there as `program.options`. If a job would go wrong
//!   on an older agent, which ignores it, add a [capability](crate::capability) too.
//! - Otherwise add it to [`JobRequest`]. A resource goes on to a field of `Shape`, through the scheduler's
//!   `admission/shape.rs`, and the compiler asks for the rest. Any other option goes through `admission/resolve.rs` and
//!   back through `request_of`. The scheduler's `tests/rules/requests.rs` fails until the option survives both ways.
//!
//! A `value_parser` checks only flags and job files. A value from the API is checked in `admission/`, if at all.
//!
//! `submit`, `run` and `serve` all take a new option, and `update` and `rerun` do not, unless [`Purpose`] says otherwise.

#[macro_use]
mod define;
#[cfg(feature = "flags")]
pub mod flags;
mod merge;
mod purpose;

use std::fmt;

pub use purpose::Purpose;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::environment::{self, Choices, Setting, Variables};
use crate::ids::JobId;
use crate::image::ImageOptions;
use crate::job::{DependencyKind, JobKind, ReplicaRange};
use crate::program::{RunOn, SignalTarget, Window};
use crate::text::OsText;

job_request! {
    /// What a person asked of a job. An option that is left out takes its default.
    #[schemars(rename = "Submission", extend("examples" = [
        { "command": ["hostname"], "gpus": 1, "time": "1h", "array": "1-4%2" },
        { "kind": "inference", "name": "llama", "command": ["serve"], "range": { "min_gpu": 1, "max_gpu": 2 } }
    ]))]
    pub struct JobRequest {
        /// GPUs for each task. Without --nodes, more than a node has are split over several [default: 0; for serve, 1]
        #[arg(short, long, value_name = "N", value_parser = flags::gpu_count)]
        pub gpus: Option<u32>,
        /// Cores for each task [default: the policy's cores_per_gpu for each GPU, at least 1]
        #[arg(short, long, value_name = "N")]
        pub cores: Option<u32>,
        /// Memory to reserve for each task [default: none]
        #[arg(short, long = "memory", value_name = "SIZE", value_parser = crate::units::parse_size,
            help = "Memory to reserve for each task: 512M, 16G [default: none]")]
        pub memory_bytes: Option<u64>,
        /// Only GPUs whose model has these whole words, in any letter case: a100, a100-80gb
        #[arg(long, value_name = "TEXT")]
        pub gpu_model: Option<String>,
        /// A share of one GPU, with this much of its memory. In an update, 0 goes back to whole GPUs
        #[arg(long = "gpu-memory", value_name = "SIZE", value_parser = crate::units::parse_size,
            help = "A share of one GPU, with this much of its memory: 10G")]
        pub gpu_memory_bytes: Option<u64>,
        /// A MIG instance with this profile in place of each GPU: 1g.10gb
        #[arg(long, value_name = "PROFILE")]
        pub mig: Option<String>,
        /// Tasks, each on a node of its own [default: the fewest that hold the job]
        #[arg(short = 'N', long, value_name = "N")]
        pub nodes: Option<u32>,
        /// Raise --nodes up to this many, if the job's totals need more, or more are free when it is submitted
        #[arg(long, value_name = "N")]
        pub max_nodes: Option<u32>,
        /// Take whole nodes, with all their GPUs, cores and memory. The amounts asked for are then minimums
        #[arg(long)]
        pub exclusive: Option<bool>,
        /// These nodes must all be among the job's
        #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
        pub on_nodes: Vec<String>,
        /// Never run on these nodes
        #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
        pub exclude_nodes: Vec<String>,
        /// Only nodes with these labels: `ib,rack-1|rack-2` asks for ib and one of the two racks
        #[arg(short = 'C', long, value_name = "LABELS", value_parser = flags::checked(crate::labels::parse_constraint))]
        pub constraint: Option<String>,
        /// The time limit: 90s, 6h, 1h30m, 6:00:00, 2-00:00:00 [default: none]
        #[arg(short, long, value_name = "DURATION", value_parser = flags::duration)]
        pub time: Option<String>,
        /// The time from SIGTERM to SIGKILL [default: 30s]
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        pub grace: Option<String>,

        /// A name to show [default: the program's]
        #[arg(long)]
        pub name: Option<String>,
        /// A note to keep with the job, which everyone can read
        #[arg(long, value_name = "TEXT")]
        pub comment: Option<String>,
        /// Be told when it does these: start, end, fail, preempt, idle, all or none [default: with --notify-to, end]
        #[arg(long, value_name = "WHEN,...", value_delimiter = ',',
            value_parser = flags::checked(crate::notify::parse_occasions))]
        pub notify: Vec<String>,
        /// Be told at this mail address, webhook's URL or slack:URL. May be repeated [default: mail to the user]
        #[arg(long, value_name = "WHERE", value_parser = flags::checked(str::parse::<crate::notify::Recipient>))]
        pub notify_to: Vec<String>,
        /// The bank to charge [default: the user's first]
        #[arg(long)]
        pub bank: Option<String>,
        /// Submit as this user; for administrators
        #[arg(long)]
        pub user: Option<String>,
        /// The queue [default: the policy's default queue, if it has one]
        #[arg(short, long)]
        pub queue: Option<String>,
        /// Give up this many points of priority [default: 0]
        #[arg(long, value_name = "N")]
        pub nice: Option<u32>,

        /// May borrow beyond the bank's quota, and is stopped and queued again when guaranteed work needs the room
        #[arg(long)]
        pub preemptible: Option<bool>,
        /// Run it again from the start if its node is lost or reboots. Two attempts never overlap
        #[arg(long)]
        pub requeue: Option<bool>,
        /// At the time limit, stop it and queue it again, until it exits with 0
        #[arg(long)]
        pub requeue_at_limit: Option<bool>,
        /// Never start its command twice: fail, rather than run again after a preemption or a fault
        #[arg(long)]
        pub run_once: Option<bool>,
        /// Run it again, up to N times, if it fails [default: 0]
        #[arg(long, value_name = "N")]
        pub retries: Option<u32>,
        /// Before the time limit, a preemption or a pause, send this to each process that handles it: USR1@60s
        #[arg(long, value_name = "SIGNAL@TIME", value_parser = flags::checked(str::parse::<crate::warning::Warning>))]
        pub signal: Option<String>,
        /// A job for each index, in NEAP_ARRAY_INDEX: 1-100, 1,4,9 or 0-90:10. End with %8 to run 8 at a time
        #[arg(short, long, value_name = "INDICES", value_parser = flags::checked(str::parse::<crate::array::Array>))]
        pub array: Option<String>,
        /// Run at most N of the array's elements at a time, or with 0 any number
        #[arg(long, value_name = "N")]
        pub array_limit: Option<u32>,
        /// Start no sooner than this: an RFC 3339 time in UTC, or +1h for an hour from now
        #[arg(long, value_name = "TIME", help = "Start no sooner than this: 18:00, '2026-03-01 08:00' or +2h")]
        pub begin: Option<String>,
        /// Start once your earlier jobs with the same name have ended
        #[arg(long)]
        pub singleton: Option<bool>,
        /// Submit it paused, to wait for `neap resume`
        #[arg(long)]
        pub paused: Option<bool>,
        /// Start once these jobs have succeeded, and be cancelled if one does not
        #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = flags::job_name)]
        pub after: Vec<JobName>,
        /// Start once these jobs have ended, in any way
        #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = flags::job_name)]
        pub after_any: Vec<JobName>,
        /// Start once these jobs have failed or been cancelled, and be cancelled if one succeeds
        #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = flags::job_name)]
        pub after_failure: Vec<JobName>,
        /// Start once these jobs have started, or been cancelled
        #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = flags::job_name)]
        pub after_start: Vec<JobName>,
        /// Start each element of this array once the element with its index has succeeded, in each of these arrays
        #[arg(long, value_name = "JOB,...", value_delimiter = ',', value_parser = flags::job_name)]
        pub after_each: Vec<JobName>,

        #[command(flatten)]
        pub totals: Totals,
        #[command(flatten)]
        pub range: RangeRequest,
        #[command(flatten)]
        pub serving: ServingRequest,

        /// Variables to set, each a name and a value. One whose value is `null` keeps its inherited value
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = flags::variable(),
            help = "Set a variable, or with NAME alone keep yours under --clean-env. May be repeated")]
        pub env: Vec<Setting>,
        /// Of your environment, keep only HOME, USER, LOGNAME, SHELL, LANG and TERM, with the system's PATH
        #[arg(long)]
        pub clean_env: Option<bool>,
        /// The working directory, as an absolute path [default: the user's home]
        #[arg(short = 'D', long = "chdir", value_name = "DIR", value_parser = flags::path(),
            help = "The working directory [default: this one]")]
        pub directory: Option<OsText>,

        // These have no flag of their own. The command line fills them in.
        #[arg(skip)]
        pub kind: JobKind,
        /// The program and its arguments, which no shell reads
        #[arg(skip)]
        pub command: Option<Vec<OsText>>,
        /// A script's text. The first word of `command` is then only its name
        #[arg(skip)]
        pub script: Option<OsText>,
        /// The whole environment, as names and values [default: a PATH, and the user's HOME and the like]
        #[arg(skip)]
        pub environment: Option<Variables>,
        /// Which parts of `environment` and `directory` were asked for. The rest counts as inherited
        #[arg(skip)]
        pub chosen: Choices,
        #[arg(skip)]
        pub umask: Option<u32>,
        /// Run the command on a terminal of this size, as the session `main`
        #[arg(skip)]
        pub terminal: Option<Window>,
        /// Stop the job once its client has been silent for this long [default: with `terminal`, 1m]
        #[arg(skip)]
        pub hang_up_after: Option<String>,
        /// The submitter will follow the output as the reader `run`, so each task waits for that reader
        #[arg(skip)]
        pub attached: bool,
        /// The submitter will write rank 0's standard input, through the session `main`
        #[arg(skip)]
        pub stdin: bool,
    }

    /// The options that reach the agent as they were given. They are fields of [`JobRequest`] too.
    pub struct TaskOptions {
        /// Run the command on each node, on the first only, or on none. Steps can use the others [default: each]
        #[arg(long, value_name = "NODES", value_parser = flags::one_of(RunOn::ALL, RunOn::word))]
        pub run_on: Option<RunOn>,
        /// The processes that get --signal [default: handlers]
        #[arg(long, value_name = "PROCESSES", value_parser = flags::one_of(SignalTarget::ALL, SignalTarget::word))]
        pub signal_to: Option<SignalTarget>,
        /// Append the output to this file: %j is the job, %A its array, %a its index, %x its name, %r the rank
        #[arg(short, long, value_name = "PATTERN", value_parser = flags::file_pattern())]
        pub output: Option<OsText>,
        /// Append standard error to this file [default: with --output]
        #[arg(long, value_name = "PATTERN", value_parser = flags::file_pattern())]
        pub error: Option<OsText>,
        /// Empty the files of --output and --error at each start. A file that ranks share is emptied by rank 0
        #[arg(long)]
        pub truncate: Option<bool>,
        /// Read standard input from this file on the node, which is named as for --output
        #[arg(long, value_name = "PATTERN", value_parser = flags::file_pattern())]
        pub input: Option<OsText>,
        /// Run in this image: a registry's, oci:DIR:TAG, or a file from `docker save`. With no command, its own runs
        #[arg(long, value_name = "REF", value_parser = flags::checked(str::parse::<crate::image::Reference>))]
        pub image: Option<String>,
        /// Show this folder of the node in the image too, perhaps elsewhere or read-only. May be repeated
        #[arg(long, value_name = "PATH[:TARGET][:ro]", value_parser = flags::checked(str::parse::<crate::image::Mount>))]
        pub mount: Vec<String>,
        /// Start in this folder of the image [default: the working directory; with no command, the image's]
        #[arg(long, value_name = "DIR")]
        pub image_workdir: Option<String>,
    }
}

options! {
    /// A training job's size in processes and totals. Admission turns it into a number of nodes and one shape for all.
    #[derive(Copy)]
    #[serde(deny_unknown_fields)]
    #[cfg_attr(feature = "flags", group(id = "totals"))]
    pub struct Totals {
        /// Make room for this many processes in all, each with a core. The command or its steps start them
        #[arg(long, value_name = "N")]
        pub processes: Option<u32>,
        /// Make room for this many processes on each node. With --processes, it is the most on a node
        #[arg(long, value_name = "N")]
        pub processes_per_node: Option<u32>,
        /// Make room for this many processes for each GPU
        #[arg(long, value_name = "N")]
        pub processes_per_gpu: Option<u32>,
        /// Cores for each process
        #[arg(long, value_name = "N")]
        pub cores_per_process: Option<u32>,
        /// GPUs for each process
        #[arg(long, value_name = "N")]
        pub gpus_per_process: Option<u32>,
        /// GPUs for the whole job, split over its nodes
        #[arg(long, value_name = "N")]
        pub total_gpus: Option<u32>,
        /// Cores for each GPU
        #[arg(long, value_name = "N")]
        pub cores_per_gpu: Option<u32>,
        /// Memory to reserve for each core
        #[arg(long, value_name = "SIZE", value_parser = crate::units::parse_size)]
        pub memory_per_core: Option<u64>,
        /// Memory to reserve for each GPU
        #[arg(long, value_name = "SIZE", value_parser = crate::units::parse_size)]
        pub memory_per_gpu: Option<u64>,
        /// Reserve all the memory of the smallest node that suits the job
        #[arg(long)]
        pub all_memory: Option<bool>,
    }
}

options! {
    /// An inference job's minimum and maximum, each in GPUs or in replicas.
    #[derive(Copy)]
    #[serde(deny_unknown_fields)]
    #[cfg_attr(feature = "flags", group(id = "range"))]
    pub struct RangeRequest {
        /// The guaranteed GPUs, a multiple of a replica's [for serve, the default is one replica]
        #[arg(long, value_name = "N", conflicts_with = "min_replicas")]
        pub min_gpu: Option<u32>,
        /// The most GPUs to grow into [for serve, the default is the minimum]
        #[arg(long, value_name = "N", conflicts_with = "max_replicas")]
        pub max_gpu: Option<u32>,
        /// The minimum in replicas: the form for --gpus 0
        #[arg(long, value_name = "N")]
        pub min_replicas: Option<u32>,
        /// The maximum in replicas
        #[arg(long, value_name = "N")]
        pub max_replicas: Option<u32>,
    }
}

impl From<ReplicaRange> for RangeRequest {
    fn from(range: ReplicaRange) -> Self {
        Self { min_replicas: Some(range.min), max_replicas: Some(range.max), ..Self::default() }
    }
}

options! {
    /// How an inference job is served. In an update, an empty `ready` or a `target_concurrency` of 0 turns it off.
    #[serde(deny_unknown_fields)]
    #[cfg_attr(feature = "flags", group(id = "serving"))]
    pub struct ServingRequest {
        /// A replica gets requests only while this path answers 200 [default: while it listens on $PORT]
        #[arg(long, value_name = "PATH")]
        pub ready: Option<String>,
        /// Under --ready, restart a replica that has not been ready by then. It also ends a rollout [default: 20m]
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        pub startup_limit: Option<String>,
        /// Restart a replica that has failed --ready, or made no progress, for this long [default: 1m]
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        pub unready_limit: Option<String>,
        /// The longest that SIGTERM waits for replies that cannot be handed over [default: 30s]
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        pub drain: Option<String>,
        /// The longest that a request waits for a ready replica, before it gets 503 [default: 1m]
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        pub max_wait: Option<String>,
        /// Let anyone who can reach the gateway use it, without a token
        #[arg(long)]
        pub public: Option<bool>,
        /// Open this path of a public model server, and what is below it, to others. Repeat it for more
        /// [default: inference routes only]
        #[arg(long, value_name = "PATH")]
        pub expose: Option<Vec<String>>,
        /// Have one replica for every N requests in flight, within the range [default: as many as there is room for]
        #[arg(long, value_name = "N")]
        pub target_concurrency: Option<u32>,
        /// Under --target-concurrency, give replicas back once the load has been lower for this long [default: 2m]
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        pub cooldown: Option<String>,
        /// Keep the minimum's replicas on different nodes where there is room, so that one node's loss costs least
        #[arg(long)]
        pub spread: Option<bool>,
        /// Let this user call it with their own token, or after @, the members of this bank. Repeat it for more
        #[arg(long, value_name = "USER|@BANK", value_delimiter = ',')]
        pub share: Option<Vec<String>>,
        /// The most requests that each caller, or this user, may have under way at a gateway. Repeat it for more
        /// [default: no limit]
        #[arg(long, value_name = "[USER=]N", value_delimiter = ',')]
        pub caller_limit: Option<Vec<String>>,
        /// Send each request unchanged and once, and no probes. Replies then drain, and a crash cuts them
        #[arg(long)]
        pub no_hand_over: Option<bool>,
    }
}

/// An id, an element of an array like `7_3`, or an unfinished inference job's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a job's id or name")]
pub enum JobName {
    Id(JobId),
    Text(String),
}

impl fmt::Display for JobName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

impl TaskOptions {
    pub fn image_options(&self) -> Option<ImageOptions> {
        Some(ImageOptions {
            reference: self.image.clone()?,
            mounts: self.mount.clone(),
            workdir: self.image_workdir.clone(),
        })
    }
}

impl JobRequest {
    pub fn asks_to_run_again(&self) -> bool {
        self.requeue == Some(true) || self.requeue_at_limit == Some(true) || self.retries > Some(0)
    }

    /// The jobs that this one waits for, each with the kind of its dependency.
    pub fn dependencies(&self) -> impl Iterator<Item = (&JobName, DependencyKind)> {
        let lists = [
            (&self.after, DependencyKind::Success),
            (&self.after_any, DependencyKind::Any),
            (&self.after_failure, DependencyKind::Failure),
            (&self.after_start, DependencyKind::Start),
            (&self.after_each, DependencyKind::Each),
        ];
        lists.into_iter().flat_map(|(names, kind)| names.iter().map(move |name| (name, kind)))
    }

    pub fn dependency_list(&mut self, kind: DependencyKind) -> &mut Vec<JobName> {
        match kind {
            DependencyKind::Success => &mut self.after,
            DependencyKind::Any => &mut self.after_any,
            DependencyKind::Failure => &mut self.after_failure,
            DependencyKind::Start => &mut self.after_start,
            DependencyKind::Each => &mut self.after_each,
        }
    }

    pub fn dependency_lists(&mut self) -> [&mut Vec<JobName>; 5] {
        [&mut self.after, &mut self.after_any, &mut self.after_failure, &mut self.after_start, &mut self.after_each]
    }

    /// Applies `env` and `clean_env` to `environment`, and records them in `chosen`.
    pub fn apply_env(&mut self) -> Result<(), String> {
        if self.env.is_empty() && self.clean_env.is_none() {
            return Ok(());
        }
        self.chosen.clean = self.clean_env.take().unwrap_or(self.chosen.clean);
        let inherited = self.environment.take().unwrap_or_else(|| environment::cleaned(&[]));
        self.environment = Some(self.chosen.environment(&inherited, &inherited, &std::mem::take(&mut self.env))?);
        Ok(())
    }
}
