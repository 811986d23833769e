//! The cluster's folder, which only its owner can enter, and which only one `neap up` can use.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use neap_client::config::SOCKET_NAME;
use neap_service::lock;
use neap_spec::ids::NodeName;
use nix::unistd::Uid;
use uuid::Uuid;

use crate::files::write_private;

const LOCK: &str = "up.lock";
const MAX_SOCKET_PATH: usize = 107;

pub struct Folder {
    path: PathBuf,
    _lock: File,
    children_lock: File,
}

impl Folder {
    pub fn claim(path: &Path) -> Result<Self> {
        let shown = path.display();
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| path.canonicalize());
        let path = created.with_context(|| format!("cannot use {shown}; choose another --dir"))?;
        let metadata = path.metadata()?;
        ensure!(metadata.uid() == Uid::effective().as_raw(), "{shown} is another user's; choose a --dir of your own");
        if metadata.mode() & 0o077 != 0 {
            // Restricting a folder that is used for something else could lock its other users out.
            let is_ours = path.join(LOCK).exists() || path.read_dir()?.next().is_none();
            ensure!(is_ours, "{shown} holds other files and is open to other users; choose a new or empty --dir");
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        }
        let length = path.join(SOCKET_NAME).as_os_str().len();
        ensure!(
            length <= MAX_SOCKET_PATH,
            "the socket's path in {shown} would take {length} bytes, and Linux allows {MAX_SOCKET_PATH}; \
             choose a shorter --dir"
        );
        let lock = lock::try_lock(&path.join(LOCK))?.with_context(|| {
            format!("another `neap up` is already running in {shown}; stop it, or choose another --dir")
        })?;
        Ok(Self { children_lock: await_earlier_children(&path)?, path, _lock: lock })
    }

    /// Returns a handle to the lock that each child keeps open for as long as it runs.
    pub fn children_lock(&self) -> Result<File> {
        Ok(self.children_lock.try_clone()?)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join(SOCKET_NAME)
    }

    pub fn agent_folder(&self, node: &NodeName) -> PathBuf {
        self.path.join("nodes").join(node.as_str())
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        write_private(&self.path.join(name), text)
    }

    /// Writes a new token to a file, since every user can read a process's arguments. Returns the path and the token.
    pub fn new_token(&self, name: &str) -> Result<(PathBuf, String)> {
        let token = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        self.write(name, &token)?;
        Ok((self.path.join(name), token))
    }

    pub fn remove_addresses(&self) {
        for name in [SOCKET_NAME, "api.url", "gateway.url"] {
            // The file is missing if the start failed early.
            let _ = fs::remove_file(self.path.join(name));
        }
    }
}

/// Takes the children's lock. The children of a killed `neap up` hold it for a few seconds while they stop their jobs.
fn await_earlier_children(folder: &Path) -> Result<File> {
    let deadline = Instant::now() + Duration::from_secs(15);
    loop {
        if let Some(lock) = lock::try_lock(&folder.join("children.lock"))? {
            return Ok(lock);
        }
        let shown = folder.display();
        ensure!(
            Instant::now() < deadline,
            "services of an earlier `neap up` still run; end those named in {shown}/*.pid"
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}
