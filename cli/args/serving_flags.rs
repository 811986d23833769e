//! The arguments of `serve` and `update`. Their job options are defined by [`JobRequest`].

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Command, value_parser};
use neap_protocol::api::Update;
use neap_spec::job::JobKind;
use neap_spec::request::{JobRequest, Purpose, ServingRequest, flags};

use super::job_flags::{Options, TakesOptions, given_command};
use super::not_empty;
use crate::job_request;

#[derive(Args)]
pub struct ServeFlags {
    /// A job file: TOML whose keys are these flags, and `command`. Flags override it
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: Options<Self>,
    /// Show progress until the minimum, and at least one replica, is ready. Ctrl-C only stops the waiting
    #[arg(long)]
    pub wait: bool,
    /// The program and its arguments, which no shell reads
    // Only after `--`, so that a forgotten name is not taken from the command.
    #[arg(required_unless_present_any = ["file", "image"], last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl TakesOptions for ServeFlags {
    const PURPOSE: Purpose = Purpose::Submit(JobKind::Inference);

    fn adjust(command: Command) -> Command {
        let help = "A name for the job, which stands in for its id, and is its path and its `model` at the gateway";
        let nodes = "The nodes that each replica spans, with --gpus on each. The first gets the requests [default: 1]";
        let command = command.mut_arg("nodes", |flag| flag.help(nodes));
        let command =
            command.mut_arg("gpus", |flag| flag.help("GPUs for a replica, on each of its nodes [default: 1]"));
        refuse_off_values(command).mut_arg("name", |flag| flag.long(None).required_unless_present("file").help(help))
    }
}

impl ServeFlags {
    pub fn request(self) -> Result<JobRequest> {
        let request = JobRequest { kind: JobKind::Inference, command: given_command(self.command), ..self.options.0 };
        job_request::inference(request, self.file.as_deref())
    }
}

/// The API takes an empty path or 0 for "off". On a command line they are more likely a mistake.
fn refuse_off_values(command: Command) -> Command {
    let command = command.mut_arg("ready", |flag| flag.value_parser(not_empty()));
    command.mut_arg("target_concurrency", |flag| flag.value_parser(value_parser!(u32).range(1..)))
}

#[derive(Args)]
pub struct UpdateFlags {
    /// An id, or the job's name
    #[arg(value_parser = not_empty())]
    pub job: String,
    #[command(flatten)]
    options: Options<Self>,
    /// Training: return these options to their defaults, like after, begin, time, on-nodes or totals
    #[arg(long, value_name = "OPTION,...", value_delimiter = ',', conflicts_with = "abort")]
    unset: Vec<String>,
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
    /// Undo --spread
    #[arg(long, conflicts_with_all = ["spread", "abort"])]
    no_spread: bool,
    /// Undo --share
    #[arg(long, conflicts_with_all = ["share", "abort"])]
    no_share: bool,
    /// Undo --caller-limit
    #[arg(long, conflicts_with_all = ["caller_limit", "abort"])]
    no_caller_limit: bool,
    /// Undo --no-hand-over
    #[arg(long, conflicts_with_all = ["no_hand_over", "abort"])]
    hand_over: bool,
    /// If there is no room for one more replica, wait for some, and never go below the minimum
    #[arg(long)]
    pub wait_for_room: bool,
    /// Call off a new version that is still on trial, and change nothing else
    #[arg(long, conflicts_with_all = [flags::GROUP, "no_ready", "private", "no_expose", "no_target_concurrency"])]
    #[arg(conflicts_with_all = ["wait_for_room", "dry_run", "wait", "command"])]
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

impl TakesOptions for UpdateFlags {
    const PURPOSE: Purpose = Purpose::Update;

    fn adjust(command: Command) -> Command {
        let parse =
            |text: &str| flags::duration(text.strip_prefix(['+', '-']).unwrap_or(text)).map(|_| text.to_owned());
        refuse_off_values(command).mut_arg("time", |flag| {
            let help = "Training: a new time limit, counted from its start, or a change like +1h or -30m";
            flag.help(help).allow_hyphen_values(true).value_parser(parse)
        })
    }
}

impl UpdateFlags {
    pub fn update(self) -> Result<Update> {
        let mut request = JobRequest { command: given_command(self.command), ..self.options.0 };
        request.serving = request.serving.or(ServingRequest {
            ready: self.no_ready.then(String::new),
            public: self.private.then_some(false),
            expose: self.no_expose.then(Vec::new),
            target_concurrency: self.no_target_concurrency.then_some(0),
            spread: self.no_spread.then_some(false),
            share: self.no_share.then(Vec::new),
            caller_limit: self.no_caller_limit.then(Vec::new),
            no_hand_over: self.hand_over.then_some(false),
            ..ServingRequest::default()
        });
        request.directory = request.directory.map(neap_client::caller::absolute).transpose()?;
        request.begin = request.begin.map(job_request::begin_for_api).transpose()?;
        job_request::warn_of_overridden(&request.env);
        let keeps_a_variable = request.env.iter().any(|(_, value)| value.is_none());
        let inherits = request.command.is_some() || request.clean_env == Some(false) || keeps_a_variable;
        let caller = inherits.then(job_request::caller_environment);
        Ok(Update { request, caller, below_minimum: false, unset: self.unset })
    }
}
