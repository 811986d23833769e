//! Keeps room on the disk for output, and keeps output from filling the disk.
//!
//! The reserve is empty files whose blocks are allocated. A shim renames one into a segment, so whatever else is
//! filling the disk never sees that room free.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use nix::sys::statvfs::statvfs;
use rustix::fs::{FallocateFlags, fallocate};

use super::retention;
use super::segments::LONGEST_SEGMENT;
use crate::store::{LEAST_FREE, Store, create_private_folder};

pub const USUAL_RESERVE: u64 = 64 << 20;
/// Output stops growing here, which is before the node becomes unfit.
const SHORT: u64 = LEAST_FREE + 2 * LONGEST_SEGMENT;
/// Of a small disk, the reserve takes at most one part in this many. Old output may always keep as much.
const SHARE_OF_DISK: u64 = 8;
const MOST_TO_FREE: u64 = 256 << 20;
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A search reads every task's folder, so after one that freed nothing, this many checks make none.
const CHECKS_BETWEEN_SEARCHES: u32 = 10;

/// Its size, and what is free. `None` for one that does not say.
fn disk_of(path: &Path) -> Option<(u64, u64)> {
    let disk = statvfs(path).ok().filter(|disk| disk.blocks() > 0)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    Some((bytes(disk.blocks()), bytes(disk.blocks_available())))
}

pub fn is_short(path: &Path) -> bool {
    disk_of(path).is_some_and(|(_, free)| free < SHORT)
}

pub fn set_aside(file: &File, bytes: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::KEEP_SIZE, 0, bytes)?)
}

/// Moves a spare file to `to`. A task that `has_taken` as many as are left gets none, so that some stay for others.
pub fn take_spare(reserve: &Path, has_taken: usize, to: &Path) -> bool {
    let spares: Vec<_> = fs::read_dir(reserve).into_iter().flatten().flatten().collect();
    has_taken < spares.len() && spares.iter().any(|spare| fs::rename(spare.path(), to).is_ok())
}

/// Fills the reserve now, and then tends it on a thread of its own.
pub fn keep_room(store: Store, reserve: u64) {
    refill(&store, reserve);
    std::thread::spawn(move || {
        let mut pause = 0;
        loop {
            std::thread::sleep(CHECK_EVERY);
            pause = u32::saturating_sub(pause, 1);
            if let Some((size, free)) = disk_of(store.root()).filter(|&(_, free)| free < SHORT && pause == 0) {
                let share = size / SHARE_OF_DISK;
                if retention::make_room(&store, SHORT - free + share.min(MOST_TO_FREE), share) == 0 {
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
    let wanted = reserve.min(size / SHARE_OF_DISK).div_ceil(LONGEST_SEGMENT) as usize;
    let there = fs::read_dir(&folder).map_or(0, Iterator::count);
    for _ in
        (there..wanted).take_while(|_| disk_of(store.root()).is_some_and(|(_, free)| free > SHORT + LONGEST_SEGMENT))
    {
        let made = create_private_folder(&folder)
            .and_then(|()| set_aside(&File::create(&new)?, LONGEST_SEGMENT))
            .and_then(|()| fs::rename(&new, folder.join(uuid::Uuid::new_v4().simple().to_string())));
        // Some filesystems cannot set room aside. What is then lost shows in the job's result.
        if made.is_err() {
            return;
        }
    }
}
