//! One user's cache of images, on one node.
//!
//! ```text
//! HEX/           an image, by its digest: rootfs/, its size, and config.json, which is written last
//! scratch-ID/    what one task writes in its image
//! archive-HEX    a link to the image of an archive that has been read before
//! ```
//!
//! Whoever uses a folder holds a shared lock on it. [Eviction](super::eviction) takes the exclusive one, and renames the
//! folder before it lets go.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use anyhow::{Context, Result};
use neap_spec::environment::SYSTEM_PATH;
use nix::sys::statvfs::statvfs;

pub const SCRATCH: &str = "scratch-";
pub const SIZE: &str = "size";
/// A pull stops when the disk has less free than this, or than a twentieth, so that the node can go on working.
const RESERVE: u64 = 2 << 30;

/// The cache, which is this process's working folder. So its paths are short, and have no `:` or `,` to confuse skopeo
/// or a mount's options.
pub struct Cache {
    pub limit: u64,
}

pub struct Folder {
    pub path: PathBuf,
    pub file: File,
}

impl Cache {
    pub fn enter(folder: &Path, limit: u64) -> Result<Self> {
        std::env::set_current_dir(folder).with_context(|| format!("cannot enter the cache {}", folder.display()))?;
        Ok(Self { limit })
    }

    pub fn scratch(&self) -> Result<Folder> {
        lock(format!("{SCRATCH}{}", uuid::Uuid::new_v4().simple()).into())
    }

    /// An image's folder, which may be empty.
    pub fn entry(&self, digest: &str) -> Result<Folder> {
        let folder = lock(digest.trim_start_matches("sha256:").into())?;
        // Eviction goes by this time.
        folder.file.set_modified(SystemTime::now())?;
        Ok(folder)
    }
}

fn lock(path: PathBuf) -> Result<Folder> {
    loop {
        fs::create_dir_all(&path).context("cannot write to the node's cache of images")?;
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        file.lock_shared()?;
        let inode = file.metadata()?.ino();
        if path.metadata().is_ok_and(|now| now.ino() == inode) {
            return Ok(Folder { path, file });
        }
    }
}

/// Whether the disk has less free space or fewer free files than `times` its reserve.
pub fn is_disk_low(folder: &Path, times: u64) -> bool {
    statvfs(folder).is_ok_and(|disk| {
        let [free, all] =
            [disk.blocks_available(), disk.blocks()].map(|blocks| blocks.saturating_mul(disk.fragment_size()));
        free < times * RESERVE.min(all / 20) || disk.files_available() < times * (disk.files() / 50).min(100_000)
    })
}

/// The bytes that a folder takes. Files that vanish meanwhile are left out.
pub fn measure(folder: &Path) -> Result<u64> {
    let listed = tool("du").args(["-sxk", "--"]).arg(folder).stderr(Stdio::null()).output().context("cannot run du")?;
    let text = String::from_utf8_lossy(&listed.stdout);
    Ok(text.split_whitespace().next().and_then(|number| number.parse::<u64>().ok()).context("du gave no size")? << 10)
}

/// Lets the owner read and remove all that is in a folder. Links in it are not followed.
pub fn open_up(folder: &Path) -> io::Result<()> {
    tool("chmod").args(["-R", "u+rwX", "--"]).arg(folder).status().map(drop)
}

/// Removes a folder and all in it, without following links.
pub fn remove(folder: &Path) -> io::Result<()> {
    let remove = || tool("rm").args(["-rf", "--one-file-system", "--"]).arg(folder).stderr(Stdio::null()).status();
    if !remove()?.success() && !nix::unistd::geteuid().is_root() {
        open_up(folder)?;
        remove()?;
    }
    Ok(())
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null());
    command
}
