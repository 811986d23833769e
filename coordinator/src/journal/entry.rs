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
    pub previous: u32,
    /// Set on a takeover: where the new leader runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seat: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotPart>,
    /// Why no coordinator may go on from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halt: Option<String>,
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
        checksum::decode(bytes, FIRST_RELEASED_FORMAT..=FORMAT).map_err(|problem| {
            // Format 1 had no checksum, and must not be taken for damage.
            match codec::decode_formats::<IgnoredAny>(bytes, FIRST_RELEASED_FORMAT..=FORMAT) {
                Err(error @ DecodeError::Unreleased { found: 1, .. }) => error.into(),
                _ => problem,
            }
        })
    }

    /// Whether the state depends on it. Beats and snapshots can be lost without harm.
    pub fn is_decision(&self) -> bool {
        !self.events.is_empty() || self.part.is_some() || self.seat.is_some()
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
