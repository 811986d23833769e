//! Appending to the journal.
//!
//! Only one append is ever in flight. With two, a takeover could make the first fail and leave the second to succeed.

use std::time::Duration;

use bytes::Bytes;
use neap_protocol::codec;
use neap_scheduler::Event;
use neap_spec::units::Time;

use super::entry::{Entry, FORMAT, Part};
use super::{Fault, Journal};
use crate::checksum;
use crate::platform::{AppendError, Platform, StorageError};

/// Why a writer cannot go on. Its state is then ahead of the journal, and must be loaded again.
#[derive(Clone, Debug, thiserror::Error)]
pub enum WriteError {
    /// Another writer has appended. This entry may have been stored all the same.
    #[error("the journal has changed under this writer")]
    Overtaken,
    /// The entry was not stored.
    #[error("NATS has no room to store the journal ({0})")]
    Full(String),
}

impl Journal {
    /// Starts a term, which makes any earlier leader's next append fail.
    pub async fn take_over(&mut self, platform: &impl Platform, at: Time, address: &str) -> Result<(), WriteError> {
        let journal = if self.head.id.is_empty() { platform.random_id() } else { self.head.id.clone() };
        let entry =
            Entry { journal, writer: platform.random_id(), address: Some(address.to_owned()), ..self.entry(at) };
        self.store(platform, entry).await.map(drop)
    }

    /// Appends events, and returns once they are stored, however long NATS is away. With no events it appends a
    /// heartbeat.
    pub async fn append<P: Platform>(&mut self, platform: &P, at: Time, events: &[Event]) -> Result<(), WriteError> {
        let entry = Entry { events: events.into(), ..self.entry(at) };
        let encoded = checksum::encode(&entry);
        if encoded.len() <= P::MAX_PART_BYTES || events.is_empty() {
            return self.store_encoded(platform, entry, encoded).await.map(drop);
        }
        for part in Part::split(&codec::encode(&events), P::MAX_PART_BYTES) {
            self.store(platform, Entry { part: Some(part), ..self.entry(at) }).await?;
        }
        Ok(())
    }

    /// Makes every coordinator stop for this fault, including those that cannot see it, until a restore.
    pub async fn halt(&mut self, platform: &impl Platform, fault: &Fault) -> Result<(), WriteError> {
        self.store(platform, Entry { halt: Some(fault.to_string()), ..self.entry(Time::default()) }).await.map(drop)
    }

    pub(super) fn entry(&self, at: Time) -> Entry<'static> {
        let writer = self.head.history.position().map(|position| position.writer).unwrap_or_default();
        let (journal, previous) = (self.head.id.clone(), self.head.chain);
        Entry { format: FORMAT, journal, writer, at, previous, ..Entry::default() }
    }

    pub(super) async fn store(&mut self, platform: &impl Platform, entry: Entry<'_>) -> Result<Bytes, WriteError> {
        let encoded = checksum::encode(&entry);
        self.store_encoded(platform, entry, encoded).await
    }

    /// Appends an encoded entry, and repeats the append until its result is known.
    ///
    /// An append that failed may have been stored. Repeating it is safe, because the expected sequence lets at most one
    /// copy in, and reading that sequence back tells whose entry is there.
    async fn store_encoded(
        &mut self,
        platform: &impl Platform,
        entry: Entry<'_>,
        bytes: Bytes,
    ) -> Result<Bytes, WriteError> {
        let (next, mut last_problem) = (self.sequence + 1, None);
        while let Err(error) = platform.append(self.sequence, bytes.clone()).await {
            let is_repeat = last_problem.is_some();
            let mut warn = |problem: String| {
                if last_problem.as_ref() != Some(&problem) {
                    tracing::warn!("cannot append to the journal ({problem}); nothing is decided until that works");
                }
                last_problem = Some(problem);
            };
            match (platform.read(next).await, error) {
                (Ok(Some(stored)), _) if stored == bytes => break,
                (Ok(None), AppendError::Full(problem)) if !is_repeat => return Err(WriteError::Full(problem)),
                (Ok(None), AppendError::Unknown(problem)) => warn(problem),
                (Err(StorageError::Unavailable(cause)), error) => warn(format!("{error}; {cause}")),
                _ => return Err(WriteError::Overtaken),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.advance_past(next, &entry, &bytes);
        Ok(bytes)
    }
}
