//! The journal: one stream that holds every decision in order, with snapshots among them.
//!
//! Each append names the sequence that it expects to follow, so of two writers only one can succeed. That is all
//! there is to leadership.

mod entry;
mod fault;
mod lineage;
mod read;
mod snapshot;
mod write;

use entry::Entry;
pub use fault::{Fault, ReadError};
pub use lineage::Lineage;
use serde::{Deserialize, Serialize};
pub use snapshot::Image;
use snapshot::Snapshots;
pub use write::Interruption;

/// What one coordinator knows of the journal.
#[derive(Default)]
pub struct Journal {
    pub head: Head,
    /// The last entry that was read or written.
    pub sequence: u64,
    /// Of events, while they are being read.
    parts: Vec<u8>,
    snapshots: Snapshots,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    /// Random, and in every list of commands.
    pub id: String,
    pub lineage: Lineage,
    /// A checksum of the last decision. Each entry names it, so a reader knows whether it has missed one.
    chain: u32,
}

impl Journal {
    /// Reading and writing both end here.
    fn pass(&mut self, sequence: u64, entry: &Entry, bytes: &[u8]) {
        self.sequence = sequence;
        self.snapshots.pass(entry, bytes.len());
        if entry.is_decision() {
            self.head.id.clone_from(&entry.journal);
            self.head.lineage.add_decision(sequence, &entry.writer, entry.seat.as_deref());
            // Without its own checksum, after which every entry would sum to the same.
            self.head.chain = crc32fast::hash(&bytes[..bytes.len() - 4]);
        }
    }
}
