//! One message of the journal.

use std::borrow::Cow;

use neap_protocol::codec::{self, DecodeError};
use neap_scheduler::Event;
use neap_spec::text::OsText;
use neap_spec::units::Time;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::checksum::{self, Checksum, Unreadable};

/// The format that is written. Format 6 lacks the options that jobs chose, and some events.
pub const FORMAT: u32 = 7;
const FIRST_RELEASED_FORMAT: u32 = 6;

/// An entry with no content is a heartbeat, which shows that its writer still leads.
#[derive(Default, Serialize, Deserialize)]
pub struct Entry<'a> {
    pub format: u32,
    /// The journal's id.
    pub journal: String,
    /// The id of the leader's term, which differs for each takeover.
    pub writer: String,
    /// The time of the events, on the scheduler's steady clock.
    pub at: Time,
    pub events: Cow<'a, [Event]>,
    /// One part of a batch of events that is too large for one message. The batch counts only if every part is there.
    pub part: Option<Part>,
    /// The [`super::Head::chain`] that this entry follows.
    pub previous: u32,
    /// The new leader's address, if this entry is a takeover.
    #[serde(rename = "seat", default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotPart>,
    /// A fault that has been found, for which every coordinator must stop here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halt: Option<String>,
    pub checksum: Checksum,
}

/// One piece of a value that is split over several entries.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub index: usize,
    pub count: usize,
    pub bytes: OsText,
}

#[derive(Serialize, Deserialize)]
pub struct SnapshotPart {
    /// The last entry that the snapshot reflects.
    pub through: u64,
    pub part: Part,
}

impl Entry<'_> {
    pub fn read(bytes: &[u8]) -> Result<Self, Unreadable> {
        checksum::decode(bytes, FIRST_RELEASED_FORMAT..=FORMAT).map_err(|problem| {
            // Format 1 had no checksum, and must not be taken for damage.
            match codec::decode_formats::<IgnoredAny>(bytes, FIRST_RELEASED_FORMAT..=FORMAT) {
                Err(error @ DecodeError::Unreleased { found: 1, .. }) => error.into(),
                _ => problem,
            }
        })
    }

    /// Whether the state depends on this entry. Heartbeats and snapshots can be lost without harm.
    pub fn is_decision(&self) -> bool {
        !self.events.is_empty() || self.part.is_some() || self.address.is_some()
    }
}

impl Part {
    pub fn split(whole: &[u8], longest: usize) -> impl Iterator<Item = Self> {
        (0..whole.len().div_ceil(longest)).map(move |index| Self::of(whole, longest, index))
    }

    pub fn of(whole: &[u8], longest: usize, index: usize) -> Self {
        let bytes = whole.chunks(longest).nth(index).unwrap_or_default();
        Self { index, count: whole.len().div_ceil(longest), bytes: OsText(bytes.into()) }
    }

    pub fn is_last(&self) -> bool {
        self.index + 1 == self.count
    }
}
