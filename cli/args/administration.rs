//! The arguments of the commands for administrators.

use std::path::PathBuf;

use clap::Subcommand;
use neap_spec::ids::NodeName;

use super::{LimitFlags, not_empty};

#[derive(Subcommand)]
pub enum NodesCommand {
    /// Write the file that a new node installs with `neap join`
    #[command(
        after_help = "Example:\n  neap nodes add gpu-08\n  scp gpu-08.neap gpu-08: && ssh gpu-08 sudo neap join gpu-08.neap"
    )]
    Add(AddOptions),
    /// Remove a node and revoke its key. If the node is silent, its tasks are given up as lost
    #[command(after_help = "Example:\n  neap nodes remove gpu-07")]
    Remove {
        /// The node's name
        #[arg(value_parser = not_empty())]
        node: String,
        /// Give up the node's tasks at once, without waiting for their leases. Use it only if you know that nothing
        /// runs there
        #[arg(long)]
        force: bool,
    },
}

#[derive(Subcommand)]
pub enum GatewaysCommand {
    /// Write the file that an additional gateway host installs with `neap join`
    #[command(after_help = "Example:\n  neap gateways add edge-1")]
    Add(AddOptions),
    /// Revoke a gateway's key
    #[command(after_help = "Example:\n  neap gateways remove edge-1")]
    Remove {
        /// The gateway's name
        #[arg(value_parser = not_empty())]
        name: String,
    },
}

#[derive(Subcommand)]
pub enum LoginNodesCommand {
    /// Trust a host to say which of its Unix users is calling, and write the file that it installs with `neap join`
    #[command(after_help = "Example:\n  neap login-nodes add login-1")]
    Add {
        #[command(flatten)]
        options: AddOptions,
        /// Let administrators have their powers there. Root on that host can then be any of them
        #[arg(long)]
        administrators: bool,
    },
    /// Stop trusting a host, and revoke the tokens that were made there
    #[command(after_help = "Example:\n  neap login-nodes remove login-1")]
    Remove {
        /// The login node's name
        #[arg(value_parser = not_empty())]
        name: String,
    },
}

#[derive(clap::Args)]
pub struct AddOptions {
    /// A name of letters, digits, `-` and `_`
    #[arg(value_parser = |name: &str| NodeName::try_from(name.to_owned()))]
    pub name: NodeName,
    /// The file to write, which only you can read [default: NAME.neap]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Issue a new key, and revoke the current one at once. Running jobs are not affected
    #[arg(long)]
    pub new_key: bool,
}

#[derive(clap::Args)]
pub struct RestoreOptions {
    /// The file that `neap backup` wrote
    #[arg(required_unless_present = "as_is")]
    pub file: Option<PathBuf>,
    /// The coordinator's configuration, which names the NATS to restore into
    #[arg(long, value_name = "FILE", default_value = neap_client::config::SERVER_CONFIG)]
    pub config: PathBuf,
    /// Restore even if NATS already has a journal with jobs
    #[arg(long)]
    pub replace: bool,
    /// Use no backup: continue from what is left of a damaged, empty or rolled-back journal
    #[arg(long, conflicts_with_all = ["file", "replace"])]
    pub as_is: bool,
}

#[derive(Subcommand)]
pub enum LimitsCommand {
    /// Change some of a user's limits. Each takes a number, `unlimited`, or `default`
    #[command(after_help = "Example:\n  neap limits set alice --bank ml --max-gpus 8 --max-running-jobs unlimited")]
    Set {
        /// The user whose limits change
        user: String,
        /// The bank [default: the user's first]
        #[arg(long)]
        bank: Option<String>,
        #[command(flatten)]
        limits: LimitFlags,
    },
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Print the whole policy as TOML
    #[command(after_help = "Example:\n  neap policy show > policy.toml\n  neap policy show --previous")]
    Show {
        /// Show the policy from N applies ago, by default 1. Five are kept. For administrators
        #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "1")]
        previous: Option<usize>,
    },
    /// Replace the whole policy, or change nothing if the file has a problem
    #[command(after_help = "Example:\n  neap policy apply policy.toml --dry-run")]
    Apply {
        /// The policy as TOML; `-` reads standard input
        file: PathBuf,
        /// Change nothing, and show what would happen to the current jobs
        #[arg(long)]
        dry_run: bool,
    },
    /// Convert flux-accounting's CSV export or a `sacctmgr dump` to a policy, and print it. Needs no cluster
    #[command(after_help = "Example:\n  sacctmgr dump mycluster file=slurm.cfg\n  \
                            neap policy import slurm.cfg > policy.toml")]
    Import {
        /// The dump, or the export's files
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}
