//! Makes an image this process's root, in a mount namespace of its own.
//!
//! An image's links may point anywhere. So nothing is written in it until it is the root, and no folder of the node is
//! attached until all has been written. A link can then lead only to the overlay, which is thrown away.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_change, move_mount,
    open_tree, unmount,
};

use super::cache::Folder;
use super::namespaces::{self, Namespaces};
use super::own_tools;

/// A file or folder of the node, and where it is to be seen.
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_read_only: bool,
}

impl Bind {
    pub fn same(path: impl AsRef<Path>) -> Self {
        Self { source: path.as_ref().into(), target: path.as_ref().into(), is_read_only: false }
    }

    pub fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: target.into(), is_read_only: true }
    }
}

/// The new root, with the node's folders still detached.
pub struct Root(Vec<(Bind, OwnedFd)>);

impl Root {
    pub fn enter(image: &Folder, scratch: &Folder, mut binds: Vec<Bind>) -> Result<Self> {
        let enter = || -> io::Result<()> {
            namespaces::join(&Namespaces::inherited(false).open()?)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
        };
        enter().map_err(|error| anyhow!(namespaces::explain(&error)))?;
        binds.sort_by_key(|bind| bind.target.components().count());
        let detach = |bind: Bind| {
            let tree = detached(&bind).with_context(|| format!("cannot mount {}", bind.source.display()))?;
            anyhow::Ok((bind, tree))
        };
        let trees = binds.into_iter().map(detach).collect::<Result<Vec<_>>>()?;
        let top = overlay(&image.path, &scratch.path)
            .context("cannot mount it; that takes Linux 5.12, and an image_cache on a local disk")?;
        std::env::set_current_dir(top)?;
        // The old root ends up on top of the new one, from where it is taken away.
        rustix::process::pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        std::env::set_current_dir("/")?;
        fs::create_dir_all("/tmp").context("cannot make /tmp in it")?;
        fs::create_dir_all(own_tools::TOP).with_context(|| format!("cannot make {} in it", own_tools::TOP))?;
        mount("tmpfs", own_tools::TOP, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
        for (Bind { target, .. }, tree) in &trees {
            make_mount_point(target, tree).with_context(|| format!("cannot make {} in it", target.display()))?;
        }
        Ok(Self(trees))
    }

    pub fn attach(self) -> Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        self.0.iter().try_for_each(|(Bind { source, target, .. }, tree)| {
            move_mount(tree, "", CWD, target, flags).with_context(|| {
                let (source, target) = (source.display(), target.display());
                format!("cannot mount {source} at {target}; within another mounted folder, the target must exist")
            })
        })
    }
}

fn overlay(image: &Path, scratch: &Path) -> io::Result<PathBuf> {
    let [upper, work, top] = ["upper", "work", "top"].map(|name| scratch.join(name));
    [&upper, &work, &top].into_iter().try_for_each(fs::create_dir)?;
    let closed = ["work", "work/incompat", "work/incompat/volatile"].map(|name| work.join(name));
    let (lower, upper, work) = (image.display(), upper.display(), work.display());
    // Without `volatile`, the task's end would wait for the whole disk to be synced.
    let options = CString::new(format!("lowerdir={lower}/rootfs,upperdir={upper},workdir={work},userxattr,volatile"))?;
    mount("overlay", &top, "overlay", MountFlags::NOSUID | MountFlags::NODEV, &*options)?;
    // The kernel makes these with no permissions, and then the user's own `rm -r` of the cache fails.
    closed.iter().for_each(|folder| _ = fs::set_permissions(folder, Permissions::from_mode(0o700)));
    Ok(top)
}

/// A copy of the source and the mounts below it, which is not attached anywhere.
fn detached(bind: &Bind) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, &bind.source, flags)?;
    let attr_set = libc::MOUNT_ATTR_NOSUID | if bind.is_read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (flags, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of::<libc::mount_attr>());
    // SAFETY: the arguments are those of mount_setattr(2), which only reads them.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), flags, &attributes, size) } {
        0 => Ok(tree),
        _ => Err(io::Error::last_os_error()),
    }
}

fn make_mount_point(target: &Path, tree: &OwnedFd) -> io::Result<()> {
    let is_folder = rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode).is_dir();
    match is_folder {
        true => fs::create_dir_all(target),
        false if target.is_file() => Ok(()),
        false => replace_file(target).map(drop),
    }
}

/// Makes an empty file in the new root, in place of whatever has that name.
pub fn replace_file(path: &Path) -> io::Result<File> {
    make_way(path).and_then(|()| File::create_new(path))
}

pub fn replace_link(link: &Path, target: &Path) -> io::Result<()> {
    make_way(link).and_then(|()| std::os::unix::fs::symlink(target, link))
}

fn make_way(path: &Path) -> io::Result<()> {
    // If this fails and matters, so does making the new one.
    let _ = fs::remove_file(path);
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
