//! `backup`, which goes through the API, and `restore`, which goes straight to NATS.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use neap_coordinator::{Backup, Config};
use neap_files::text_file;
use neap_spec::units::format_size;
use serde_json::{Value, json};

use super::Context;
use crate::args::RestoreOptions;
use crate::print;

pub(super) async fn save(context: &Context, file: &Path) -> Result<()> {
    let shown = file.display();
    let is_special = fs::metadata(file).is_ok_and(|metadata| !metadata.is_file());
    ensure!(!is_special && file != "-", "{shown} is not a plain file; name the file to write, such as neap.backup");
    // Resolve symbolic links, so that the target is replaced and not the link.
    let file = &file.canonicalize().or_else(|_| std::path::absolute(file))?;
    let folder = file.parent().unwrap_or(file);
    let unwritable = || format!("cannot write {shown}; check that its folder exists, is yours and has room");
    let mut partial = tempfile::NamedTempFile::new_in(folder).with_context(unwritable)?;
    let (mut body, mut size) = (context.client.stream("/v1/backup").await?, 0);
    while let Some(piece) = body.next_piece().await? {
        partial.write_all(&piece).with_context(unwritable)?;
        size += piece.len() as u64;
    }
    partial.as_file().sync_all().with_context(unwritable)?;
    let taken_at = Backup::open(partial.reopen()?).context("cannot use the coordinator's answer")?.taken_at;
    partial.persist(file).with_context(unwritable)?;
    fs::File::open(folder).and_then(|folder| folder.sync_all()).with_context(unwritable)?;
    let outcome = json!({ "bytes": size, "taken_at": taken_at.rfc3339() });
    context.confirm(&outcome, &format!("saved {} to {shown}", format_size(size)))
}

pub fn read(file: &Path) -> Result<Backup> {
    let read = fs::File::open(file).map_err(Into::into).and_then(Backup::open);
    read.with_context(|| format!("cannot restore {}", file.display()))
}

pub async fn restore(RestoreOptions { file, config, replace, .. }: RestoreOptions, json: bool) -> Result<()> {
    let backup = file.as_deref().map(read).transpose()?;
    ensure!(config.exists(), "there is no {}; give the coordinator's configuration with --config", config.display());
    let outcome = restore_into(backup, &text_file::read_toml(&config)?, replace).await?;
    print::note("now start the coordinators");
    if json { print::json(&outcome) } else { Ok(()) }
}

/// Restores the backup, or without one, what is left of the journal.
pub async fn restore_into(backup: Option<Backup>, config: &Config, replaces: bool) -> Result<Value> {
    let (said, outcome) = match backup {
        Some(backup) => {
            let taken_at = backup.taken_at.rfc3339();
            backup.restore(config, replaces).await?;
            (format!("restored the backup of {taken_at}"), json!({ "taken_at": taken_at }))
        }
        None => {
            let last = neap_coordinator::restore_as_is(config).await?;
            (format!("kept the journal up to entry {last}"), json!({ "last_entry": last }))
        }
    };
    print::note(format!("{said}. Waiting jobs that may have run since will be paused; see `neap jobs`"));
    Ok(outcome)
}
