//! The flags of `serve`, `update` and `scale`.

use std::ffi::OsString;
use std::num::NonZeroU32;

use anyhow::Result;
use clap::Args;
use neap_protocol::api::{RangeRequest, ServingRequest, Submission, Update};
use neap_spec::job::JobKind;

use super::job_flags::{CommonFlags, EnvironmentFlags, TaskFlags, duration};
use crate::describe;

#[derive(Args)]
pub struct ServeFlags {
    /// A name for the job, which stands in for its id, and is its path and its `model` at the gateway
    #[arg(required_unless_present = "file")]
    name: Option<String>,
    #[command(flatten)]
    range: RangeFlags,
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    serving: ServingFlags,
    /// Show progress until the minimum, and at least one replica, is ready. Ctrl-C only stops the waiting
    #[arg(long)]
    pub wait: bool,
    /// The program and its arguments, which no shell reads
    // Only after `--`, so that a forgotten name is not taken from the command.
    #[arg(required_unless_present = "file", last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct UpdateFlags {
    /// An id, or the job's name
    #[arg(value_parser = super::not_empty())]
    pub job: String,
    /// Training: a new time limit, counted from its start
    #[arg(short, long, value_name = "DURATION", value_parser = duration)]
    time: Option<String>,
    /// The points of priority to give up
    #[arg(long, value_name = "N")]
    nice: Option<u32>,
    #[command(flatten)]
    range: RangeFlags,
    #[command(flatten)]
    serving: ServingFlags,
    /// Undo --ready
    #[arg(long, conflicts_with = "ready")]
    no_ready: bool,
    /// Undo --public
    #[arg(long, conflicts_with = "public")]
    private: bool,
    /// Undo --expose
    #[arg(long, conflicts_with = "expose")]
    no_expose: bool,
    /// Undo --target-concurrency
    #[arg(long, conflicts_with = "target_concurrency")]
    no_target_concurrency: bool,
    #[command(flatten)]
    task: TaskFlags,
    #[command(flatten)]
    environment: EnvironmentFlags,
    /// If there is no room for one more replica, wait for some, and never go below the minimum
    #[arg(long)]
    pub wait_for_room: bool,
    /// Call off a new version that is yet to be ready, and change nothing else
    #[arg(long, conflicts_with_all = ["RangeFlags", "ServingFlags", "TaskFlags", "EnvironmentFlags", "time", "nice", "no_ready", "private", "no_expose", "no_target_concurrency", "wait_for_room", "dry_run", "wait", "command"])]
    pub abort: bool,
    /// Say what would happen, and change nothing
    #[arg(long, conflicts_with = "wait")]
    pub dry_run: bool,
    /// Show progress until every replica is replaced, and fail if the rollout stops
    #[arg(long)]
    pub wait: bool,
    /// A new program. It keeps the job's --env, --clean-env and --chdir, and inherits the rest from this shell
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct RangeFlags {
    /// The guaranteed GPUs, a multiple of a replica's [for serve, the default is one replica]
    #[arg(long, value_name = "N", conflicts_with = "min_replicas")]
    min_gpu: Option<u32>,
    /// The most GPUs to grow into [for serve, the default is the minimum]
    #[arg(long, value_name = "N", conflicts_with = "max_replicas")]
    max_gpu: Option<u32>,
    /// The minimum in replicas: the form for --gpus 0
    #[arg(long, value_name = "N")]
    min_replicas: Option<u32>,
    /// The maximum in replicas
    #[arg(long, value_name = "N")]
    max_replicas: Option<u32>,
}

#[derive(Args)]
struct ServingFlags {
    /// A replica gets requests only while this path answers 200 [default: while it listens on $PORT]
    #[arg(long, value_name = "PATH", value_parser = super::not_empty())]
    ready: Option<String>,
    /// Under --ready, restart a replica that has not been ready by then. It also ends a rollout [default: 20m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    startup_limit: Option<String>,
    /// Under --ready, restart a replica that was ready, and has not been for this long [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    unready_limit: Option<String>,
    /// The longest that SIGTERM waits for a replica's requests in flight [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    drain: Option<String>,
    /// The longest that a request waits for a ready replica, before it gets 503 [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    max_wait: Option<String>,
    /// Let anyone who can reach the gateway use it, without a token
    #[arg(long)]
    public: Option<bool>,
    /// Open this path of a public model server, and what is below it, to others. Repeat it for more [default: inference routes only]
    #[arg(long, value_name = "PATH")]
    expose: Option<Vec<String>>,
    /// Have one replica for every N requests in flight, within the range [default: as many as there is room for]
    #[arg(long, value_name = "N")]
    target_concurrency: Option<NonZeroU32>,
    /// Under --target-concurrency, give replicas back once the load has been lower for this long [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    cooldown: Option<String>,
}

impl ServeFlags {
    pub fn submission(self) -> Result<Submission> {
        let (name, range, serving) = (self.name, self.range.into(), self.serving.into());
        let given = Submission { kind: JobKind::Inference, name, range, serving, ..Submission::default() };
        let (wishes, file) = self.common.wishes(self.command, given);
        describe::inference(wishes, file.as_deref())
    }
}

impl UpdateFlags {
    pub fn update(self) -> Result<Update> {
        let asked = ServingRequest::from(self.serving);
        let serving = ServingRequest {
            ready: asked.ready.or(self.no_ready.then(String::new)),
            public: asked.public.or(self.private.then_some(false)),
            expose: asked.expose.or(self.no_expose.then(Vec::new)),
            target_concurrency: asked.target_concurrency.or(self.no_target_concurrency.then_some(0)),
            ..asked
        };
        let Submission { gpus, cores, memory_bytes, gpu_model, grace, .. } = self.task.add_to(Submission::default());
        let EnvironmentFlags { env, clean_env, chdir } = self.environment;
        describe::warn_of_overridden(&env);
        let command: Vec<_> = self.command.into_iter().map(Into::into).collect();
        let inherits = !command.is_empty() || clean_env == Some(false) || env.iter().any(|(_, value)| value.is_none());
        Ok(Update {
            gpus,
            cores,
            memory_bytes,
            gpu_model,
            grace,
            range: self.range.into(),
            serving,
            command: Some(command).filter(|command| !command.is_empty()),
            directory: chdir.map(|path| describe::absolute(path.into_os_string().into())).transpose()?,
            environment: None,
            umask: None,
            env,
            clean_env,
            caller: inherits.then(describe::surroundings),
            below_minimum: false,
            time: self.time,
            nice: self.nice,
        })
    }
}

impl From<RangeFlags> for RangeRequest {
    fn from(RangeFlags { min_gpu, max_gpu, min_replicas, max_replicas }: RangeFlags) -> Self {
        Self { min_gpu, max_gpu, min_replicas, max_replicas }
    }
}

impl From<ServingFlags> for ServingRequest {
    fn from(flags: ServingFlags) -> Self {
        Self {
            ready: flags.ready,
            startup_limit: flags.startup_limit,
            unready_limit: flags.unready_limit,
            drain: flags.drain,
            max_wait: flags.max_wait,
            public: flags.public,
            expose: flags.expose,
            target_concurrency: flags.target_concurrency.map(NonZeroU32::get),
            cooldown: flags.cooldown,
        }
    }
}
