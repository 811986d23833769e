//! The commands that talk to a coordinator.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use jiff::Timestamp;
use neap_spec::request::RangeRequest;
use neap_spec::units::parse_duration;

use super::times::parse_moment;
use super::{
    EventsOptions, FilterFlags, GatewaysCommand, LimitsCommand, ListOptions, LoginNodesCommand, NodesCommand,
    PolicyCommand, RerunFlags, ReservationsCommand, ServeFlags, TokenCommand, TrainingFlags, UpdateFlags, UsageOptions,
    duration, not_empty,
};

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Submit a training job, stream its output, and exit with its code. Ctrl-C cancels it
    #[command(after_help = "Example:\n  neap run -g 2 -- python train.py --epochs 3\n  neap run --pty -g 1 -- bash")]
    Run {
        /// Start each line with its rank [default: on a terminal, if there are several ranks]
        #[arg(long, display_order = 50)]
        label: bool,
        /// Run the command on a terminal, connected to yours
        #[arg(long, display_order = 50, conflicts_with_all = ["label", "json"])]
        pty: bool,
        /// Pass standard input to rank 0 [default: unless it is /dev/null, or with --array or --user]
        #[arg(long, display_order = 50, conflicts_with = "pty")]
        stdin: Option<bool>,
        /// With --pty, stop the job once this client has been disconnected for this long [default: 1m]
        #[arg(long, display_order = 50, value_name = "DURATION", requires = "pty", value_parser = duration)]
        hang_up_after: Option<String>,
        #[command(flatten)]
        job: TrainingFlags,
    },
    /// Submit a training job, and print its id
    #[command(after_help = "Example:\n  neap submit -N 2 -g 8 -t 6h --preemptible -- torchrun train.py\n  \
                            neap submit --array 1-100%8 -g 1 train.sh\n  neap submit -f job.toml --after 7")]
    Submit(SubmitOptions),
    /// Submit a finished job again, with the same command, script, folder and environment, and print the new id
    ///
    /// Options that the job set are kept, and those that it left out take the policy's current defaults. A job's
    /// inherited variables are deleted a week after it ends; a later rerun inherits yours.
    #[command(after_help = "Example:\n  neap rerun 7\n  neap rerun 7 --failed --time 2h --memory 64G")]
    Rerun(RerunFlags),
    /// Run a command inside a running job, with its user, GPUs, folder and environment
    #[command(after_help = "Example:\n  neap exec 7 -- nvidia-smi\n  neap exec 7 --rank 1    # a shell")]
    Exec(ExecOptions),
    /// Carry connections from ports of this machine to your job's, until it ends
    #[command(after_help = "Example:\n  neap forward 7 6006\n  neap forward 7 9000:8888 --rank 1")]
    Forward(super::ForwardOptions),
    /// Start Jupyter in a job, forward it, and print its link. Run again, it reconnects
    #[command(after_help = "Example:\n  neap notebook --gpu-memory 10G -t 8h\n  \
                            neap notebook --name ngc -g 1 --image nvcr.io/nvidia/pytorch:25.01-py3")]
    Notebook(super::NotebookFlags),
    /// Print the settings with which ssh, scp, rsync and editors reach your jobs, as JOB.neap
    #[command(after_help = "Example:\n  neap ssh-config >> ~/.ssh/config\n  ssh 7.neap\n  ssh rank1.7.neap")]
    SshConfig,
    /// Carry one SSH connection, as a ProxyCommand
    #[command(hide = true, after_help = "Example:\n  neap ssh-proxy 7.neap alice")]
    SshProxy { host: String, user: String },
    /// Start processes on a running job's nodes, with a share of its cores and GPUs, and exit as they do
    ///
    /// The step waits while other steps have those cores and GPUs. It takes this command's folder, environment and
    /// standard input, and ends with it.
    #[command(after_help = "Example:\n  neap step -- hostname    # in a job's script: once on each node\n  \
                            neap step --job 7 -N 1 -g 1 -- python evaluate.py")]
    Step(super::StepOptions),
    /// Send a signal to a running job
    #[command(after_help = "Example:\n  neap signal 7 USR1\n  neap signal 7 TERM --step 2")]
    Signal(super::SignalOptions),
    /// Submit an inference job, and print its id
    #[command(after_help = "Example:\n  neap serve llama --min-gpu 2 --max-gpu 8 --ready /health --wait -- \\\n    \
                      sh -c 'exec vllm serve ./llama --served-model-name llama --port $PORT'")]
    Serve(ServeFlags),
    /// Change a job's options
    ///
    /// Options that are left out keep their values; the defaults shown below are those of a new job. Placed training
    /// takes only --time, --nice, --name, --comment, --retries and --notify. If the change needs it, a model's replicas are
    /// replaced one at a time. With no option, they are restarted. Its GPUs, cores, memory and minimum can change only while
    /// it is not placed.
    #[command(after_help = "Example:\n  neap update 7 --time +1h\n  neap update 8 --gpus 2 --unset after\n  \
                            neap update llama --wait -- sh -c 'exec vllm serve ./llama-2 --port $PORT'\n  \
                            neap update llama --target-concurrency 16    # restarts nothing")]
    Update(UpdateFlags),
    /// Change an inference job's range. The minimum can change only while the job is not placed
    #[command(after_help = "Example:\n  neap scale llama --max-gpu 4")]
    #[command(mut_group("range", |group| group.required(true)))]
    Scale {
        /// An id, or the job's name
        job: String,
        #[command(flatten)]
        range: RangeRequest,
    },
    /// Cancel the named jobs, or those that match the filters. Without --user, filters match only your own jobs
    #[command(after_help = "Example:\n  neap cancel 7 llama\n  neap cancel --name 'sweep-*' --state queued,held")]
    Cancel {
        /// Ids, elements like 7_3, or names of unfinished inference jobs
        #[arg(value_name = "JOB", value_parser = not_empty())]
        #[arg(required_unless_present = "FilterFlags", conflicts_with = "FilterFlags")]
        jobs: Vec<String>,
        #[command(flatten)]
        filter: FilterFlags,
        /// Cancel nothing, and list the jobs that would be cancelled
        #[arg(long)]
        dry_run: bool,
    },
    /// Stop jobs and release their resources until they are resumed
    #[command(after_help = "Example:\n  neap pause llama")]
    Pause {
        #[command(flatten)]
        each: Jobs,
        /// Let training that has started go on, and pause it only if it would be queued again
        #[arg(long)]
        let_run: bool,
    },
    /// Put paused jobs at the back of the queue
    #[command(after_help = "Example:\n  neap resume llama")]
    Resume(Jobs),
    /// Put one waiting job ahead of all others, until it starts. For administrators
    #[command(after_help = "Example:\n  neap expedite 7")]
    Expedite {
        #[command(flatten)]
        one: OneJob,
        /// Put it back in its place
        #[arg(long)]
        undo: bool,
    },
    /// Stop training jobs and queue them again, with the same ids. A job that has just ended can be queued again too
    #[command(after_help = "Example:\n  neap requeue 7")]
    Requeue {
        #[command(flatten)]
        each: Jobs,
        /// Leave them paused, to wait for `neap resume`
        #[arg(long)]
        paused: bool,
    },
    /// Wait for jobs to end, and exit 0 if all succeeded
    #[command(after_help = "Example:\n  neap wait 7 8 && echo both succeeded")]
    Wait {
        #[command(flatten)]
        each: Jobs,
        /// Give up after this long, and exit 124. The jobs go on
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// List unfinished jobs
    #[command(after_help = "Example:\n  neap jobs --me --watch\n  neap jobs --state failed --name 'sweep-*' --each")]
    Jobs(ListOptions),
    /// Print a link that logs in to the dashboard
    #[command(after_help = "Example:\n  xdg-open \"$(neap dashboard)\"")]
    Dashboard {
        /// How long the link works. The link contains a token, so do not share it
        #[arg(long, value_name = "DURATION", default_value = "12h", value_parser = duration)]
        expires: String,
    },
    /// Show a job, its history, its tasks and its GPU utilisation
    #[command(after_help = "Example:\n  neap show 7")]
    Show(OneJob),
    /// Explain why a job is held, queued or below its maximum, what would clear that, and its place in the queue
    #[command(after_help = "Example:\n  neap why 7\n  held: max_cores is 8, 6 are in use, this job needs 3")]
    Why(OneJob),
    /// Print a job's output, from every rank, replica and attempt
    #[command(after_help = "Example:\n  neap logs 7 -f --rank 0")]
    Logs(LogsOptions),
    /// List the nodes, or add or remove one
    #[command(after_help = "Example:\n  neap nodes --gpus\n  neap nodes add gpu-08\n  neap nodes remove gpu-07")]
    Nodes {
        /// Print one line for each GPU
        #[arg(short, long)]
        gpus: bool,
        #[command(subcommand)]
        change: Option<NodesCommand>,
    },
    /// List the queues, with their times and their numbers of nodes and jobs
    #[command(after_help = "Example:\n  neap queues")]
    Queues,
    /// List the gateways, or add or remove one
    #[command(after_help = "Example:\n  neap gateways")]
    Gateways {
        #[command(subcommand)]
        change: Option<GatewaysCommand>,
    },
    /// List the login nodes, whose users need no `neap login`, or add or remove one
    #[command(after_help = "Example:\n  neap login-nodes")]
    LoginNodes {
        #[command(subcommand)]
        change: Option<LoginNodesCommand>,
    },
    /// List or release the names of ended models, which are reserved for their owners for 30 days
    #[command(after_help = "Example:\n  neap names\n  neap names release llama")]
    Names {
        #[command(subcommand)]
        change: Option<NamesCommand>,
    },
    /// Create, list and revoke tokens, which give access to the API from other machines, and to your models
    #[command(subcommand, after_help = "Example:\n  neap token create --name laptop\n  neap token list")]
    Token(TokenCommand),
    /// Show the audit log: your own changes and changes to your jobs. Administrators see all of it
    #[command(after_help = "Example:\n  neap events --job 7\n  neap events --user alice --since 1y -n 1000")]
    Events(EventsOptions),
    /// Take a node or GPU out of service: its training finishes, its replicas move away, and it gets no new task
    #[command(after_help = "Example:\n  neap drain gpu-01:3\n  neap drain 'gpu-[01-04]' --reason 'new cables'\n  \
                            neap drain gpu-01 --at '2026-03-01 08:00'")]
    Drain {
        #[command(flatten)]
        what: Target,
        /// Drain a whole node at this time (18:00, a date and time, or +2h). Until then, no job that would run past it
        /// starts there
        #[arg(long, value_name = "TIME", value_parser = parse_moment)]
        at: Option<Timestamp>,
        /// A line for `neap nodes`, which everyone can read
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Put a drained node or GPU back in service, or cancel a planned drain
    #[command(after_help = "Example:\n  neap undrain gpu-01")]
    Undrain(Target),
    /// List the nodes that are set aside for some users or for maintenance, or change that
    #[command(
        after_help = "Example:\n  neap reservations\n  neap reservations set course --nodes gpu-01 --bank cs101 --until +3h"
    )]
    Reservations {
        #[command(subcommand)]
        change: Option<ReservationsCommand>,
    },
    /// Show usage beside each limit and budget, or change one
    #[command(after_help = "Example:\n  neap limits\n  neap limits set alice --max-gpus 8")]
    Limits {
        #[command(subcommand)]
        change: Option<LimitsCommand>,
    },
    /// Draw the tree of banks and users, with shares, usage and fair share
    #[command(after_help = "Example:\n  neap shares")]
    Shares,
    /// Report GPU-hours held, busy and idle, waits and preemptions, or export the job history
    #[command(after_help = "Example:\n  neap usage --since 30d\n  neap usage --by bank --period month --csv")]
    Usage(UsageOptions),
    /// Show or replace the policy, or import one from another scheduler's accounts
    #[command(subcommand, after_help = "Example:\n  neap policy show > policy.toml\n  neap policy apply policy.toml")]
    Policy(PolicyCommand),
    /// Save the policy, the nodes and every job to one file, while the cluster runs
    #[command(after_help = "Example:\n  neap backup /var/backups/neap.backup")]
    Backup {
        /// The file to write. An existing one is replaced only when the backup is complete. Only you can read it, since
        /// it holds unfinished jobs' environments
        file: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum NamesCommand {
    /// Release a name for anyone to use. Clients that still call it will reach the next model with that name
    #[command(after_help = "Example:\n  neap names release llama")]
    Release {
        /// One of your reserved names. An administrator may release anyone's
        #[arg(value_parser = not_empty())]
        name: String,
    },
}

#[derive(clap::Args)]
pub struct SubmitOptions {
    /// Submit nothing, and show what would happen now
    #[arg(long, display_order = 50)]
    pub dry_run: bool,
    #[command(flatten)]
    pub job: TrainingFlags,
}

#[derive(clap::Args)]
pub struct Jobs {
    /// Ids, elements like 7_3, or names of unfinished inference jobs
    #[arg(required = true, value_name = "JOB", value_parser = not_empty())]
    pub jobs: Vec<String>,
}

#[derive(clap::Args)]
pub struct OneJob {
    /// An id, an element like 7_3, or the name of an unfinished inference job
    #[arg(value_parser = not_empty())]
    pub job: String,
}

#[derive(clap::Args)]
pub struct Target {
    /// A node, or one of its GPUs by index or UUID. A range like 'gpu-[01-04]' names several
    #[arg(value_name = "NODE[:GPU]", required = true, value_parser = not_empty())]
    pub targets: Vec<String>,
}

#[derive(clap::Args)]
pub struct ExecOptions {
    /// An id, an element like 7_3, or the name of a model or of one of your unfinished jobs
    #[arg(value_parser = not_empty())]
    pub job: String,
    /// The rank or replica to run the command in [default: the lowest that is running]
    #[arg(long, visible_alias = "replica", value_name = "N")]
    pub rank: Option<u32>,
    /// Run the command on a terminal [default: if standard input and output are both terminals]
    #[arg(long)]
    pub pty: Option<bool>,
    /// The program and its arguments. They are not passed through a shell
    #[arg(trailing_var_arg = true, value_name = "CMD", default_value = "bash")]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct LogsOptions {
    #[command(flatten)]
    pub job: OneJob,
    /// Keep printing until the job ends
    #[arg(short, long)]
    pub follow: bool,
    /// Only the last N lines that each task has written so far
    #[arg(short = 'n', long, value_name = "N")]
    pub tail: Option<usize>,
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
