//! The command line.

mod administration;
mod job_flags;
mod serving_flags;

use std::net::SocketAddr;
use std::path::PathBuf;

pub use administration::{LimitFlags, LimitsCommand, NodesCommand, PolicyCommand, RestoreOptions};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
pub use job_flags::TrainingFlags;
pub use serving_flags::{RangeFlags, ServeFlags, UpdateFlags};

use crate::up::Simulation;

#[derive(Parser)]
#[command(
    name = "neap",
    version,
    about = "A GPU cluster scheduler: limits that hold, and elastic inference",
    after_help = "Example:\n  neap up --simulate nodes=2,gpus=8    # then, in another terminal:\n  \
                  neap run -g 2 -- printenv CUDA_VISIBLE_DEVICES\n\n\
                  Exit codes: 0 done, 1 refused or failed, 2 wrong usage, 3 no coordinator reached."
)]
pub struct Args {
    /// Print data as JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

impl Args {
    /// Exits on wrong usage.
    pub fn read() -> Self {
        let matches = with_negative_numbers(Self::command()).try_get_matches().map_err(with_separator_tip);
        matches.and_then(|matches| Self::from_arg_matches(&matches)).unwrap_or_else(|error| error.exit())
    }
}

/// `submit` takes its command without `--`, so users try the same with `serve` and `update`.
fn with_separator_tip(mut error: clap::Error) -> clap::Error {
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let is_stray_word =
        error.kind() == ErrorKind::UnknownArgument && !context(ContextKind::InvalidArg).starts_with('-');
    if is_stray_word && context(ContextKind::Usage).contains("-- <CMD>") {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec!["put `--` before the command".into()]));
    }
    error
}

/// So that `-g -1` is refused as a bad number, and not as an unknown flag.
fn with_negative_numbers(command: clap::Command) -> clap::Command {
    let allow = |arg: clap::Arg| {
        let takes_values = arg.get_action().takes_values();
        arg.allow_negative_numbers(takes_values)
    };
    command.mut_args(allow).mut_subcommands(with_negative_numbers)
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a personal cluster in the foreground
    #[command(after_help = "Example:\n  neap up                              # this host and its GPUs\n  \
                            neap up --simulate nodes=2,gpus=8    # pretend hardware, real processes")]
    Up(UpOptions),
    #[command(flatten)]
    Client(Box<ClientCommand>),
    /// Run the coordinator service
    #[command(after_help = "Example:\n  neap coordinator --config /etc/neap/coordinator.toml")]
    Coordinator {
        /// The configuration file
        #[arg(long, value_name = "FILE", default_value = "/etc/neap/coordinator.toml")]
        config: PathBuf,
    },
    /// Run this node's agent service
    #[command(after_help = "Example:\n  neap agent --config /etc/neap/agent.toml")]
    Agent {
        /// The configuration file
        #[arg(long, value_name = "FILE", default_value = "/etc/neap/agent.toml")]
        config: PathBuf,
    },
    /// Run a gateway service, which routes requests to inference jobs
    #[command(after_help = "Example:\n  neap gateway --config /etc/neap/gateway.toml")]
    Gateway {
        /// The configuration file
        #[arg(long, value_name = "FILE", default_value = "/etc/neap/gateway.toml")]
        config: PathBuf,
    },
    /// Put a backup into NATS, while no coordinator runs
    #[command(after_help = "Example:\n  neap restore neap.backup\n  systemctl start neap-coordinator")]
    Restore(RestoreOptions),
    /// Turn MessagePack on standard input into JSON
    #[command(after_help = "Example:\n  nats sub 'neap.>' --translate 'neap decode'")]
    Decode,
    #[command(flatten)]
    Packaged(crate::packaged::Command),
    #[command(hide = true)]
    Shim { state_dir: PathBuf, task: u64 },
}

#[derive(clap::Args)]
pub struct UpOptions {
    /// The cluster's private folder [default: ~/.local/state/neap]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// A policy to put in force, in place of the one that the folder remembers
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// A backup to start from, in a new folder
    #[arg(long, value_name = "FILE")]
    pub restore: Option<PathBuf>,
    /// Go on with what is left of the folder's damaged, empty or rolled-back journal
    #[arg(long, conflicts_with = "restore")]
    pub restore_as_is: bool,
    /// Pretend hardware: nodes=2,gpus=8[,cores=64][,memory=512G][,model=H100]. Repeat it for a mixed cluster
    #[arg(long, value_name = "SPEC")]
    pub simulate: Vec<Simulation>,
    /// Where the gateway listens [default: a free port on loopback, the same as last time if it can]
    #[arg(long, value_name = "IP:PORT")]
    pub gateway: Option<SocketAddr>,
    /// A program that may use a GPU without taking it out of service. May be repeated
    #[arg(long, value_name = "NAME")]
    pub ignore_program: Vec<String>,
}

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Submit a training job, stream its output, and exit with its code. Ctrl-C cancels it
    #[command(after_help = "Example:\n  neap run -g 2 -- python train.py --epochs 3")]
    Run {
        /// Start each line with its rank [default: on a terminal, if there are several ranks]
        #[arg(long, display_order = 50)]
        label: bool,
        #[command(flatten)]
        job: TrainingFlags,
    },
    /// Submit a training job, and print its id
    #[command(after_help = "Example:\n  neap submit -N 2 -g 8 -t 6h --preemptible -- torchrun train.py")]
    Submit(TrainingFlags),
    /// Submit an inference job, and print its id
    #[command(after_help = "Example:\n  neap serve llama --min-gpu 2 --max-gpu 8 --ready /health --wait -- \\\n    \
                      sh -c 'exec vllm serve ./llama --served-model-name llama --port $PORT'")]
    Serve(ServeFlags),
    /// Change an inference job, replacing its replicas one by one if need be. With no change given, restart them
    ///
    /// What is not given stays as it is; the defaults below are those of `serve`. GPUs, cores, memory and the minimum
    /// can change only while the job is not placed.
    #[command(
        after_help = "Example:\n  neap update llama --wait -- sh -c 'exec vllm serve ./llama-2 --port $PORT'\n  \
                            neap update llama --target-concurrency 16    # restarts nothing"
    )]
    Update(UpdateFlags),
    /// Change an inference job's range. The minimum can change only while the job is not placed
    #[command(after_help = "Example:\n  neap scale llama --max-gpu 4")]
    #[command(mut_group("RangeFlags", |group| group.required(true)))]
    Scale {
        /// An id, or the job's name
        job: String,
        #[command(flatten)]
        range: RangeFlags,
    },
    /// End jobs
    #[command(after_help = "Example:\n  neap cancel 7 llama")]
    Cancel(Jobs),
    /// Stop jobs' tasks and release all that they hold, until they are resumed
    #[command(after_help = "Example:\n  neap pause llama")]
    Pause(Jobs),
    /// Put paused jobs at the back of the queue
    #[command(after_help = "Example:\n  neap resume llama")]
    Resume(Jobs),
    /// Wait for jobs to end, and exit 0 if all succeeded
    #[command(after_help = "Example:\n  neap wait 7 8 && echo both succeeded")]
    Wait(Jobs),
    /// List unfinished jobs
    #[command(after_help = "Example:\n  neap jobs --all")]
    Jobs {
        /// Finished ones too
        #[arg(short, long)]
        all: bool,
    },
    /// Show a job and its tasks
    #[command(after_help = "Example:\n  neap show 7")]
    Show(OneJob),
    /// Say why a job is held, queued, or below its maximum
    #[command(after_help = "Example:\n  neap why 7\n  held: max_cores is 8, 6 are in use, this job needs 3")]
    Why(OneJob),
    /// Print a job's output, from every rank, replica and attempt
    #[command(after_help = "Example:\n  neap logs 7 -f --rank 0")]
    Logs(LogsOptions),
    /// List the nodes, or remove one
    #[command(after_help = "Example:\n  neap nodes --gpus\n  neap nodes remove gpu-07")]
    Nodes {
        /// One line for each GPU
        #[arg(short, long)]
        gpus: bool,
        #[command(subcommand)]
        change: Option<NodesCommand>,
    },
    /// List the gateways
    #[command(after_help = "Example:\n  neap gateways")]
    Gateways,
    /// Let a node or GPU finish its training, move its replicas away, and give it no new task
    #[command(after_help = "Example:\n  neap drain gpu-01:3")]
    Drain(Target),
    /// Put a drained node or GPU back in service
    #[command(after_help = "Example:\n  neap undrain gpu-01")]
    Undrain(Target),
    /// Show usage beside each limit, or change one
    #[command(after_help = "Example:\n  neap limits\n  neap limits set alice --max-gpus 8")]
    Limits {
        #[command(subcommand)]
        change: Option<LimitsCommand>,
    },
    /// Show or replace the policy
    #[command(subcommand, after_help = "Example:\n  neap policy show > policy.toml\n  neap policy apply policy.toml")]
    Policy(PolicyCommand),
    /// Save the policy, the nodes and every job to one file, while the cluster runs
    #[command(after_help = "Example:\n  neap backup /var/backups/neap.backup")]
    Backup {
        /// It is replaced only once the new backup is whole. It holds jobs' environments, so only you can read it
        file: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Jobs {
    /// Ids, or names of unfinished inference jobs
    #[arg(required = true, value_name = "JOB", value_parser = not_empty())]
    pub jobs: Vec<String>,
}

#[derive(clap::Args)]
pub struct OneJob {
    /// An id, or the name of an unfinished inference job
    #[arg(value_parser = not_empty())]
    pub job: String,
}

#[derive(clap::Args)]
pub struct Target {
    /// A node, or one of its GPUs by index or UUID
    #[arg(value_name = "NODE[:GPU]", value_parser = not_empty())]
    pub target: String,
}

fn not_empty() -> clap::builder::NonEmptyStringValueParser {
    clap::builder::NonEmptyStringValueParser::new()
}

#[derive(clap::Args)]
pub struct LogsOptions {
    #[command(flatten)]
    pub job: OneJob,
    /// Keep printing until the job ends
    #[arg(short, long)]
    pub follow: bool,
    /// Only this rank, or this replica
    #[arg(long, visible_alias = "replica", value_name = "N")]
    pub rank: Option<u32>,
    /// Only this attempt
    #[arg(long, value_name = "N")]
    pub attempt: Option<u32>,
    /// Only one of the two streams [default: both, on standard output]
    #[arg(long)]
    pub stream: Option<StreamChoice>,
    /// Start each line with its rank or replica [default: on a terminal, if there are several]
    #[arg(long)]
    pub label: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum StreamChoice {
    Stdout,
    Stderr,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::Args;

    #[test]
    fn every_command_has_an_example() {
        let mut commands = vec![Args::command()];
        commands[0].clone().debug_assert();
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.starts_with("Example:\n"), "{} has no example", command.get_name());
            commands.extend(command.get_subcommands().filter(|each| !each.is_hide_set()).cloned());
        }
    }
}
