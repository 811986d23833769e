//! An image's user and mount namespaces: making the first, joining both, and passing them to neap's own stages.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use neap_spec::text::OsText;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork, getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::descriptor_path;
use crate::isolation::Account;

/// A stage inherits the user namespace as this descriptor, and the mount namespace as the next.
const INHERITED: i32 = 200;
/// The kernel takes one page of mappings.
const MAX_GROUPS: usize = 160;

#[derive(Clone, Serialize, Deserialize)]
pub struct Namespaces {
    pub user: PathBuf,
    pub mount: Option<PathBuf>,
}

/// What a new process has to do with an image.
#[derive(Clone, Serialize, Deserialize)]
pub enum ImageUse {
    /// It runs in the image. With a `directory` to start in, its own and its files are first opened on the node.
    Enter { namespaces: Namespaces, directory: Option<OsText> },
    /// It stays on the node, and inherits these.
    Inherit(Namespaces),
    /// It stays on the node, and inherits a new user namespace.
    InheritNew,
}

impl Namespaces {
    /// What this stage has inherited.
    pub fn inherited(has_mount: bool) -> Self {
        let path = |descriptor| descriptor_path(std::process::id(), descriptor);
        Self { user: path(INHERITED), mount: has_mount.then(|| path(INHERITED + 1)) }
    }

    pub fn open(&self) -> io::Result<Vec<File>> {
        [&self.user].into_iter().chain(&self.mount).map(File::open).collect()
    }
}

impl ImageUse {
    /// Opens the namespaces. Call it before privileges are dropped, in a process that has one thread.
    pub fn open(&self, account: Option<&Account>) -> io::Result<Vec<File>> {
        let files = match self {
            Self::Enter { namespaces, .. } => return namespaces.open(),
            Self::Inherit(namespaces) => namespaces.open()?,
            Self::InheritNew => vec![new_user_namespace(account)?],
        };
        files.iter().try_for_each(|file| fcntl(file, FcntlArg::F_DUPFD(INHERITED)).map(drop))?;
        Ok(Vec::new())
    }
}

pub fn join(namespaces: &[File]) -> io::Result<()> {
    namespaces.iter().try_for_each(|file| Ok(setns(file, CloneFlags::empty())?))
}

/// Makes a user namespace that the account owns. Only its own user and groups are mapped, each to itself, so that no
/// capability in there gives it another's. It takes root to map more than one group.
fn new_user_namespace(account: Option<&Account>) -> io::Result<File> {
    let (mut socket, mut its_socket) = UnixStream::pair()?;
    // SAFETY: this is the only thread. The child makes system calls, and exits without running any destructor.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        drop(socket);
        let made = account.map_or(Ok(()), Account::assume).and_then(|()| unshare(CloneFlags::CLONE_NEWUSER));
        let _ = its_socket.write_all(&made.map_or_else(|error| error as i32, |()| 0).to_ne_bytes());
        let _ = its_socket.read(&mut [0]);
        // SAFETY: it only ends the process.
        unsafe { nix::libc::_exit(0) }
    };
    drop(its_socket);
    let mut code = [0; 4];
    let namespace = socket.read_exact(&mut code).and_then(|()| match i32::from_ne_bytes(code) {
        0 => map_ids(&format!("/proc/{child}"), account),
        code => Err(Errno::from_raw(code).into()),
    });
    drop(socket);
    waitpid(child, None)?;
    namespace
}

fn map_ids(process: &str, account: Option<&Account>) -> io::Result<File> {
    let (uid, mut groups) = match account.filter(|_| geteuid().is_root()) {
        Some(account) => (account.uid, account.all_groups()),
        None => (geteuid().as_raw(), vec![getegid().as_raw()]),
    };
    groups.truncate(MAX_GROUPS);
    fs::write(format!("{process}/setgroups"), "deny")?;
    fs::write(format!("{process}/uid_map"), format!("{uid} {uid} 1\n"))?;
    fs::write(format!("{process}/gid_map"), groups.iter().map(|gid| format!("{gid} {gid} 1\n")).collect::<String>())?;
    File::open(format!("{process}/ns/user"))
}

pub fn explain(error: &io::Error) -> String {
    format!("this node does not let the job make namespaces ({error}); `neap doctor` there says what to change")
}
