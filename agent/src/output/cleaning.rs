//! Removes the output of tasks that ended long ago.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::store::Store;

pub async fn keep_clean(store: Store, keep_for: Duration) {
    while !keep_for.is_zero() {
        let store = store.clone();
        let _ = tokio::task::spawn_blocking(move || clean(&store, keep_for)).await;
        tokio::time::sleep((keep_for / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600))).await;
    }
}

fn clean(store: &Store, keep_for: Duration) {
    let is_old = |folder: &PathBuf| {
        let modified = folder.metadata().and_then(|metadata| metadata.modified());
        modified.is_ok_and(|modified| modified.elapsed().is_ok_and(|age| age > keep_for))
    };
    let old: Vec<PathBuf> =
        entries(&store.root().join("output")).flat_map(|journal| entries(&journal)).filter(is_old).collect();
    // Listed second: a task has its record before it has its folder.
    let Ok(recorded) = store.tasks() else { return };
    for folder in old.iter().filter(|folder| !recorded.iter().any(|task| folder.ends_with(task.to_string()))) {
        if is_old(folder)
            && let Err(error) = fs::remove_dir_all(folder)
        {
            tracing::warn!("cannot remove the old output in {}: {error}", folder.display());
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
