//! Keeps two processes from using one folder or socket.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result};

/// `None` if another process has the lock. It is held until the file is dropped or the process dies.
pub fn try_lock(path: &Path) -> Result<Option<File>> {
    let failed = || format!("cannot lock {}", path.display());
    let file = File::options().create(true).append(true).open(path).with_context(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(failed),
    }
}
