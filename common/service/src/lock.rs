//! Keeps two processes from using one folder or socket.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result};

/// Locks a file, or returns `None` if another process holds the lock. It lasts until the file is dropped.
pub fn try_lock(path: &Path) -> Result<Option<File>> {
    let failed = || format!("cannot lock {}", path.display());
    let file = File::options().create(true).append(true).open(path).with_context(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(failed),
    }
}
