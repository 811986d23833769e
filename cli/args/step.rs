//! The arguments of `step` and `signal`.

use std::ffi::OsString;

use clap::{Args, value_parser};
use neap_protocol::api::MAX_PROCESSES_PER_NODE;
use neap_spec::image::{Mount, Reference};
use neap_spec::program::SignalTarget;
use neap_spec::request::flags;

use super::client::OneJob;
use super::{duration, not_empty};

#[derive(Args)]
pub struct StepOptions {
    /// The job [default: the one that this command runs in]
    #[arg(long, value_parser = not_empty())]
    pub job: Option<String>,
    /// How many of the job's nodes to use [default: those of --on-nodes, or all]
    #[arg(short = 'N', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub nodes: Option<u32>,
    /// These nodes must be among the step's
    #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
    pub on_nodes: Vec<String>,
    /// Processes on each node
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_PROCESSES_PER_NODE)))]
    pub processes: u32,
    /// GPUs for each process [default: the processes of a node share all of its GPUs]
    #[arg(short, long, value_name = "N")]
    pub gpus: Option<u32>,
    /// Cores for each process, which other steps then wait for [default: none]
    #[arg(short, long, value_name = "N")]
    pub cores: Option<u32>,
    /// Share cores and GPUs with other steps, and wait for none
    #[arg(long)]
    pub overlap: bool,
    /// A name to show [default: the program's]
    #[arg(long)]
    pub name: Option<String>,
    /// Stop the step after this long
    #[arg(short, long, value_name = "DURATION", value_parser = duration)]
    pub time: Option<String>,
    /// Start each line with its process's number
    #[arg(long)]
    pub label: bool,
    /// Let the other processes run on when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// Run process 0 on a terminal, connected to yours
    #[arg(long, conflicts_with = "label")]
    pub pty: bool,
    /// Run in this image [default: the job's, if it has one]
    #[arg(long, value_name = "REF", value_parser = flags::checked(str::parse::<Reference>))]
    pub image: Option<String>,
    /// Show this folder of the node in that image too. May be repeated
    #[arg(long, value_name = "PATH[:TARGET][:ro]", requires = "image", value_parser = flags::checked(str::parse::<Mount>))]
    pub mount: Vec<String>,
    /// The program and its arguments. They are not passed through a shell
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct SignalOptions {
    #[command(flatten)]
    pub job: OneJob,
    /// A name, such as USR1, or a number
    #[arg(value_parser = flags::checked(neap_service::signal::parse))]
    pub signal: String,
    /// The processes that get it [default: handlers]
    #[arg(long, value_name = "PROCESSES", value_parser = flags::one_of(SignalTarget::ALL, SignalTarget::word))]
    pub to: Option<SignalTarget>,
    /// Only the processes of this step
    #[arg(long, value_name = "N", conflicts_with = "to")]
    pub step: Option<u32>,
}
