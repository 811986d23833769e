//! One message of the journal.

use std::borrow::Cow;

use neap_protocol::codec;
use neap_scheduler::Event;
use neap_spec::text::OsText;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use crate::sealed::{self, Checksum, Unreadable};

/// Format 1 has none of the fields that have a default here, 2 has no `Event::Serving`, 3 no `Event::Access`, 4 no
/// queues or reservations, and 5 no arrays, dependencies, scripts or terminals. 6 has nothing of what jobs chose.
pub const FORMAT: u32 = 7;

/// With no content it is a beat, which shows that its writer still leads.
#[derive(Default, Serialize, Deserialize)]
pub struct Entry<'a> {
    pub format: u32,
    pub journal: String,
    /// Differs for each takeover.
    pub writer: String,
    pub at: Time,
    pub events: Cow<'a, [Event]>,
    /// Of events that are too large for one message. They count only if every part is there.
    pub part: Option<Part>,
    /// The [`super::Head::chain`] that this follows.
    #[serde(default)]
    pub previous: Option<u32>,
    /// Set on a takeover: where the new leader runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seat: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotPart>,
    /// Why no coordinator may go on from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halt: Option<String>,
    #[serde(default)]
    pub checksum: Checksum,
}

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
        sealed::unseal(bytes, FORMAT).or_else(|problem| {
            codec::decode_format::<Self>(bytes, 1).ok().filter(|entry| entry.previous.is_none()).ok_or(problem)
        })
    }

    /// Whether the state depends on it. Beats and snapshots can be lost without harm.
    pub fn is_decision(&self) -> bool {
        self.previous.is_none() || !self.events.is_empty() || self.part.is_some() || self.seat.is_some()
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
