//! The positions of attached readers. The agent records them, and the shim drops no output that they have yet to read.
//!
//! Each is a symbolic link in the task's output folder, to `OFFSET EXPIRY`. A link needs no space on a full disk, and
//! survives a restart of the agent.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use neap_protocol::output::reader_timeout;
use neap_spec::units::Time;

const PREFIX: &str = "reader-";

/// Records a reader's position. If that fails, the task does not wait for the reader, which is told of any gap.
pub fn note(folder: &Path, reader: &str, offset: u64) {
    let new = folder.join(format!("new-{reader}-{}", std::process::id()));
    let _ = symlink(format!("{offset} {}", (Time::now() + reader_timeout(reader)).0), &new);
    let _ = fs::rename(new, folder.join(format!("{PREFIX}{reader}")));
}

pub fn forget(folder: &Path, reader: &str) {
    let _ = fs::remove_file(folder.join(format!("{PREFIX}{reader}")));
}

/// Whether an unexpired reader has yet to reach `offset`.
pub fn is_any_before(folder: &Path, offset: u64) -> bool {
    let read = |link: fs::DirEntry| {
        let target = fs::read_link(link.path()).ok()?;
        let (at, expiry) = target.to_str()?.split_once(' ')?;
        Some((at.parse::<u64>().ok()?, Time(expiry.parse().ok()?)))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let links = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    links.filter_map(read).any(|(at, expiry)| at < offset && Time::now() < expiry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expired_reader_is_not_waited_for() {
        let folder = tempfile::tempdir().unwrap();
        symlink(format!("0 {}", Time::now().0 - 1), folder.path().join("reader-gone")).unwrap();
        note(folder.path(), "here", 10);
        assert_eq!([10, 11].map(|offset| is_any_before(folder.path(), offset)), [false, true]);
        forget(folder.path(), "here");
        assert!(!is_any_before(folder.path(), 11));
    }
}
