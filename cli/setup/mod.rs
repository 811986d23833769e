//! Setting up a shared cluster's hosts, and checking them.

mod certificates;
mod doctor;
mod init;
mod join;
mod layout;
mod server;
mod units;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use layout::Layout;
use nix::unistd::geteuid;
use serde::Serialize;

use crate::args::SetupCommand;
use crate::files::{self, Owner};
use crate::print::{self, shell_word};

pub async fn run(command: SetupCommand, json: bool) -> Result<ExitCode> {
    match command {
        SetupCommand::Init(options) => init::run(options)?,
        SetupCommand::Join { file, install_dir } => join::run(&file, &Layout::to_write(install_dir)?)?,
        SetupCommand::Doctor(install_dir) => return doctor::run(&Layout::to_read(install_dir)?, json).await,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn write_invitation(file: &Path, invitation: &impl Serialize) -> Result<()> {
    let text = toml::to_string(invitation)?;
    let text = format!("# For `neap join`. It holds a key, so delete it once it is installed.\n{text}");
    // The user who ran sudo owns the file, since they will copy it with their own ssh keys.
    let caller = std::env::var("SUDO_UID").ok().and_then(|id| id.parse().ok()).filter(|_| geteuid().is_root());
    files::write(file, text.as_bytes(), 0o600, caller.map(Owner::User))
}

pub fn explain_invitation(file: &Path, host: &str) {
    let name = shell_word(&file.file_name().unwrap_or_default().to_string_lossy());
    print::note(format!("wrote {}. Copy it to {host}, and there: sudo neap join {name}", file.display()));
}
