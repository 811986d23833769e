//! The agent's state folder.
//!
//! ```text
//! journal                  the id of the journal that the tasks belong to
//! tasks/ID.task            written before the shim is spawned
//! tasks/ID.control         a FIFO that the shim holds open for as long as it lives
//! tasks/ID.exit            written once every process is gone; kept until the coordinator has stored it
//! output/JOURNAL/ID/       outlives the rest, and so also proves that the task has had its turn
//! ```

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use neap_common::codec;
use neap_common::ids::TaskId;
use neap_common::job::{Exit, Program};
use neap_common::wire::Assignment;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskRecord {
    pub format: u32,
    pub journal: String,
    /// The version of the list that started it.
    pub version: u64,
    pub boot: String,
    pub assignment: Assignment,
    /// With its final environment.
    pub program: Program,
    pub output_cap: u64,
}

#[derive(Serialize, Deserialize)]
struct ExitRecord {
    format: u32,
    exit: Exit,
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

    pub fn journal(&self) -> Option<String> {
        fs::read_to_string(self.root.join("journal")).ok()
    }

    pub fn set_journal(&self, journal: &str) -> io::Result<()> {
        write_durably(&self.root.join("journal"), journal.as_bytes())
    }

    fn file(&self, task: TaskId, extension: &str) -> PathBuf {
        self.root.join(format!("tasks/{task}.{extension}"))
    }

    pub fn control(&self, task: TaskId) -> PathBuf {
        self.file(task, "control")
    }

    pub fn output(&self, journal: &str, task: TaskId) -> PathBuf {
        self.root.join(format!("output/{journal}/{task}"))
    }

    pub fn tasks(&self) -> io::Result<BTreeSet<TaskId>> {
        let paths = fs::read_dir(self.root.join("tasks"))?.flatten().map(|entry| entry.path());
        let records = paths.filter(|path| path.extension().is_some_and(|kind| kind == "task" || kind == "exit"));
        Ok(records.filter_map(|path| path.file_stem()?.to_str()?.parse().ok().map(TaskId)).collect())
    }

    pub fn write_task(&self, record: &TaskRecord) -> io::Result<()> {
        write_durably(&self.file(record.assignment.task, "task"), &codec::encode(record))
    }

    pub fn read_task(&self, task: TaskId) -> io::Result<TaskRecord> {
        read(&self.file(task, "task"))
    }

    pub fn write_exit(&self, journal: &str, task: TaskId, exit: Exit) -> io::Result<()> {
        create_private_folder(&self.output(journal, task))?;
        write_durably(&self.file(task, "exit"), &codec::encode(&ExitRecord { format: FORMAT, exit }))
    }

    pub fn read_exit(&self, task: TaskId) -> io::Result<Exit> {
        read::<ExitRecord>(&self.file(task, "exit")).map(|record| record.exit)
    }

    pub fn is_live(&self, task: TaskId) -> bool {
        // In this order, because `forget` removes the task's record first.
        !self.file(task, "exit").exists() && self.file(task, "task").exists()
    }

    pub fn forget(&self, task: TaskId) {
        for extension in ["task", "control", "exit"] {
            // Not every task has every file, and one that stays is only forgotten again later.
            let _ = fs::remove_file(self.file(task, extension));
        }
    }
}

/// A journal's id comes from the network, and names a folder.
pub fn is_journal_id(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    codec::decode_format(&fs::read(path)?, FORMAT).map_err(io::Error::other)
}

/// Whole or not at all, even through a power cut.
fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let mut file = File::create(&partial)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    fs::rename(&partial, path)?;
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}
