//! Recovering the state from the journal, and following it.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use neap_protocol::codec;
use neap_scheduler::{Event, Scheduler};

use super::entry::{Entry, Part, SnapshotPart};
use super::{Fault, Journal, ReadError, Snapshots, StoredSnapshot};
use crate::checksum::Unreadable;
use crate::platform::{Platform, Span, StorageError};

const READS_IN_FLIGHT: usize = 16;

/// A message with its sequence. A missing message is empty.
type Message = (u64, Bytes);

impl Journal {
    pub async fn load(platform: &impl Platform) -> Result<(Self, Scheduler), ReadError> {
        match Self::salvage(platform).await? {
            (journal, scheduler, None) => Ok((journal, scheduler)),
            (.., Some(fault)) => Err(fault.into()),
        }
    }

    /// Loads the newest complete snapshot, and the entries after it up to the first fault.
    pub async fn salvage(platform: &impl Platform) -> Result<(Self, Scheduler, Option<Fault>), ReadError> {
        let Span { first, last } = platform.span().await?;
        let mut backwards = std::pin::pin!(messages(platform, (first..=last).rev()));
        let (mut later, mut parts) = (Vec::new(), PartsFound::default());
        let mut snapshot: Option<StoredSnapshot> = None;
        while snapshot
            .as_ref()
            .is_none_or(|snapshot| later.last().is_some_and(|&(sequence, _)| sequence > snapshot.through + 1))
            && let Some((sequence, bytes)) = backwards.try_next().await?
        {
            if snapshot.is_none() {
                snapshot = parts.add(&bytes).map_err(|problem| Fault::unreadable(sequence, problem))?;
            }
            later.push((sequence, bytes));
        }
        let (mut journal, mut scheduler) = (Self::default(), Scheduler::default());
        if let Some(StoredSnapshot { through, head, state }) = snapshot {
            journal = Self { head, sequence: through, parts: Vec::new(), snapshots: Snapshots::after(through) };
            scheduler = Scheduler::from_snapshot(state);
        } else if first > 1 {
            let unsupported = later.iter().find_map(|(sequence, bytes)| match Entry::read(bytes) {
                Err(Unreadable::Unsupported(problem)) => Some(Fault::Unsupported(*sequence, problem)),
                _ => None,
            });
            let gone = || Fault::Damaged(format!("the entries before {first} are gone, and no snapshot is whole"));
            let fault = unsupported.unwrap_or_else(gone);
            return Ok((journal, scheduler, Some(fault)));
        }
        let fault = journal.replay(later.into_iter().rev(), &mut scheduler).err();
        Ok((journal, scheduler, fault))
    }

    /// Applies the entries that have been appended since, and returns whether there were any. After a fault, the
    /// journal and the scheduler must be loaded again.
    pub async fn catch_up(&mut self, platform: &impl Platform, scheduler: &mut Scheduler) -> Result<bool, ReadError> {
        let Span { first, last } = platform.span().await?;
        if last < self.sequence {
            return Err(Fault::RolledBack(format!("it ends at entry {last}, and had reached {}", self.sequence)).into());
        }
        if first > self.sequence + 1 {
            return Err(Fault::lost(self.sequence + 1).into());
        }
        let appended: Vec<Message> = messages(platform, self.sequence + 1..=last).try_collect().await?;
        let has_news = !appended.is_empty();
        self.replay(appended, scheduler)?;
        Ok(has_news)
    }

    /// Applies entries in order. A damaged one is skipped if the next entry shows that it was not a decision.
    fn replay(&mut self, messages: impl IntoIterator<Item = Message>, scheduler: &mut Scheduler) -> Result<(), Fault> {
        let mut damage = None;
        for (sequence, bytes) in messages {
            let entry = match Entry::read(&bytes) {
                Ok(entry) => entry,
                Err(Unreadable::Damaged) => {
                    damage.get_or_insert(sequence);
                    continue;
                }
                Err(unsupported) => return Err(Fault::unreadable(sequence, unsupported)),
            };
            if let Some(reason) = entry.halt {
                return Err(Fault::Recorded(reason));
            }
            if entry.previous != self.head.chain {
                let unlinked = || Fault::Damaged(format!("entry {sequence} does not follow the one before"));
                return Err(damage.map_or_else(unlinked, Fault::lost));
            }
            if let Some(damage) = damage.take() {
                tracing::warn!("the journal's entry {damage} is damaged; it held no decision, so nothing is lost");
            }
            let joined = self.join(entry.part.as_ref()).map_err(|problem| Fault::unreadable(sequence, problem))?;
            scheduler.replay(entry.at, joined.as_deref().unwrap_or(&entry.events));
            self.advance_past(sequence, &entry, &bytes);
        }
        drop(scheduler.take_changes());
        damage.map(Fault::lost).map_or(Ok(()), Err)
    }

    /// Collects one part of a batch, and returns the batch's events after its last part.
    fn join(&mut self, part: Option<&Part>) -> Result<Option<Vec<Event>>, Unreadable> {
        let Some(part) = part else { return Ok(None) };
        if part.index == 0 {
            self.parts.clear();
        }
        self.parts.extend(&part.bytes.0);
        part.is_last().then(|| codec::decode(&std::mem::take(&mut self.parts)).map_err(Unreadable::from)).transpose()
    }
}

fn messages(
    platform: &impl Platform,
    sequences: impl Iterator<Item = u64>,
) -> impl Stream<Item = Result<Message, StorageError>> {
    let read = move |sequence| async move { Ok((sequence, platform.read(sequence).await?.unwrap_or_default())) };
    stream::iter(sequences).map(read).buffered(READS_IN_FLIGHT)
}

/// The parts of snapshots that were found while reading backwards, keyed by [`SnapshotPart::through`].
#[derive(Default)]
struct PartsFound(BTreeMap<u64, Vec<Part>>);

impl PartsFound {
    /// Returns the snapshot that this message completes.
    fn add(&mut self, message: &[u8]) -> Result<Option<StoredSnapshot>, Unreadable> {
        let Ok(Entry { snapshot: Some(SnapshotPart { through, part }), .. }) = Entry::read(message) else {
            return Ok(None);
        };
        let (count, parts) = (part.count, self.0.entry(through).or_default());
        parts.push(part);
        if parts.len() != count {
            return Ok(None);
        }
        let whole: Vec<u8> = parts.drain(..).rev().flat_map(|part| part.bytes.0).collect();
        match StoredSnapshot::read(&whole) {
            Err(Unreadable::Damaged) => Ok(None),
            read => read.map(Some),
        }
    }
}
