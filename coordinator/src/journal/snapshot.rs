//! Snapshots, which bound the replay and the stream. Two are kept, so that either may be damaged.
//!
//! One is written a part at a time, between decisions, so that a large one holds nothing up.

use std::thread::JoinHandle;

use bytes::Bytes;
use neap_scheduler::{CheckedJobs, Scheduler, Snapshot, StoredJobs};
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, Part, SnapshotPart};
use super::{Head, Interruption, Journal, Lineage};
use crate::checksum::{self, Checksum, Unreadable};
use crate::platform::Platform;

/// The format that is written. Format 6 lacks the options that jobs chose, reserved names and replaced policies.
const FORMAT: u32 = 7;
const FIRST_RELEASED_FORMAT: u32 = 6;
/// Reading one more entry takes about as long as reading this many more bytes.
const WEIGHT_OF_AN_ENTRY: u64 = 4 << 10;

/// The whole state at one point of the journal.
#[derive(Serialize, Deserialize)]
pub struct Image<'a, Jobs = StoredJobs<'a>> {
    format: u32,
    /// The last entry that it reflects.
    pub through: u64,
    pub head: Head,
    pub state: Snapshot<'a, Jobs>,
    checksum: Checksum,
}

impl Image<'_> {
    pub fn read(bytes: &[u8]) -> Result<Self, Unreadable> {
        checksum::decode(bytes, FIRST_RELEASED_FORMAT..=FORMAT)
    }

    pub fn check(bytes: &[u8]) -> Result<(), Unreadable> {
        checksum::decode::<Image<CheckedJobs>>(bytes, FIRST_RELEASED_FORMAT..=FORMAT).map(drop)
    }
}

#[derive(Default)]
pub(super) struct Snapshots {
    /// The `through` of the newest that has been seen whole.
    newest: Option<u64>,
    /// The `through` of the one that is passing, and the index of its next part.
    passing: (u64, usize),
    size: u64,
    /// Of the entries since the newest.
    weight: u64,
    /// The image that is being written, its `through`, and the index of its next part.
    unwritten: Option<(Bytes, u64, usize)>,
    /// Decodes it meanwhile, which takes longer than encoding did.
    check: Option<JoinHandle<Result<(), Unreadable>>>,
}

impl Snapshots {
    pub fn after(through: u64) -> Self {
        Self { newest: Some(through), ..Self::default() }
    }

    pub fn pass(&mut self, entry: &Entry, length: usize) {
        let Some(SnapshotPart { through, part }) = &entry.snapshot else {
            self.weight += length as u64 + WEIGHT_OF_AN_ENTRY;
            return;
        };
        if part.index == 0 {
            (self.passing, self.size) = ((*through, 0), 0);
        }
        if self.passing == (*through, part.index) {
            (self.passing.1, self.size) = (part.index + 1, self.size + length as u64);
            if part.is_last() {
                (self.newest, self.weight) = (Some(*through), 0);
            }
        }
    }
}

impl Journal {
    /// All of the scheduler's events must have been appended.
    fn image(&self, scheduler: &Scheduler) -> Bytes {
        self.image_of(scheduler.state().snapshot())
    }

    pub fn image_for_backup(&self, scheduler: &Scheduler) -> Bytes {
        self.image_of(scheduler.state().snapshot_for_backup())
    }

    fn image_of(&self, state: Snapshot) -> Bytes {
        let head = self.head.clone();
        checksum::encode(&Image { format: FORMAT, through: self.sequence, head, state, checksum: Checksum::default() })
    }

    /// Starts a snapshot once replaying would cost more than `every`, and more than reading a snapshot.
    pub fn plan_snapshot(&mut self, scheduler: &Scheduler, every: u64) {
        if !self.is_writing_snapshot() && self.snapshots.weight >= every.max(self.snapshots.size) {
            let (image, through) = (self.image(scheduler), self.sequence);
            self.snapshots.unwritten = Some((image.clone(), through, 0));
            self.snapshots.check = std::thread::Builder::new().spawn(move || Image::check(&image)).ok();
        }
    }

    pub fn is_writing_snapshot(&self) -> bool {
        self.snapshots.unwritten.is_some()
    }

    /// After the last part, purges what the snapshot before this one has no need of.
    pub async fn write_snapshot_part<P: Platform>(&mut self, platform: &P, at: Time) -> Result<(), Interruption> {
        let Some((image, through, index)) = self.snapshots.unwritten.take() else { return Ok(()) };
        let part = SnapshotPart { through, part: Part::of(&image, P::MAX_PART_BYTES, index) };
        if part.part.is_last() {
            // Nothing may be purged on the strength of one that cannot be read.
            let checked = self.snapshots.check.take().and_then(|check| check.join().ok());
            checked.unwrap_or_else(|| Image::check(&image)).expect("neap reads its own snapshots");
        }
        self.snapshots.unwritten = (!part.part.is_last()).then_some((image, through, index + 1));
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

    /// Appends `scheduler` after entry `last`, as the start of a new era. Readers begin at the newest snapshot, so
    /// what came before no longer matters.
    pub async fn restart_from<P: Platform>(
        platform: &P,
        last: u64,
        head: Head,
        mut scheduler: Scheduler,
    ) -> Result<(), Interruption> {
        let wall = platform.wall_clock();
        scheduler.begin_restore(head.lineage.era, head.lineage.decided, wall);
        // From the clock, so that it differs if one backup is restored twice.
        let mut lineage = Lineage { era: wall.0.max(head.lineage.era + 1), ..Lineage::default() };
        lineage.add_decision(last, &platform.random_id(), None);
        let id = if head.id.is_empty() { platform.random_id() } else { head.id };
        let mut journal = Self { head: Head { id, lineage, chain: 0 }, sequence: last, ..Self::default() };
        // Twice, so that either may be damaged.
        for _ in 0..2 {
            let (image, through) = (journal.image(&scheduler), journal.sequence);
            for part in Part::split(&image, P::MAX_PART_BYTES) {
                let snapshot = Some(SnapshotPart { through, part });
                journal.store(platform, Entry { snapshot, ..journal.entry(scheduler.state().now()) }).await?;
            }
        }
        Ok(())
    }
}
