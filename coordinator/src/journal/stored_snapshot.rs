//! The stored form of a snapshot, in the journal and in a backup.

use std::io::{BufReader, BufWriter};

use bytes::Bytes;
use lz4_flex::frame::{FrameDecoder, FrameEncoder};
use neap_protocol::codec;
use neap_scheduler::{CheckedJobs, Snapshot, StoredJobs};
use neap_spec::text::OsText;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Head;
use crate::checksum::{self, Checksum, Unreadable};

/// The format that is written. Format 6 is not compressed, and lacks the options that jobs chose, reserved names and
/// replaced policies.
const FORMAT: u32 = 7;
const FIRST_RELEASED_FORMAT: u32 = 6;

/// The whole state at one point of the journal.
pub struct StoredSnapshot<Jobs = StoredJobs> {
    /// The sequence of the last entry that the snapshot reflects.
    pub through: u64,
    pub head: Head,
    pub state: Snapshot<Jobs>,
}

#[derive(Serialize, Deserialize)]
struct Envelope<Jobs> {
    format: u32,
    through: u64,
    head: Head,
    /// Only in format 6.
    state: Option<Snapshot<Jobs>>,
    /// The state, as an LZ4 frame. Uncompressed, it would take half as much memory again as the coordinator has.
    #[serde(default)]
    compressed: OsText,
    checksum: Checksum,
}

impl StoredSnapshot {
    pub fn encode(self) -> Bytes {
        let Self { through, head, state } = self;
        let mut frame = FrameEncoder::new(Vec::new());
        codec::encode_to(BufWriter::new(&mut frame), &state);
        let compressed = OsText(frame.finish().expect("memory can be written"));
        let (state, checksum) = (None::<Snapshot>, Checksum::default());
        checksum::encode(&Envelope { format: FORMAT, through, head, state, compressed, checksum })
    }

    pub fn check(bytes: &[u8]) -> Result<(), Unreadable> {
        StoredSnapshot::<CheckedJobs>::read(bytes).map(drop)
    }
}

impl<Jobs: DeserializeOwned> StoredSnapshot<Jobs> {
    pub fn read(bytes: &[u8]) -> Result<Self, Unreadable> {
        let Envelope { through, head, state, compressed, .. } =
            checksum::decode(bytes, FIRST_RELEASED_FORMAT..=FORMAT)?;
        let decompress = || codec::decode_from(BufReader::new(FrameDecoder::new(&compressed.0[..])));
        Ok(Self { through, head, state: state.map_or_else(decompress, Ok)? })
    }
}
