//! The arguments of `init`, `join` and `doctor`.

use std::path::PathBuf;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum SetupCommand {
    /// Set up a shared cluster's first server: NATS, keys, certificates and the services' configuration
    #[command(after_help = "Example:\n  sudo neap init --admin alice\n  \
                            sudo neap init --admin alice --servers head-1,head-2,head-3")]
    Init(InitOptions),
    /// Install the file from `neap nodes add`, `neap gateways add` or `neap init` on the host that it is for
    #[command(after_help = "Example:\n  sudo neap join gpu-08.neap\n  sudo systemctl enable --now neap-agent")]
    Join {
        /// The file; `-` reads standard input
        file: PathBuf,
        #[command(flatten)]
        place: Place,
    },
    /// Check this host's part of a cluster, and say what to fix. It exits 1 on a fault
    #[command(after_help = "Example:\n  sudo neap doctor")]
    Doctor(Place),
}

#[derive(clap::Args)]
pub struct InitOptions {
    /// One server or three, this host first, as nodes and users will reach them [default: this host's name]
    #[arg(long, value_name = "HOST,...", value_delimiter = ',')]
    pub servers: Vec<String>,
    /// An administrator besides root. May be repeated [default: whoever ran sudo]
    #[arg(long, value_name = "USER")]
    pub admin: Vec<String>,
    /// Only make the servers new certificates
    #[arg(long, conflicts_with_all = ["servers", "admin"])]
    pub renew: bool,
    #[command(flatten)]
    pub place: Place,
}

#[derive(clap::Args)]
pub struct Place {
    /// Keep everything in this folder, with no accounts or units, in place of /etc/neap
    #[arg(long)]
    pub dir: Option<PathBuf>,
}
