//! The command line.

mod administration;
mod client;
mod entering;
mod filters;
mod history;
mod identity;
mod job_flags;
mod limit_flags;
mod reservations;
mod serving_flags;
mod setup;
mod step;
mod times;

use std::any::TypeId;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use administration::{
    AddOptions, GatewaysCommand, LimitsCommand, LoginNodesCommand, NodesCommand, PolicyCommand, RestoreOptions,
};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
pub use client::{ClientCommand, ExecOptions, LogsOptions, NamesCommand, StreamChoice, SubmitOptions};
pub use entering::{ForwardOptions, NotebookFlags, Ports};
pub use filters::{FilterFlags, ListOptions};
pub use history::{Grouping, Period, ReplayOptions, UsageOptions};
pub use identity::{EventsOptions, TokenCommand};
pub use job_flags::{RerunFlags, TrainingFlags, given_command};
pub use limit_flags::LimitFlags;
pub use neap_spec::request::flags::duration;
pub use reservations::{ReservationOptions, ReservationsCommand};
pub use serving_flags::{ServeFlags, UpdateFlags};
pub use setup::{InitOptions, InstallDir, SetupCommand};
pub use step::{SignalOptions, StepOptions};
pub use times::parse_moment;

use crate::logging::Logging;
use crate::simulation::Simulation;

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
    pub fn definition() -> clap::Command {
        lenient(Self::command())
    }

    /// Parses the process's arguments, and exits on wrong usage.
    pub fn read() -> Self {
        if let Some(options) = read_alone("submit") {
            return Self { json: false, command: Command::Client(ClientCommand::Submit(options).into()) };
        }
        let matches = Self::definition().try_get_matches().map_err(with_tip);
        matches.and_then(|matches| Self::from_arg_matches(&matches)).unwrap_or_else(|error| error.exit())
    }
}

/// Parses one subcommand without building the others' flags, which takes longer than the rest of a submit. Returns
/// `None` for help, errors and `--json`, which the full parser handles.
fn read_alone<Options: clap::Args>(name: &'static str) -> Option<Options> {
    let words = || std::env::args_os().skip(1);
    words().next().filter(|word| word == name)?;
    let matches = lenient(Options::augment_args(clap::Command::new(name))).try_get_matches_from(words());
    Options::from_arg_matches_mut(&mut matches.ok()?).ok()
}

/// Slurm's flags, and what to use instead.
const FROM_SLURM: [(&[&str], &str); 21] = [
    (&["--gres", "--gpus-per-node"], "--gpus, for each node"),
    (&["-G"], "--total-gpus"),
    (&["--gpus-per-task"], "--gpus-per-process"),
    (&["--cpus-per-task"], "--cores, for each node, or --cores-per-process"),
    (&["--cpus-per-gpu"], "--cores-per-gpu"),
    (&["--mem", "--mem-per-cpu", "--mem-per-gpu"], "--memory, --memory-per-core or --memory-per-gpu"),
    (&["--job-name", "-J"], "--name"),
    (&["--partition", "-p"], "--queue"),
    (&["--account", "-A"], "--bank"),
    (&["--dependency", "-d"], "--after, --after-any, --after-failure, --after-start, --after-each or --singleton"),
    (&["--export"], "--env or --clean-env"),
    (&["--ntasks", "-n"], "--processes, which makes room for them, or --nodes"),
    (&["--ntasks-per-node", "--tasks-per-node"], "--processes-per-node, which makes room for them"),
    (&["--nodelist", "-w"], "--on-nodes"),
    (&["--exclude", "-x"], "--exclude-nodes"),
    (&["--hold", "-H"], "--paused"),
    (&["--open-mode"], "--truncate, or nothing to append"),
    (&["--container-image", "--container-mounts", "--container-workdir"], "--image, --mount or --image-workdir"),
    (&["--mail-type", "--mail-user"], "--notify or --notify-to"),
    (&["--wrap"], "-- sh -c 'LINE'"),
    (&["--parsable"], "nothing: the id is all that `submit` prints"),
];

fn with_tip(mut error: clap::Error) -> clap::Error {
    if let Some(tip) = tip_for(&error) {
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn tip_for(error: &clap::Error) -> Option<String> {
    if error.kind() != ErrorKind::UnknownArgument {
        return None;
    }
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (word, usage) = (context(ContextKind::InvalidArg), context(ContextKind::Usage));
    // `submit` takes its command without `--`, so users try the same with `serve` and `update`.
    if !word.starts_with('-') && usage.contains("-- <CMD>") {
        return Some("put `--` before the command".to_owned());
    }
    let (_, own) = FROM_SLURM.iter().find(|(flags, _)| flags.contains(&&*word))?;
    matches!(usage.split(' ').nth(2), Some("submit" | "run"))
        .then(|| format!("that is Slurm's; use {own}. `neap slurm link` offers sbatch itself"))
}

/// Adjusts every argument: `-g -1` is refused as a bad number, not as an unknown flag, and choices ignore letter case.
/// An `Option<bool>` becomes a switch that can also turn off what a job file set: `--preemptible[=false]`.
fn lenient(command: clap::Command) -> clap::Command {
    let allow = |arg: clap::Arg| {
        let takes_values = arg.get_action().takes_values();
        let arg = arg.allow_negative_numbers(takes_values).ignore_case(takes_values);
        if !takes_values || arg.get_value_parser().type_id() != TypeId::of::<bool>() {
            return arg;
        }
        let switch = arg.num_args(0..=1).require_equals(true).default_missing_value("true");
        switch.value_parser(clap::builder::BoolishValueParser::new()).value_name("BOOL").hide_possible_values(true)
    };
    command.mut_args(allow).mut_subcommands(lenient)
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a personal cluster in the foreground
    #[command(after_help = "Example:\n  neap up                              # this host and its GPUs\n  \
                            neap up --simulate nodes=2,gpus=8    # pretend hardware, real processes")]
    Up(UpOptions),
    #[command(flatten)]
    Client(Box<ClientCommand>),
    /// Run a job history through the scheduler in virtual time, to see what a policy would do
    #[command(after_help = "Example:\n  neap usage --trace > history.csv\n  \
                            neap replay history.csv --simulate nodes=16,gpus=8 --policy now.toml --policy new.toml")]
    Replay(ReplayOptions),
    /// Save a cluster's address, and a token from standard input, for later commands
    #[command(after_help = "Example:\n  neap login https://head:7410    # asks for what `neap token create` printed")]
    Login {
        /// The coordinator's URL. Separate several with commas
        url: String,
    },
    #[command(flatten)]
    Setup(SetupCommand),
    /// Run the coordinator service
    #[command(after_help = "Example:\n  neap coordinator --config /etc/neap/coordinator.toml")]
    Coordinator {
        /// The configuration file
        #[arg(long, value_name = "FILE", default_value = neap_client::config::SERVER_CONFIG)]
        config: PathBuf,
        #[command(flatten)]
        log: Logging,
    },
    /// Run this node's agent service
    #[command(after_help = "Example:\n  neap agent --config /etc/neap/agent.toml")]
    Agent {
        /// The configuration file
        #[arg(long, value_name = "FILE", default_value = "/etc/neap/agent.toml")]
        config: PathBuf,
        #[command(flatten)]
        log: Logging,
    },
    /// Run a gateway service, which routes requests to inference jobs
    #[command(after_help = "Example:\n  neap gateway --config /etc/neap/gateway.toml")]
    Gateway {
        /// The configuration file
        #[arg(long, value_name = "FILE", default_value = "/etc/neap/gateway.toml")]
        config: PathBuf,
        #[command(flatten)]
        log: Logging,
    },
    /// Run a login node's service, which vouches for this host's users
    #[command(after_help = "Example:\n  neap login-node --config /etc/neap/login-node.toml")]
    LoginNode {
        /// The configuration file
        #[arg(long, value_name = "FILE", default_value = neap_protocol::credential::LOGIN_NODE_CONFIG)]
        config: PathBuf,
        #[command(flatten)]
        log: Logging,
    },
    /// Restore a backup into NATS. No coordinator may be running
    #[command(after_help = "Example:\n  neap restore neap.backup\n  systemctl start neap-coordinator")]
    Restore(RestoreOptions),
    /// Turn MessagePack on standard input into JSON
    #[command(after_help = "Example:\n  nats sub 'neap.>' --translate 'neap decode'")]
    Decode,
    #[command(flatten)]
    Packaged(crate::packaged::Command),
}

#[derive(clap::Args)]
pub struct UpOptions {
    /// The cluster's private folder [default: ~/.local/state/neap]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// A policy file to apply, replacing the cluster's current policy
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// A backup to start from, in a new folder
    #[arg(long, value_name = "FILE")]
    pub restore: Option<PathBuf>,
    /// Continue from what is left of the folder's damaged, empty or rolled-back journal
    #[arg(long, conflicts_with = "restore")]
    pub restore_as_is: bool,
    /// Simulated hardware: nodes=2,gpus=8[,cores=64][,memory=512G][,model=H100][,gpu-memory=80G][,label=ib]. Repeat
    /// it for a mixed cluster
    #[arg(long, value_name = "SPEC")]
    pub simulate: Vec<Simulation>,
    /// Where the gateway listens [default: a free port on loopback, the same as last time if it can]
    #[arg(long, value_name = "IP:PORT")]
    pub gateway: Option<SocketAddr>,
    /// A program that may use a GPU without taking it out of service. May be repeated
    #[arg(long, value_name = "NAME")]
    pub ignore_program: Vec<String>,
}

fn not_empty() -> clap::builder::NonEmptyStringValueParser {
    clap::builder::NonEmptyStringValueParser::new()
}

#[cfg(test)]
mod tests {
    use super::Args;

    #[test]
    fn every_command_has_an_example() {
        let mut commands = vec![Args::definition()];
        commands[0].clone().debug_assert();
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.starts_with("Example:\n"), "{} has no example", command.get_name());
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
