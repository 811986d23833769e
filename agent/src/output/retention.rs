//! Removes the output of tasks that ended long ago, and sooner if output is what fills the disk.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use neap_spec::ids::TaskId;
use neap_spec::units::format_size;

use super::{readers, segments};
use crate::store::Store;

pub async fn expire_old_output(store: Store, keep_for: Duration) {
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
    // List the tasks after the folders: a task's record is written before its folder is created.
    let Ok(recorded) = store.tasks() else { return };
    for folder in old.iter().filter(|folder| !recorded.iter().any(|task| folder.ends_with(task.to_string()))) {
        if is_old(folder)
            && let Err(error) = fs::remove_dir_all(folder)
        {
            tracing::warn!("cannot remove the old output in {}: {error}", folder.display());
        }
    }
}

/// Frees `wanted` bytes of ended tasks' output, but leaves at least `kept`. It removes the middles of the longest
/// outputs first, and then whole outputs, oldest first. Returns the bytes freed.
pub fn make_room(store: &Store, wanted: u64, kept: u64) -> u64 {
    let mut outputs = Vec::new();
    for folder in entries(&store.root().join("output")).flat_map(|journal| entries(&journal)) {
        let task = folder.file_name().and_then(|name| name.to_str()?.parse().ok()).map(TaskId);
        if task.is_some_and(|task| !store.is_live(task)) && !readers::is_any_before(&folder, u64::MAX) {
            let size = |start: u64| Some((start, fs::metadata(folder.join(start.to_string())).ok()?.len()));
            let segments: Vec<_> = segments::segment_starts(&folder).into_iter().flatten().filter_map(size).collect();
            outputs.push((task, folder, segments));
        }
    }
    let total: u64 = outputs.iter().flat_map(|(.., segments)| segments).map(|(_, size)| size).sum();
    let (wanted, mut freed) = (wanted.min(total.saturating_sub(kept)), 0);
    let remove =
        |folder: &Path, (start, size): (u64, u64)| fs::remove_file(folder.join(start.to_string())).map_or(0, |()| size);
    outputs.sort_by_key(|(.., segments)| Reverse(segments.len()));
    for (_, folder, segments) in &mut outputs {
        // Keep the first segment and the last two, since the last may have only a line or two.
        while freed < wanted && segments.len() > 3 {
            freed += remove(folder, segments.remove((segments.len() - 1) / 2));
        }
    }
    outputs.sort_by_key(|&(task, ..)| task);
    for (_, folder, mut segments) in outputs {
        segments.retain(|&(_, size)| size > 0);
        if let Some(&(start, size)) = segments.last().filter(|_| freed < wanted) {
            freed += segments.into_iter().map(|segment| remove(&folder, segment)).sum::<u64>();
            // An empty segment shows readers a gap, rather than a task that printed nothing.
            let _ = File::options().create(true).append(true).open(folder.join((start + size).to_string()));
        }
    }
    if freed > 0 {
        tracing::warn!("the disk is nearly full, so {} of ended tasks' output was removed", format_size(freed));
    }
    freed
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
