//! The journal: one stream that holds every decision in order, with snapshots among them.
//!
//! Each append names the sequence that it expects to follow, so of two writers only one can succeed. That is all
//! there is to leadership.

mod entry;
mod fault;
mod read;
mod snapshot;
mod stored_snapshot;
mod terms;
mod write;

use entry::Entry;
pub use fault::{Fault, ReadError};
use serde::{Deserialize, Serialize};
use snapshot::Snapshots;
pub use stored_snapshot::StoredSnapshot;
pub use terms::TermHistory;
pub use write::WriteError;

/// What one coordinator knows of the journal.
#[derive(Default)]
pub struct Journal {
    pub head: Head,
    /// The sequence of the last entry that was read or written.
    pub sequence: u64,
    /// The parts that have been read of an unfinished batch of events.
    parts: Vec<u8>,
    snapshots: Snapshots,
}

/// What identifies the journal and its latest decision. Snapshots store this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    /// A random id, which every list of commands carries.
    pub id: String,
    #[serde(rename = "lineage")]
    pub history: TermHistory,
    /// A checksum of the last decision. Each entry names it, so a reader knows whether it has missed one.
    chain: u32,
}

impl Journal {
    /// Moves past an entry that has been read or written.
    fn advance_past(&mut self, sequence: u64, entry: &Entry, bytes: &[u8]) {
        self.sequence = sequence;
        self.snapshots.advance_past(entry, bytes.len());
        if entry.is_decision() {
            self.head.id.clone_from(&entry.journal);
            self.head.history.add_decision(sequence, &entry.writer, entry.address.as_deref());
            // The entry's own checksum is left out, since with it every entry would have the same CRC.
            self.head.chain = crc32fast::hash(&bytes[..bytes.len() - 4]);
        }
    }
}
