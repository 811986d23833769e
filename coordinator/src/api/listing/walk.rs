//! Scans jobs in order of id, a piece at a time, so that a whole listing is never in memory.
//!
//! Each range of ids is read from memory first and from the archive second, so that a job that is archived in between
//! is seen twice rather than missed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::{Stream, stream};
use neap_protocol::api::JobView;
use neap_scheduler::{Listing, view};
use neap_spec::ids::JobId;
use tokio::sync::OwnedSemaphorePermit;

use crate::api::Api;
use crate::api::error::ApiError;
use crate::archive::{self, FIRST_SHELF_OF_ACTS, shelf_of};

const FIRST_STRETCH: usize = 256;
const LATER_STRETCHES: usize = 4096;
const MOST_SHELVES_AT_ONCE: usize = 8;

pub struct Walk<T, F> {
    api: Arc<Api>,
    /// The query. Its `after` is where the current range starts.
    listing: Listing,
    reads_archive: bool,
    /// How many more jobs are wanted.
    left: usize,
    show: F,
    stretch: Option<Stretch<T>>,
    /// How many buckets to read at once. It starts at one, since a short page may need no more, and then doubles.
    shelves_at_once: usize,
    /// Limits concurrent long listings, since reading a range blocks the engine and buckets take memory.
    turn: Option<OwnedSemaphorePermit>,
}

/// The part of a range of ids that has not been listed yet, in the listing's order.
struct Stretch<T> {
    in_memory: VecDeque<(JobId, T)>,
    shelves: VecDeque<u64>,
    /// The range's last id, or `None` if it reaches the end of the listing.
    end: Option<JobId>,
}

impl<T, F> Walk<T, F> {
    pub fn new(api: Arc<Api>, listing: Listing, reads_archive: bool, most: usize, show: F) -> Self {
        Self { api, listing, reads_archive, left: most, show, stretch: None, shelves_at_once: 1, turn: None }
    }
}

impl<T: Send + 'static, F: Fn(JobView) -> T + Copy + Send + 'static> Walk<T, F> {
    pub async fn whole(mut self) -> Result<Vec<T>, ApiError> {
        let mut jobs = Vec::new();
        while let Some(piece) = self.next_piece().await? {
            jobs.extend(piece);
        }
        Ok(jobs)
    }

    pub fn pieces(self) -> impl Stream<Item = Result<Vec<T>, ApiError>> + Send {
        stream::try_unfold(self, |mut walk| async move {
            let piece = walk.next_piece().await?;
            // Release the permit, since a client that stops reading must not block other listings.
            walk.turn = None;
            Ok(piece.map(|piece| (piece, walk)))
        })
    }

    /// Returns the next jobs, possibly none, or `None` at the end of the listing.
    async fn next_piece(&mut self) -> Result<Option<Vec<T>>, ApiError> {
        let mut stretch = match self.stretch.take() {
            _ if self.left == 0 => return Ok(None),
            None => self.read_stretch(FIRST_STRETCH).await?,
            Some(begun) if !begun.shelves.is_empty() => begun,
            Some(Stretch { end: None, .. }) => return Ok(None),
            Some(Stretch { end, .. }) => {
                self.listing.after = end;
                self.take_turn().await;
                self.read_stretch(LATER_STRETCHES).await?
            }
        };
        let mut jobs = self.read_shelves(&mut stretch).await?;
        let is_newest_first = self.listing.is_newest_first;
        let is_due = |id| stretch.shelves.front().is_none_or(|&next| precedes(shelf_of(id), next, is_newest_first));
        let due = stretch.in_memory.partition_point(|&(id, _)| is_due(id));
        jobs.extend(stretch.in_memory.drain(..due));
        let mut jobs: Vec<T> = jobs.into_values().collect();
        if is_newest_first {
            jobs.reverse();
        }
        jobs.truncate(self.left);
        (self.left, self.stretch) = (self.left - jobs.len(), Some(stretch));
        Ok(Some(jobs))
    }

    async fn take_turn(&mut self) {
        if self.turn.is_none() {
            self.turn = self.api.long_readers.clone().acquire_owned().await.ok();
        }
    }

    async fn read_stretch(&mut self, size: usize) -> Result<Stretch<T>, ApiError> {
        let (listing, show, size) = (self.listing.clone(), self.show, size.min(self.left));
        let read = self.api.engine.read(move |stored| {
            Ok(view::list_jobs(stored.scheduler.state(), &listing).take(size).map(|job| (job.id, show(job))).collect())
        });
        let in_memory: VecDeque<(JobId, T)> = read.await?;
        let end = in_memory.back().filter(|_| in_memory.len() == size).map(|&(id, _)| id);
        let mut shelves = VecDeque::new();
        if self.reads_archive {
            self.take_turn().await;
            let Listing { after, is_newest_first, .. } = self.listing;
            let (lowest, highest) = if is_newest_first { (end, after) } else { (after, end) };
            let within = lowest.map_or(0, shelf_of)..=highest.map_or(FIRST_SHELF_OF_ACTS - 1, shelf_of);
            let filled = self.api.nats.shelves().await?.into_iter().filter(|shelf| within.contains(shelf));
            shelves = if is_newest_first { filled.rev().collect() } else { filled.collect() };
        }
        Ok(Stretch { in_memory, shelves, end })
    }

    /// Returns the matching jobs in the range's next few buckets.
    async fn read_shelves(&mut self, stretch: &mut Stretch<T>) -> Result<BTreeMap<JobId, T>, ApiError> {
        let shelves: Vec<u64> = stretch.shelves.drain(..self.shelves_at_once.min(stretch.shelves.len())).collect();
        if !shelves.is_empty() {
            self.take_turn().await;
            self.shelves_at_once = MOST_SHELVES_AT_ONCE.min(2 * self.shelves_at_once);
        }
        let pages = try_join_all(shelves.into_iter().map(|shelf| self.api.nats.pages_on(shelf))).await?;
        let is_past_end = |id| stretch.end.is_some_and(|end| precedes(end, id, self.listing.is_newest_first));
        let jobs = pages.iter().flat_map(|pages| archive::read_pages(pages).into_values()).map(|detail| detail.job);
        let wanted = jobs.filter(|job| self.listing.includes(job) && !is_past_end(job.id));
        Ok(wanted.map(|job| (job.id, (self.show)(job))).collect())
    }
}

fn precedes<T: Ord>(one: T, other: T, is_newest_first: bool) -> bool {
    if is_newest_first { one > other } else { one < other }
}
