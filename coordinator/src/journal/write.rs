//! Appending. There is never more than one append in flight: after a takeover, the first would fail and the second
//! could succeed.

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
pub enum Interruption {
    /// The entry may have been stored all the same.
    #[error("the journal has changed under this writer")]
    Overtaken,
    /// The entry was not stored.
    #[error("NATS has no room to store the journal ({0})")]
    Full(String),
}

impl Journal {
    /// Starts a term, which makes any earlier leader's next append fail.
    pub async fn take_over(&mut self, platform: &impl Platform, at: Time, seat: &str) -> Result<(), Interruption> {
        let journal = if self.head.id.is_empty() { platform.random_id() } else { self.head.id.clone() };
        let entry = Entry { journal, writer: platform.random_id(), seat: Some(seat.to_owned()), ..self.entry(at) };
        self.store(platform, entry).await.map(drop)
    }

    /// Returns once the events are stored, however long NATS is away. With none, it is a beat.
    pub async fn append<P: Platform>(&mut self, platform: &P, at: Time, events: &[Event]) -> Result<(), Interruption> {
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
    pub async fn halt(&mut self, platform: &impl Platform, fault: &Fault) -> Result<(), Interruption> {
        self.store(platform, Entry { halt: Some(fault.to_string()), ..self.entry(Time::default()) }).await.map(drop)
    }

    pub(super) fn entry(&self, at: Time) -> Entry<'static> {
        let writer = self.head.lineage.position().map(|position| position.writer).unwrap_or_default();
        let (journal, previous) = (self.head.id.clone(), self.head.chain);
        Entry { format: FORMAT, journal, writer, at, previous, ..Entry::default() }
    }

    pub(super) async fn store(&mut self, platform: &impl Platform, entry: Entry<'_>) -> Result<Bytes, Interruption> {
        let encoded = checksum::encode(&entry);
        self.store_encoded(platform, entry, encoded).await
    }

    /// An append that failed may have been stored. Repeating it is safe, because the expected sequence lets at most
    /// one copy in, and reading that sequence back tells whose it is.
    async fn store_encoded(
        &mut self,
        platform: &impl Platform,
        entry: Entry<'_>,
        bytes: Bytes,
    ) -> Result<Bytes, Interruption> {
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
                (Ok(None), AppendError::Full(problem)) if !is_repeat => return Err(Interruption::Full(problem)),
                (Ok(None), AppendError::Unknown(problem)) => warn(problem),
                (Err(StorageError::Unavailable(cause)), error) => warn(format!("{error}; {cause}")),
                _ => return Err(Interruption::Overtaken),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.pass(next, &entry, &bytes);
        Ok(bytes)
    }
}
