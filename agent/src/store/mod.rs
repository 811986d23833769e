//! The agent's state folder.
//!
//! ```text
//! agent.lock               held by the agent that uses the folder
//! folder                   a random id, by which the coordinator tells two agents with one name apart
//! journal                  the id of the journal that the tasks belong to
//! cluster-size             how many nodes there are, all of which may be connecting at once
//! positions                how far that journal is known to reach
//! starts.0, starts.1       the tasks that may have been started
//! gpus                     the GPUs as last seen, and their faults
//! trial                    the result of the last self-test of isolation
//! authority                the public key that checks gateways' passes
//! tasks/shims              the socket to which each shim in a systemd unit connects
//! tasks/ID.task            written before its shim hears of it. Not synced, so a power cut may leave only a part
//! tasks/ID.control         a FIFO that the shim holds open until the task has ended
//! tasks/ID.socket          where the shim takes the actions of sessions, and calls about steps and signals
//! tasks/ID.uid             the user of a task that has no cgroup, by which to find its processes if its shim dies
//! tasks/ID.tunnel          the port and the key of a replica's tunnel, once the shim has opened it
//! tasks/ID.found           the digest that its shim has found for its image
//! tasks/ID.pinned          the digest that the coordinator has chosen
//! tasks/ID.partial         space set aside for the exit record, in case the disk fills up
//! tasks/ID.stuck           the exit, as far as it is known, of a task that has outlived SIGKILL
//! tasks/ID.exit            written once every process is gone; kept until the coordinator has stored it
//! output/JOURNAL/ID/       outlives the other files, and so also proves that the task has been started
//! images/                  the cache of images, where jobs run as the agent's account
//! commands/                the dialect's commands, likewise
//! reserve/                 preallocated files, which become output when the disk is full
//! ```

pub mod start_log;

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use neap_protocol::codec;
use neap_protocol::credential::Credential;
use neap_protocol::tunnel::{AuthorityKey, Tunnel};
use neap_protocol::wire::{AgentId, Assignment, Position};
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::Fault;
use neap_spec::ids::TaskId;
use neap_spec::image::is_digest;
use neap_spec::program::Program;
use neap_spec::units::format_size;
use nix::sys::statvfs::{FsFlags, statvfs};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::image;
use crate::isolation::{SandboxPlan, WantedUser};
use crate::node::JournalState;
use crate::scripts::TaskScripts;
use crate::shim::lease::{self, Lease};

/// The format of every record in the folder. No earlier one was released.
pub const FORMAT: u32 = 2;
/// With less free disk space than this, the node takes no new task.
pub const MIN_FREE_SPACE: u64 = 16 << 20;
const EXIT_RECORD_SPACE: usize = 4096;

/// What a launcher keeps in a task's record. Each launcher's must have a shape of its own, by which it is recognised.
pub type LauncherState = serde_json::Value;

/// Everything that a shim needs to run a task, and a later agent to adopt it.
#[derive(Debug, Serialize, Deserialize)]
pub struct TaskRecord {
    pub format: u32,
    pub journal: String,
    /// The version of the list of commands that started the task.
    pub version: u64,
    pub boot: String,
    pub assignment: Assignment,
    /// The program, with neap's variables added.
    pub program: Program,
    #[serde(default)]
    pub credential: Option<Credential>,
    pub output_cap: u64,
    pub lease: Option<Lease>,
    pub stuck_after: Duration,
    /// The user to run as. `None` means the agent's account.
    pub user: Option<WantedUser>,
    /// The task's reserved CPUs. Empty if it may run on any.
    pub cpus: Vec<usize>,
    /// Unreserved CPUs that the task also starts on.
    #[serde(default)]
    pub borrowed_cpus: Vec<usize>,
    #[serde(rename = "unit")]
    pub launcher_state: LauncherState,
    pub scripts: TaskScripts,
    #[serde(default, rename = "privacy")]
    pub sandbox: SandboxPlan,
    /// `None` in a record of release 3afa9a4.
    #[serde(default)]
    pub images: Option<image::Settings>,
    /// Whether the shim is to have the driver limit a share's memory.
    #[serde(default)]
    pub driver_limits_memory: bool,
}

impl TaskRecord {
    pub fn all_cpus(&self) -> Vec<usize> {
        [&self.cpus[..], &self.borrowed_cpus].concat()
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Positions {
    format: u32,
    /// The journal that the positions are in. After a power cut, it may differ from the `journal` file.
    journal: Option<String>,
    position: Option<Position>,
    last_start: Option<Position>,
}

#[derive(Serialize, Deserialize)]
struct ExitRecord {
    format: u32,
    exit: Exit,
    /// The failure of the task's prolog or epilog.
    alarm: Option<Fault>,
}

#[derive(Serialize, Deserialize)]
struct GpuRecord<T> {
    format: u32,
    #[serde(rename = "roster")]
    inventory: T,
}

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    pub fn at(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn create(root: &Path) -> io::Result<Self> {
        create_private_folder(&root.join("tasks"))?;
        Ok(Self::at(root.canonicalize()?))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn new_agent_id(&self) -> io::Result<AgentId> {
        let path = self.root.join("folder");
        if !path.exists() {
            write_durably(&path, uuid::Uuid::new_v4().simple().to_string().as_bytes())?;
        }
        let boot = format!("{}/{}", boot_id().trim(), path.metadata()?.ino());
        Ok(AgentId { folder: fs::read_to_string(path)?, boot, started: lease::uptime() })
    }

    pub fn disk_problem(&self) -> Option<String> {
        let disk = statvfs(&self.root).ok()?;
        let root = self.root.display();
        if disk.flags().contains(FsFlags::ST_RDONLY) {
            return Some(format!("the disk of {root} has become read-only"));
        }
        let lacks_space =
            disk.blocks() > 0 && disk.blocks_available().saturating_mul(disk.fragment_size()) < MIN_FREE_SPACE;
        let lacks_files = disk.files() > 0 && disk.files_available() < 100;
        let least = format_size(MIN_FREE_SPACE);
        (lacks_space || lacks_files)
            .then(|| format!("the disk of {root} is full; it needs {least} and 100 inodes free"))
    }

    /// Reads the saved journal state. `version` is the highest in any task's record.
    pub fn read_journal_state(&self, version: u64) -> JournalState {
        let journal = self.journal();
        let is_current = |noted: &Positions| noted.journal == journal;
        let Positions { position, last_start, .. } =
            read(&self.root.join("positions")).ok().filter(is_current).unwrap_or_default();
        JournalState { journal, version, position, last_start }
    }

    /// Saves the journal state. It is not synced, since it changes with every task.
    pub fn write_journal_state(&self, state: &JournalState) -> io::Result<()> {
        let JournalState { journal, position, last_start, .. } = state.clone();
        // Overwriting in place needs no free space. Decoding ignores whatever follows the value.
        let mut file = File::options().create(true).write(true).truncate(false).open(self.root.join("positions"))?;
        file.write_all(&codec::encode(&Positions { format: FORMAT, journal, position, last_start }))
    }

    pub fn journal(&self) -> Option<String> {
        fs::read_to_string(self.root.join("journal")).ok()
    }

    pub fn set_journal(&self, journal: &str) -> io::Result<()> {
        write_durably(&self.root.join("journal"), journal.as_bytes())
    }

    pub fn write_gpus(&self, inventory: &impl Serialize) -> io::Result<()> {
        write_durably(&self.root.join("gpus"), &codec::encode(&GpuRecord { format: FORMAT, inventory }))
    }

    pub fn read_gpus<T: DeserializeOwned>(&self) -> io::Result<T> {
        read::<GpuRecord<T>>(&self.root.join("gpus")).map(|record| record.inventory)
    }

    pub fn start_logs(&self) -> [PathBuf; 2] {
        ["starts.0", "starts.1"].map(|name| self.root.join(name))
    }

    pub fn self_test_result(&self) -> PathBuf {
        self.root.join("trial")
    }

    pub fn write_authority(&self, key: &AuthorityKey) -> io::Result<()> {
        replace(&self.root.join("authority"), &key.0, |_| Ok(()))
    }

    pub fn read_authority(&self) -> Option<AuthorityKey> {
        fs::read(self.root.join("authority")).ok()?.try_into().ok().map(AuthorityKey)
    }

    pub fn write_cluster_size(&self, nodes: u32) -> io::Result<()> {
        replace(&self.root.join("cluster-size"), nodes.to_string().as_bytes(), |_| Ok(()))
    }

    pub fn read_cluster_size(&self) -> Option<u32> {
        fs::read_to_string(self.root.join("cluster-size")).ok()?.parse().ok()
    }

    fn file(&self, task: TaskId, extension: &str) -> PathBuf {
        self.root.join(format!("tasks/{task}.{extension}"))
    }

    pub fn control(&self, task: TaskId) -> PathBuf {
        self.file(task, "control")
    }

    /// The path of a task's session socket. Socket paths must be short, so it goes through the returned folder, which
    /// must stay open while the path is used.
    pub fn socket(&self, task: TaskId) -> io::Result<(File, PathBuf)> {
        self.short_path(&format!("{task}.socket"))
    }

    /// Like [`Self::socket`].
    pub fn shims_socket(&self) -> io::Result<(File, PathBuf)> {
        self.short_path("shims")
    }

    fn short_path(&self, name: &str) -> io::Result<(File, PathBuf)> {
        let folder = File::open(self.root.join("tasks"))?;
        let path = format!("/proc/self/fd/{}/{name}", folder.as_raw_fd());
        Ok((folder, path.into()))
    }

    pub fn output(&self, journal: &str, task: TaskId) -> PathBuf {
        self.root.join(format!("output/{journal}/{task}"))
    }

    pub fn reserve(&self) -> PathBuf {
        self.root.join("reserve")
    }

    pub fn tasks(&self) -> io::Result<BTreeSet<TaskId>> {
        let paths = fs::read_dir(self.root.join("tasks"))?.flatten().map(|entry| entry.path());
        let records = paths.filter(|path| path.extension().is_some_and(|kind| kind == "task" || kind == "exit"));
        Ok(records.filter_map(|path| path.file_stem()?.to_str()?.parse().ok().map(TaskId)).collect())
    }

    pub fn write_task(&self, record: &TaskRecord) -> io::Result<()> {
        replace(&self.file(record.assignment.task, "task"), &codec::encode(record), |_| Ok(()))
    }

    pub fn read_task(&self, task: TaskId) -> io::Result<TaskRecord> {
        read(&self.file(task, "task"))
    }

    pub fn write_uid(&self, task: TaskId, uid: u32) -> io::Result<()> {
        fs::write(self.file(task, "uid"), uid.to_string())
    }

    pub fn read_uid(&self, task: TaskId) -> Option<u32> {
        fs::read_to_string(self.file(task, "uid")).ok()?.parse().ok()
    }

    pub fn write_tunnel(&self, task: TaskId, tunnel: &Tunnel) -> io::Result<()> {
        fs::write(self.file(task, "tunnel"), codec::encode(tunnel))
    }

    pub fn read_tunnel(&self, task: TaskId) -> Option<Tunnel> {
        codec::decode(&fs::read(self.file(task, "tunnel")).ok()?).ok()
    }

    pub fn write_found_digest(&self, task: TaskId, digest: &str) -> io::Result<()> {
        fs::write(self.file(task, "found"), digest)
    }

    pub fn read_found_digest(&self, task: TaskId) -> Option<String> {
        fs::read_to_string(self.file(task, "found")).ok().filter(|digest| is_digest(digest))
    }

    pub fn write_pinned_digest(&self, task: TaskId, digest: &str) -> io::Result<()> {
        fs::write(self.file(task, "pinned"), digest)
    }

    pub fn read_pinned_digest(&self, task: TaskId) -> Option<String> {
        fs::read_to_string(self.file(task, "pinned")).ok().filter(|digest| is_digest(digest))
    }

    pub fn reserve_exit(&self, task: TaskId) -> io::Result<()> {
        fs::write(self.file(task, "partial"), [0; EXIT_RECORD_SPACE])
    }

    /// Writes the exit record. It is durable only after [`Self::sync_exit`].
    pub fn write_exit(&self, journal: &str, task: TaskId, exit: Exit, alarm: Option<Fault>) -> io::Result<()> {
        let output = self.output(journal, task);
        let folder = File::open(&output).or_else(|_| create_private_folder(&output).and_then(|()| File::open(&output)));
        // `keep_output` counts from this time.
        folder?.set_modified(SystemTime::now())?;
        replace(&self.file(task, "exit"), &codec::encode(&ExitRecord { format: FORMAT, exit, alarm }), |_| Ok(()))
    }

    /// Syncs the exit record, unless the task is already forgotten: the journal then has its exit.
    pub fn sync_exit(&self, task: TaskId) -> io::Result<()> {
        match File::open(self.file(task, "exit")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => file?.sync_data().and_then(|()| File::open(self.root.join("tasks"))?.sync_all()),
        }
    }

    pub fn write_stuck(&self, task: TaskId, exit: Exit) -> io::Result<()> {
        write_durably(&self.file(task, "stuck"), &codec::encode(&ExitRecord { format: FORMAT, exit, alarm: None }))
    }

    pub fn read_stuck(&self, task: TaskId) -> io::Result<Exit> {
        read::<ExitRecord>(&self.file(task, "stuck")).map(|record| record.exit)
    }

    /// Reads a task's exit, and any failure of its prolog or epilog.
    pub fn read_exit(&self, task: TaskId) -> io::Result<(Exit, Option<Fault>)> {
        read::<ExitRecord>(&self.file(task, "exit")).map(|record| (record.exit, record.alarm))
    }

    pub fn is_live(&self, task: TaskId) -> bool {
        // In this order, because `forget` removes the task's record first.
        !self.file(task, "exit").exists() && self.file(task, "task").exists()
    }

    pub fn forget(&self, task: TaskId) {
        for extension in ["task", "control", "socket", "uid", "tunnel", "found", "pinned", "partial", "stuck", "exit"] {
            // Not every task has every file, and a removal that fails is tried again later.
            let _ = fs::remove_file(self.file(task, extension));
        }
    }
}

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// The exit cause for an I/O error at a start. A full disk only makes the node unfit until it has room, so it is not a
/// fault, which would drain the node.
pub fn exit_cause_of(error: &io::Error) -> ExitCause {
    if error.kind() == io::ErrorKind::StorageFull { ExitCause::Returned } else { ExitCause::NodeFault }
}

/// Whether a journal id from the network is safe to use as a folder's name.
pub fn is_journal_id(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    &ID
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    codec::decode_formats(&fs::read(path)?, FORMAT..=FORMAT).map_err(io::Error::other)
}

/// Replaces a file atomically and durably.
fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, bytes, File::sync_data)?;
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

/// Replaces a file atomically. A power cut may still leave it partly written.
fn replace(path: &Path, bytes: &[u8], before_renaming: fn(&File) -> io::Result<()>) -> io::Result<()> {
    let partial = path.with_extension("partial");
    // Truncating first would release the space that `reserve_exit` set aside.
    let mut file = File::options().create(true).write(true).truncate(false).open(&partial)?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)?;
    before_renaming(&file)?;
    fs::rename(&partial, path)
}
