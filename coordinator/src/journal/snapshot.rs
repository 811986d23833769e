//! Snapshots, which bound the time of a recovery and the size of the journal. Two are kept, in case one is damaged.
//!
//! A snapshot is encoded on another thread, and written a part at a time between decisions, so a large one delays
//! nothing.

use bytes::Bytes;
use neap_scheduler::{Scheduler, Snapshot};
use neap_spec::units::Time;
use tokio::sync::oneshot;

use super::entry::{Entry, Part, SnapshotPart};
use super::{Head, Journal, StoredSnapshot, TermHistory, WriteError};
use crate::platform::Platform;

/// Reading one more entry takes about as long as reading this many more bytes.
const WEIGHT_OF_AN_ENTRY: u64 = 4 << 10;
/// Likewise for each job of a snapshot, whose own bytes are compressed to far fewer.
const WEIGHT_OF_A_JOB: u64 = 400;

/// Which snapshots the journal has, and the one that is being written.
#[derive(Default)]
pub(super) struct Snapshots {
    /// The `through` of the newest complete snapshot.
    newest: Option<u64>,
    /// The `through` of the snapshot whose parts are being read or written, and the index of its next part.
    in_progress: (u64, usize),
    /// The size of that snapshot so far, in bytes.
    size: u64,
    /// The cost of replaying the entries since the newest snapshot, in bytes.
    weight: u64,
    /// The encoded snapshot that is being written, its `through`, and the index of its next part.
    unwritten: Option<(Bytes, u64, usize)>,
    /// The snapshot that is being encoded, and its `through`.
    encoding: Option<(oneshot::Receiver<Bytes>, u64)>,
}

impl Snapshots {
    pub fn after(through: u64) -> Self {
        Self { newest: Some(through), ..Self::default() }
    }

    pub fn advance_past(&mut self, entry: &Entry, length: usize) {
        let Some(SnapshotPart { through, part }) = &entry.snapshot else {
            self.weight += length as u64 + WEIGHT_OF_AN_ENTRY;
            return;
        };
        if part.index == 0 {
            (self.in_progress, self.size) = ((*through, 0), 0);
        }
        if self.in_progress == (*through, part.index) {
            (self.in_progress.1, self.size) = (part.index + 1, self.size + length as u64);
            if part.is_last() {
                (self.newest, self.weight) = (Some(*through), 0);
            }
        }
    }
}

impl Journal {
    /// Gives a snapshot its place in the journal. All of the scheduler's events must have been appended.
    pub fn stamp(&self, state: Snapshot) -> StoredSnapshot {
        StoredSnapshot { through: self.sequence, head: self.head.clone(), state }
    }

    /// Starts a snapshot once replaying would cost more than `every`, and more than reading a snapshot.
    pub fn plan_snapshot(&mut self, platform: &impl Platform, scheduler: &Scheduler, every: u64) {
        let Snapshots { encoding, unwritten, weight, size, .. } = &mut self.snapshots;
        if let Some((encoded, through)) = encoding {
            if let Ok(encoded) = encoded.try_recv() {
                (*unwritten, *encoding) = (Some((encoded, *through, 0)), None);
            }
        } else if unwritten.is_none()
            && *weight >= every.max(*size + WEIGHT_OF_A_JOB * scheduler.state().jobs_in_memory())
        {
            let (snapshot, (sender, encoded)) = (self.stamp(scheduler.state().snapshot()), oneshot::channel());
            platform.in_background(move || {
                let encoded = snapshot.encode();
                // Nothing may be purged for a snapshot that cannot be read.
                StoredSnapshot::check(&encoded).expect("neap reads its own snapshots");
                drop(sender.send(encoded));
            });
            self.snapshots.encoding = Some((encoded, self.sequence));
        }
    }

    pub fn is_writing_snapshot(&self) -> bool {
        self.snapshots.unwritten.is_some()
    }

    /// Appends the next part of the snapshot. After the last part, it purges the entries that the previous snapshot
    /// covers.
    pub async fn write_snapshot_part<P: Platform>(&mut self, platform: &P, at: Time) -> Result<(), WriteError> {
        let Some((encoded, through, index)) = self.snapshots.unwritten.take() else { return Ok(()) };
        let part = SnapshotPart { through, part: Part::of(&encoded, P::MAX_PART_BYTES, index) };
        self.snapshots.unwritten = (!part.part.is_last()).then_some((encoded, through, index + 1));
        let older = self.snapshots.newest;
        let written = self.store(platform, Entry { snapshot: Some(part), ..self.entry(at) }).await?;
        if platform.read(self.sequence).await.ok().flatten() != Some(written) {
            tracing::warn!("cannot read a snapshot back, so nothing is purged until a later one");
            self.snapshots = Snapshots { newest: older, ..Snapshots::default() };
        } else if let Some(through) = older.filter(|_| !self.is_writing_snapshot())
            && let Err(error) = platform.purge(through + 1).await
        {
            tracing::warn!("cannot purge the journal ({error}); the next snapshot will");
        }
        Ok(())
    }

    /// Appends a snapshot of `scheduler` after entry `last`, as the start of a new era. Readers begin at the newest
    /// snapshot, so the earlier entries no longer matter.
    pub async fn restart_from<P: Platform>(
        platform: &P,
        last: u64,
        head: Head,
        mut scheduler: Scheduler,
    ) -> Result<(), WriteError> {
        let wall = platform.wall_clock();
        scheduler.begin_restore(head.history.era, head.history.decided, wall);
        // The era comes from the clock, so that it differs if one backup is restored twice.
        let mut history = TermHistory { era: wall.0.max(head.history.era + 1), ..TermHistory::default() };
        history.add_decision(last, &platform.random_id(), None);
        let id = if head.id.is_empty() { platform.random_id() } else { head.id };
        let mut journal = Self { head: Head { id, history, chain: 0 }, sequence: last, ..Self::default() };
        // There are two copies, in case one is damaged.
        for _ in 0..2 {
            let (encoded, through) = (journal.stamp(scheduler.state().snapshot()).encode(), journal.sequence);
            for part in Part::split(&encoded, P::MAX_PART_BYTES) {
                let snapshot = Some(SnapshotPart { through, part });
                journal.store(platform, Entry { snapshot, ..journal.entry(scheduler.state().now()) }).await?;
            }
        }
        Ok(())
    }
}
