//! Writing files whole: a reader sees the old one or the new, never a part.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};

pub fn write_private(path: &Path, text: &str) -> Result<()> {
    write(path, text.as_bytes(), 0o600, None)
}

/// Nobody else can open it before it has its mode and group, and a link in its place is not followed.
pub fn write(path: &Path, bytes: &[u8], mode: u32, group: Option<u32>) -> Result<()> {
    let replace = || -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let mut partial = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        partial.write_all(bytes)?;
        fchown(partial.as_file(), None, group)?;
        partial.as_file().set_permissions(Permissions::from_mode(mode))?;
        partial.as_file().sync_all()?;
        Ok(partial.persist(path).map(drop)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
