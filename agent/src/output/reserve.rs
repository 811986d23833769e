//! The output reserve: keeps disk space for output, and keeps output from filling the disk.
//!
//! The reserve is empty files with preallocated blocks. A shim renames one into a segment, so whatever else is filling
//! the disk never sees that space free.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use nix::sys::statvfs::statvfs;
use rustix::fs::{FallocateFlags, fallocate};

use super::retention;
use super::segments::MAX_SEGMENT_SIZE;
use crate::store::{MIN_FREE_SPACE, Store, create_private_folder};

pub const DEFAULT_OUTPUT_RESERVE: u64 = 64 << 20;
/// Output stops growing at this much free space, which is before the node becomes unfit.
const LOW_SPACE: u64 = MIN_FREE_SPACE + 2 * MAX_SEGMENT_SIZE;
/// The reserve takes at most one part in this many of the disk. Old output may always keep as much.
const SHARE_OF_DISK: u64 = 8;
const MAX_TO_FREE: u64 = 256 << 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The checks to skip after a search that freed nothing, since a search reads every task's folder.
const CHECKS_BETWEEN_SEARCHES: u32 = 10;

/// The size and free space of the disk, or `None` if its filesystem does not say.
fn disk_of(path: &Path) -> Option<(u64, u64)> {
    let disk = statvfs(path).ok().filter(|disk| disk.blocks() > 0)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    Some((bytes(disk.blocks()), bytes(disk.blocks_available())))
}

pub fn is_low_on_space(path: &Path) -> bool {
    disk_of(path).is_some_and(|(_, free)| free < LOW_SPACE)
}

pub fn preallocate(file: &File, bytes: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::KEEP_SIZE, 0, bytes)?)
}

/// Moves a spare file to `to`. A task that `has_taken` as many as remain gets none, so that some are left for others.
pub fn take_spare(reserve: &Path, has_taken: usize, to: &Path) -> bool {
    let spares: Vec<_> = fs::read_dir(reserve).into_iter().flatten().flatten().collect();
    has_taken < spares.len() && spares.iter().any(|spare| fs::rename(spare.path(), to).is_ok())
}

/// Fills the reserve now, and starts a thread that refills it and frees space when the disk is nearly full.
pub fn maintain_reserve(store: Store, reserve: u64) {
    refill(&store, reserve);
    std::thread::spawn(move || {
        let mut pause = 0;
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            pause = u32::saturating_sub(pause, 1);
            if let Some((size, free)) = disk_of(store.root()).filter(|&(_, free)| free < LOW_SPACE && pause == 0) {
                let share = size / SHARE_OF_DISK;
                if retention::make_room(&store, LOW_SPACE - free + share.min(MAX_TO_FREE), share) == 0 {
                    pause = CHECKS_BETWEEN_SEARCHES;
                }
            }
            refill(&store, reserve);
        }
    });
}

fn refill(store: &Store, reserve: u64) {
    let Some((size, _)) = disk_of(store.root()) else { return };
    let (folder, new) = (store.reserve(), store.root().join("spare"));
    let wanted = reserve.min(size / SHARE_OF_DISK).div_ceil(MAX_SEGMENT_SIZE) as usize;
    let there = fs::read_dir(&folder).map_or(0, Iterator::count);
    for _ in (there..wanted)
        .take_while(|_| disk_of(store.root()).is_some_and(|(_, free)| free > LOW_SPACE + MAX_SEGMENT_SIZE))
    {
        let made = create_private_folder(&folder)
            .and_then(|()| preallocate(&File::create(&new)?, MAX_SEGMENT_SIZE))
            .and_then(|()| fs::rename(&new, folder.join(uuid::Uuid::new_v4().simple().to_string())));
        // Some filesystems cannot preallocate. Any output that is then lost is counted in the job's result.
        if made.is_err() {
            return;
        }
    }
}
