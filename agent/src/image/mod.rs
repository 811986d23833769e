//! Runs commands in an image, with no daemon and no privilege.
//!
//! A shim or a step daemon starts the [`builder`] as the job's user. That process does the `fetch` into the user's
//! `cache`, makes the image its `root` in a new mount namespace, and exits once its parent holds that as a [`Container`].
//! Each command then joins the `namespaces`. It keeps the node's processes and network, and the task's cgroup, so nothing
//! else in the agent treats it differently. The agent's only part is the cache's `eviction`.

pub mod accounts;
pub mod builder;
mod cache;
mod cdi;
mod environment;
mod eviction;
mod fetch;
pub mod namespaces;
pub mod own_tools;
mod root;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use environment::{Image, ImageConfig};
pub use fetch::missing_tools;
use namespaces::Namespaces;
use neap_spec::image::ImageOptions;
use neap_spec::text::OsText;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::isolation::Account;
use crate::store::Store;

const SHARED_CACHE: &str = "/var/cache/neap-images";
const DEFAULT_CACHE_SIZE: u64 = 100 << 30;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// What a task is told of its node, for images.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The node's cache, or after [`Self::for_user`], the user's.
    pub cache: PathBuf,
    pub cache_size: u64,
    /// Where to look for the driver's files. It is empty if the task has no real GPU.
    pub cdi_folders: Vec<PathBuf>,
    /// The folder of the dialect's commands.
    pub commands: PathBuf,
    /// The coordinator's sockets that the job's credential names.
    pub sockets: Vec<PathBuf>,
}

/// Fails as a job in an image would, if the driver's files cannot be found.
pub fn check_cdi(config: &Config) -> anyhow::Result<()> {
    cdi::Driver::find(&config.cdi_folders).map(drop)
}

/// Starts the thread that keeps the cache within its size. The flag says whether the node has the tools for images.
pub fn start_upkeep(Settings { cache, cache_size, .. }: &Settings) -> Arc<AtomicBool> {
    let has_tools = Arc::new(AtomicBool::new(missing_tools().is_empty()));
    let (flag, cache, limit) = (has_tools.clone(), cache.clone(), *cache_size);
    std::thread::spawn(move || {
        loop {
            eviction::evict(&cache, limit);
            std::thread::sleep(UPKEEP_INTERVAL);
            flag.store(missing_tools().is_empty(), Ordering::Relaxed);
        }
    });
    has_tools
}

impl Settings {
    pub fn new(config: &Config, store: &Store, switches_user: bool, commands: &Path) -> Self {
        // The state folder is closed to users.
        let usual = || if switches_user { SHARED_CACHE.into() } else { store.root().join("images") };
        Self {
            cache: config.image_cache.clone().unwrap_or_else(usual),
            cache_size: config.image_cache_size.unwrap_or(DEFAULT_CACHE_SIZE),
            cdi_folders: config.cdi_folders.clone(),
            commands: commands.to_owned(),
            sockets: Vec::new(),
        }
    }

    /// Makes the user's own cache. Only root can write the node's, so nobody can put a link in its place.
    pub fn for_user(&self, user: &str, account: Option<&Account>) -> io::Result<Self> {
        let uid = account.map_or(nix::unistd::geteuid().as_raw(), |account| account.uid);
        let own = self.cache.join(format!("{}-{uid}", utf8_percent_encode(user, NON_ALPHANUMERIC)));
        if !self.cache.exists() {
            fs::create_dir_all(&self.cache)?;
            fs::set_permissions(&self.cache, fs::Permissions::from_mode(0o711))?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&own)?;
        chown(&own, Some(uid), None)?;
        Ok(Self { cache: own, ..self.clone() })
    }
}

/// The builder's first input. If it has no digest, the second is the one to use, once it has sent [`Report::Found`].
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub settings: Settings,
    pub options: ImageOptions,
    pub digest: Option<String>,
    /// `None` is the user's home.
    pub directory: Option<OsText>,
    /// The job's variables, which lead to its user's logins and proxies.
    pub variables: Vec<(OsText, OsText)>,
}

/// What the builder writes to its standard output. Its standard error has the progress of a pull.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Found(String),
    /// The builder waits for the end of its input. `locked` are its descriptors of the folders that are in use.
    Ready {
        image: Box<Image>,
        locked: [i32; 2],
    },
    Failed(String),
}

pub const BUILDER_DIED: &str = "the process that prepared it was killed; if the job has --memory, ask for more";

pub fn failure(reference: &str, problem: &str) -> String {
    // A report carries this, and must stay far smaller than a NATS message.
    format!("cannot use the image {reference:.200}: {problem:.1000}")
}

/// Keeps an image's namespaces alive, and its files from being evicted.
pub struct Container {
    namespaces: [File; 2],
    _locks: Vec<File>,
}

impl Container {
    pub fn take_from(builder: u32, locked: [i32; 2]) -> io::Result<Self> {
        let lock = |descriptor| {
            // The builder is the user's process, so this must not block on whatever they put there.
            let mut options = File::options();
            let folder =
                options.read(true).custom_flags(nix::libc::O_DIRECTORY).open(descriptor_path(builder, descriptor))?;
            folder.try_lock_shared().map(|()| folder).map_err(io::Error::from)
        };
        let open = |kind| File::open(format!("/proc/{builder}/ns/{kind}"));
        Ok(Self {
            namespaces: [open("user")?, open("mnt")?],
            _locks: locked.into_iter().map(lock).collect::<io::Result<_>>()?,
        })
    }

    /// How a child of this process finds the namespaces.
    pub fn namespaces(&self) -> Namespaces {
        let [user, mount] =
            self.namespaces.each_ref().map(|file| descriptor_path(std::process::id(), file.as_raw_fd()));
        Namespaces { user, mount: Some(mount) }
    }
}

fn descriptor_path(process: u32, descriptor: i32) -> PathBuf {
    Path::new("/proc").join(format!("{process}/fd/{descriptor}"))
}
