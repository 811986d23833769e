//! What an installation needs beside the binary.

use std::io;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

use crate::args::Args;
use crate::print;

#[derive(Subcommand)]
pub enum Command {
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(neap completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "neap", &mut script);
            print::bytes_to(io::stdout(), &script)
        }
    }
}
