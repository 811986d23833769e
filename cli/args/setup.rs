//! The arguments of `init`, `join` and `doctor`.

use std::path::PathBuf;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum SetupCommand {
    /// Set up a shared cluster's first server: NATS, keys, certificates and the services' configuration
    #[command(after_help = "Example:\n  sudo neap init --admin alice\n  \
                            sudo neap init --admin alice --servers head-1,head-2,head-3")]
    Init(InitOptions),
    /// Set up this host from the file that `neap nodes add`, `neap gateways add`, `neap login-nodes add` or `neap init`
    /// wrote for it
    #[command(after_help = "Example:\n  sudo neap join gpu-08.neap\n  sudo systemctl enable --now neap-agent")]
    Join {
        /// The file; `-` reads standard input
        file: PathBuf,
        #[command(flatten)]
        install_dir: InstallDir,
    },
    /// Check this host's part of a cluster, and say what to fix. Exits 1 on a fault
    #[command(after_help = "Example:\n  sudo neap doctor")]
    Doctor(InstallDir),
}

#[derive(clap::Args)]
pub struct InitOptions {
    /// One or three servers, this host first, by the names that nodes and users will use [default: this host's name]
    #[arg(long, value_name = "HOST,...", value_delimiter = ',')]
    pub servers: Vec<String>,
    /// An administrator besides root. May be repeated [default: whoever ran sudo]
    #[arg(long, value_name = "USER")]
    pub admin: Vec<String>,
    /// Only renew the servers' certificates
    #[arg(long, conflicts_with_all = ["servers", "admin"])]
    pub renew: bool,
    #[command(flatten)]
    pub install_dir: InstallDir,
}

#[derive(clap::Args)]
pub struct InstallDir {
    /// Keep everything in this folder instead of /etc/neap, and create no accounts or systemd units
    #[arg(long)]
    pub dir: Option<PathBuf>,
}
