//! `neap slurm link`: links to the binary, under the names of Slurm's commands.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::COMMANDS;

fn command_names() -> impl Iterator<Item = &'static str> {
    COMMANDS.iter().map(|&(name, _)| name)
}

/// Makes a link to `binary` in `folder` for each command. If any name is taken by another file, it changes nothing.
pub fn link(binary: &Path, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}; name another folder", folder.display()))?;
    for path in command_names().map(|name| folder.join(name)) {
        ensure!(
            path.symlink_metadata().is_err() || is_link_to_neap(&path, binary),
            "{} exists, and is not a link to neap; remove it, or name another folder",
            path.display()
        );
    }
    command_names().try_for_each(|name| {
        replace_link(binary, folder, name).with_context(|| {
            format!("cannot make {}; name a folder that you can write to", folder.join(name).display())
        })
    })
}

/// A link to another copy of neap counts, since the binary may have moved.
fn is_link_to_neap(path: &Path, binary: &Path) -> bool {
    path.read_link().is_ok_and(|target| target == binary || target.ends_with("neap"))
}

/// Points a link at `binary` in one step, so that a running script never finds the command missing.
fn replace_link(binary: &Path, folder: &Path, name: &str) -> std::io::Result<()> {
    let (path, draft) = (folder.join(name), folder.join(format!(".{name}.{}", std::process::id())));
    if path.read_link().is_ok_and(|target| target == binary) {
        return Ok(());
    }
    symlink(binary, &draft)?;
    fs::rename(draft, path)
}
