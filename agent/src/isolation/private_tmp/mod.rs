//! A task's private `/tmp`, `/dev/shm` and System V IPC, in a mount and an IPC namespace. Its `/proc` shows only its
//! user's processes.
//!
//! This also protects them from logind's `RemoveIPC`, which deletes a user's shared memory at their last logout. The
//! shim stays outside, since its own files may be under `/tmp`. Each of the task's commands joins the namespaces.

mod job_paths;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use job_paths::{ActingAs, JobPaths};
use neap_spec::environment::SYSTEM_PATH;
use neap_spec::ids::TaskId;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_bind_recursive, mount_change};

const TMP: &str = "/tmp";
const SHM: &str = "/dev/shm";

/// The folders in the host's `/tmp` that back the tasks' private ones. Each is named `neap-AGENT-TASK-UNIT-RANDOM`.
pub struct TmpFolders {
    pub agent: String,
}

impl TmpFolders {
    pub fn prefix(&self, task: TaskId) -> String {
        format!("neap-{}-{task}-", self.agent)
    }

    /// Removes, in the background, the folders that a power cut has left behind.
    pub fn remove_stale(&self, is_live: impl Fn(TaskId) -> bool) {
        let start = format!("neap-{}-", self.agent);
        let task_of = |name: &OsStr| name.to_str()?.strip_prefix(&start)?.split_once('-')?.0.parse().ok().map(TaskId);
        let tasks = fs::read_dir(TMP).into_iter().flatten().flatten().filter_map(|entry| task_of(&entry.file_name()));
        let stale: BTreeSet<String> = tasks.filter(|&task| !is_live(task)).map(|task| self.prefix(task)).collect();
        let _ = std::thread::Builder::new().spawn(move || {
            stale.iter().for_each(|prefix| remove_all(prefix));
        });
    }
}

fn remove_all(prefix: &str) {
    let [program, arguments @ ..] = removal_command(prefix);
    let _ = Command::new(program).args(arguments).env("PATH", SYSTEM_PATH).stdin(Stdio::null()).status();
}

/// The folder behind one task's `/tmp`.
pub struct TmpFolder {
    name: String,
    /// The lock keeps systemd-tmpfiles from deleting old files in the folder.
    _lock: File,
}

impl TmpFolder {
    /// Creates it on the host's `/tmp` disk, inside a folder that only root may enter.
    fn create(prefix: &str) -> io::Result<Self> {
        let name = format!("{prefix}{}", uuid::Uuid::new_v4().simple());
        let [inner, outer] = Self::paths(&name);
        DirBuilder::new().mode(0o700).create(&outer)?;
        fs::create_dir(&inner).and_then(|()| fs::set_permissions(&inner, Permissions::from_mode(0o1777)))?;
        let lock = File::open(outer)?;
        lock.lock_shared().map(|()| Self { name, _lock: lock })
    }

    fn paths(name: &str) -> [PathBuf; 2] {
        [Path::new(TMP).join(name).join("tmp"), Path::new(TMP).join(name)]
    }

    pub fn remove(self, before_slow_work: impl FnOnce()) {
        // `rm` copes with any depth that a job can make, but takes a millisecond to start.
        if Self::paths(&self.name).iter().try_for_each(fs::remove_dir).is_err() {
            before_slow_work();
            remove_all(&self.name);
        }
    }
}

/// The command that removes a task's folder. Anyone can create a folder with such a name, so it checks the owner too.
pub fn removal_command(prefix: &str) -> [String; 14] {
    let pattern = format!("{prefix}*");
    [
        "find",
        "/tmp/",
        "-maxdepth",
        "1",
        "-name",
        &pattern,
        "-uid",
        "0",
        "-exec",
        "rm",
        "-rf",
        "--one-file-system",
        "{}",
        "+",
    ]
    .map(str::to_owned)
}

/// A task's namespaces. Dropping this frees `/dev/shm`, once the task's processes are gone.
pub struct Namespaces {
    files: [File; 2],
    pub folder: Option<TmpFolder>,
}

impl Namespaces {
    /// Creates the namespaces. This moves the calling thread into them, so call it on a thread of its own.
    pub fn create(prefix: &str, job_paths: &JobPaths) -> io::Result<Self> {
        unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
        // Later mounts on the host, such as home folders, still propagate in. Nothing propagates out.
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let mut folder = None;
        for top in [TMP, SHM].map(Path::new).into_iter().filter(|top| top.is_dir() && !job_paths.works_in(top)) {
            job_paths.create_outputs(top);
            let host = File::open(top)?;
            // If the disk is full, use memory rather than fail the task.
            match (top == Path::new(TMP)).then(|| TmpFolder::create(prefix)) {
                Some(Ok(new)) => folder = mount_bind(&TmpFolder::paths(&new.name)[0], top).map(|()| Some(new))?,
                _ => mount_tmpfs(top)?,
            }
            for (name, owner) in job_paths.entries(top) {
                // Most of these paths do not exist. If the task needs one, it reports the error itself.
                let _ = bind_host_entry(&host, name, owner, &top.join(name));
            }
        }
        // Command lines can contain secrets. Linux before 5.8, where the option would affect the whole host, refuses
        // it.
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let _ = mount("proc", "/proc", "proc", flags, c"hidepid=invisible");
        let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}"));
        Ok(Self { files: [open("mnt")?, open("ipc")?], folder })
    }

    /// The paths that a child of this process passes to [`join`].
    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()).collect()
    }
}

pub fn join(namespaces: &[PathBuf]) -> io::Result<()> {
    namespaces.iter().try_for_each(|path| Ok(setns(File::open(path)?, CloneFlags::empty())?))
}

/// Mounts a tmpfs over `top`, of the same size if that is a tmpfs too. Its contents count towards the task's memory.
fn mount_tmpfs(top: &Path) -> io::Result<()> {
    let host = nix::sys::statfs::statfs(top)?;
    let size = host.blocks().saturating_mul(host.block_size() as u64);
    let is_memory = host.filesystem_type() == nix::sys::statfs::TMPFS_MAGIC;
    let options =
        std::ffi::CString::new(if is_memory { format!("mode=1777,size={size}") } else { "mode=1777".into() })?;
    Ok(mount("tmpfs", top, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options)?)
}

/// Makes the host's entry appear under the same name, with its own permissions. This runs as root, so it follows no
/// link.
fn bind_host_entry(host: &File, name: &OsStr, owner: Option<u32>, target: &Path) -> io::Result<()> {
    let open = |flags| {
        rustix::fs::openat(host, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC | flags, Mode::empty())
    };
    let bind = |source: OwnedFd| Ok(mount_bind_recursive(format!("/proc/self/fd/{}", source.as_raw_fd()), target)?);
    // Root may not even `stat` a user's FUSE mount, so a folder is recognised by opening it with `O_DIRECTORY`.
    if let (None, Ok(folder)) = (owner, open(OFlags::DIRECTORY)) {
        return fs::create_dir(target).and_then(|()| bind(folder));
    }
    let source = File::from(open(OFlags::empty())?);
    let found = source.metadata()?;
    if owner.is_some_and(|owner| owner != found.uid()) {
        Ok(())
    } else if found.is_symlink() {
        let text = rustix::fs::readlinkat(&source, "", Vec::new())?;
        symlink(OsStr::from_bytes(text.as_bytes()), target)?;
        // In `/tmp`, the kernel follows only the caller's own links and root's, so the owner must be kept.
        lchown(target, Some(found.uid()), Some(found.gid()))
    } else {
        if found.is_dir() { fs::create_dir(target) } else { File::create_new(target).map(drop) }?;
        bind(source.into())
    }
}
