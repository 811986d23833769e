//! Keeps the node's cache of images within its size, and removes what ended tasks wrote in theirs.
//!
//! This may run as root, in folders that users can change. So it follows no link, and believes only the sizes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags, open, openat};

use super::cache::{self, SCRATCH, SIZE};

const TRASH: &str = "trash-";
/// Eviction starts well before a pull would stop for lack of space.
const RESERVES_KEPT_FREE: u64 = 2;

pub fn evict(root: &Path, limit: u64) {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut images: Vec<(SystemTime, u64, PathBuf)> = Vec::new();
    for entry in list(root).flat_map(|user| list(&user.path())) {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
            let has_image =
                |image: PathBuf| image.file_name().is_some_and(|it| path.with_file_name(it).symlink_metadata().is_ok());
            if !fs::read_link(&path).is_ok_and(has_image) {
                let _ = fs::remove_file(&path);
            }
        } else if name.starts_with(SCRATCH) || name.starts_with(TRASH) {
            let _ = remove_if_unused(&path);
        } else if let Ok(folder) = open_folder(&path) {
            let used_at = folder.metadata().and_then(|found| found.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
            // One byte over the limit is enough to evict an image that outgrows the cache alone.
            images.push((used_at, size_of(&folder).unwrap_or(0).min(limit.saturating_add(1)), path));
        }
    }
    images.sort();
    let mut total = images.iter().fold(0, |total: u64, (_, size, _)| total.saturating_add(*size));
    for (_, size, path) in images {
        // A folder with no size is what a failed pull has left.
        if (total > limit || size == 0 || cache::is_disk_low(root, RESERVES_KEPT_FREE))
            && remove_if_unused(&path).is_ok()
        {
            total = total.saturating_sub(size);
        }
    }
}

fn open_folder(path: &Path) -> io::Result<File> {
    Ok(open(path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn size_of(folder: &File) -> Option<u64> {
    let (flags, mut text) = (OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, String::new());
    File::from(openat(folder, SIZE, flags, Mode::empty()).ok()?).take(20).read_to_string(&mut text).ok()?;
    text.parse().ok()
}

fn remove_if_unused(path: &Path) -> io::Result<()> {
    let (folder, trash) =
        (open_folder(path)?, path.with_file_name(format!("{TRASH}{}", uuid::Uuid::new_v4().simple())));
    folder.try_lock()?;
    fs::rename(path, &trash)?;
    drop(folder);
    cache::remove(&trash)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_least_recently_used_images_go_but_none_in_use_and_nothing_behind_a_link() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let names = ["ann/in-use", "bob/old", "ann/newer", "bob/newest", "ann/scratch-live", "ann/scratch-ended"];
        let folders = Vec::from_iter((1..).zip(names).map(|(age, name)| {
            let path = root.path().join(name);
            fs::create_dir_all(path.join("rootfs")).unwrap();
            fs::write(path.join(SIZE), "10").unwrap();
            symlink(outside.path(), path.join("rootfs/link")).unwrap();
            let folder = File::open(path).unwrap();
            folder.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age)).map(|()| folder).unwrap()
        }));
        fs::write(outside.path().join("kept"), "").unwrap();
        symlink(outside.path(), root.path().join("ann/scratch-link")).unwrap();
        symlink("old", root.path().join("bob/archive-1")).unwrap();
        [0, 4].into_iter().for_each(|at| folders[at].lock_shared().unwrap());
        (0..2).for_each(|_| evict(root.path(), 30));
        assert_eq!(names.map(|name| root.path().join(name).exists()), [true, false, true, true, true, false]);
        assert!(outside.path().join("kept").exists() && root.path().join("bob/archive-1").symlink_metadata().is_err());
        drop(folders);
        evict(root.path(), 9);
        assert!(!root.path().join("bob/newest").exists());
    }
}
