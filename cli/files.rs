//! The files that commands read and write.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};
use neap_files::text_file::{self, SizeLimit};

/// The owner to give a file, instead of the user who writes it.
#[derive(Clone, Copy)]
pub enum Owner {
    User(u32),
    Group(u32),
}

pub fn write_private(path: &Path, text: &str) -> Result<()> {
    write(path, text.as_bytes(), 0o600, None)
}

/// Replaces a file atomically. The file has its mode and owner before anyone else can open it, and a symbolic link in
/// its place is replaced, not followed.
pub fn write(path: &Path, bytes: &[u8], mode: u32, owner: Option<Owner>) -> Result<()> {
    let replace = || -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let mut partial = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        partial.write_all(bytes)?;
        match owner {
            Some(Owner::User(user)) => fchown(partial.as_file(), Some(user), None)?,
            Some(Owner::Group(group)) => fchown(partial.as_file(), None, Some(group))?,
            None => {}
        }
        partial.as_file().set_permissions(Permissions::from_mode(mode))?;
        partial.as_file().sync_all()?;
        Ok(partial.persist(path).map(drop)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Reads a text file, or standard input for `-`.
pub fn read_text(path: &Path, limit: &SizeLimit) -> Result<String> {
    match path == Path::new("-") {
        true => limit.read(standard_input()?, "standard input"),
        false => limit.read(text_file::open(path)?, &path.display().to_string()),
    }
}

pub fn standard_input() -> Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned().context("cannot read standard input")?.into())
}
