//! The start log: the tasks that may have been started.
//!
//! It is the only file synced before a start, and keeps a power cut from starting a task twice. It is overwritten in
//! place, which syncs several times faster than a new file. Writes alternate between two files, so a torn write leaves
//! the previous one intact.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use neap_protocol::codec;
use neap_spec::ids::TaskId;
use serde::{Deserialize, Serialize};

use crate::store::{FORMAT, Store, boot_id};

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    boot: String,
    journal: String,
    tasks: Vec<TaskId>,
    checksum: u32,
}

impl Record {
    fn sum(&self) -> u32 {
        crc32fast::hash(&codec::encode(&(&self.boot, &self.journal, &self.tasks)))
    }
}

pub struct StartLog {
    store: Store,
    /// The two files, once the first write has opened them. The one to write next is first.
    files: Option<[File; 2]>,
}

impl StartLog {
    pub fn new(store: Store) -> Self {
        Self { store, files: None }
    }

    /// The tasks logged before a reboot, or `None` if there has been none since the last write. Some may already be
    /// forgotten.
    pub fn before_reboot(&self, journal: &str) -> Option<BTreeSet<TaskId>> {
        let read = |path| codec::decode_format::<Record>(&fs::read(path).ok()?, FORMAT).ok();
        let whole =
            self.store.start_logs().into_iter().filter_map(read).filter(|record| record.checksum == record.sum());
        let old: Vec<Record> = whole.filter(|record| record.boot != boot_id()).collect();
        let tasks = old.iter().filter(|record| record.journal == journal).flat_map(|record| &record.tasks);
        (!old.is_empty()).then(|| tasks.copied().collect())
    }

    /// Replaces the log, and syncs it. `tasks` must include every task that the agent has not forgotten.
    pub fn write(&mut self, journal: &str, tasks: Vec<TaskId>) -> io::Result<()> {
        let mut record =
            Record { format: FORMAT, boot: boot_id().to_owned(), journal: journal.to_owned(), tasks, checksum: 0 };
        record.checksum = record.sum();
        let bytes = codec::encode(&record);
        // Decoding stops at the end of the value, whatever follows it.
        let overwrite = |file: &File| file.write_all_at(&bytes, 0).and_then(|()| file.sync_data());
        if let Some(files) = &mut self.files {
            return overwrite(&files[0]).map(|()| files.swap(0, 1));
        }
        let open = |path| File::options().create(true).write(true).truncate(false).open(path);
        let [first, second] = self.store.start_logs().map(open);
        let files = [first?, second?];
        files.iter().try_for_each(overwrite)?;
        File::open(self.store.root())?.sync_all()?;
        self.files = Some(files);
        Ok(())
    }
}
