//! The commands that produce the rest of an installation: nats-server, completions, man pages and Slurm's commands.

mod man_pages;

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use neap_spec::text::printable;

use crate::args::Args;
use crate::{nats_server, print};

#[derive(Subcommand)]
pub enum Command {
    /// Fetch a current nats-server, and print its path
    ///
    /// For root it is installed in /usr/local/bin, where the services and every user find it, and for other users in
    /// ~/.local/share/neap. The first of these is used: a server of 2.12 or later that is installed or named by
    /// NEAP_NATS_SERVER; Debian's package, from the host's mirror; the upstream release, checked against a pinned
    /// checksum.
    #[command(after_help = "Example:\n  sudo neap get-nats-server")]
    GetNatsServer,
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(neap completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a man page for every command
    #[command(after_help = "Example:\n  neap man-pages ~/.local/share/man/man1")]
    ManPages {
        /// The folder to write to, which is created if it is missing
        folder: PathBuf,
    },
    /// Offer Slurm's commands
    #[command(subcommand, after_help = "Example:\n  neap slurm link ~/.local/bin")]
    Slurm(SlurmCommand),
}

#[derive(Subcommand)]
pub enum SlurmCommand {
    /// Put sbatch, srun, salloc, squeue, sacct, sacctmgr, scancel, scontrol and sinfo in a folder, as links to this binary
    #[command(after_help = "Example:\n  neap slurm link ~/.local/bin\n  sbatch train.sh")]
    Link {
        /// The folder, which is created if it is missing. Only links to neap are replaced
        folder: PathBuf,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::GetNatsServer => print::line(printable(&nats_server::fetch()?.to_string_lossy())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::definition(), "neap", &mut script);
            print::bytes_to(io::stdout(), &script)
        }
        Command::ManPages { folder } => man_pages::write(Args::definition(), &folder),
        Command::Slurm(SlurmCommand::Link { folder }) => neap_slurm::link::link(&std::env::current_exe()?, &folder),
    }
}
