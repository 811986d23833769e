//! Scans jobs in order of id, a piece at a time, so that a whole listing is never in memory.
//!
//! Each range of ids is read from memory first and from the archive second, so that a job that is archived in between
//! is seen twice rather than missed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::{Stream, stream};
use neap_scheduler::{Listing, view};
use neap_spec::ids::JobId;
use neap_spec::units::Time;
use tokio::sync::OwnedSemaphorePermit;

use super::forms::Form;
use crate::api::Api;
use crate::api::error::ApiError;
use crate::archive::{self, FIRST_EVENT_BUCKET, bucket_of};

const FIRST_RANGE_JOBS: usize = 256;
const LATER_RANGE_JOBS: usize = 4096;
/// Few enough for the allocator to reuse a range's memory. With the archive, each range costs a list of its buckets.
const MEMORY_RANGE_JOBS: usize = 1024;
const MAX_BUCKETS_AT_ONCE: usize = 8;
/// How far NATS's clock may be behind the coordinator's, without a listing by time missing a job.
const MAX_CLOCK_SKEW_MS: u64 = 3_600_000;

pub struct Scan<F: Form> {
    api: Arc<Api>,
    /// The query. Its `after` is where the current range starts.
    listing: Listing,
    reads_archive: bool,
    /// How many more jobs are wanted.
    left: usize,
    form: F,
    range: Option<IdRange<F::Item>>,
    /// The sequence of the first page that can have a wanted job, once it is known.
    first_page: Option<u64>,
    /// How many buckets to read at once. It starts at one, since a short page may need no more, and then doubles.
    buckets_at_once: usize,
    /// Limits concurrent long listings, since reading a range blocks the engine and buckets take memory.
    permit: Option<OwnedSemaphorePermit>,
}

/// The part of a range of ids that has not been listed yet, in the listing's order.
struct IdRange<T> {
    in_memory: VecDeque<(JobId, T)>,
    buckets: VecDeque<u64>,
    /// The range's last id, or `None` if it reaches the end of the listing.
    end: Option<JobId>,
}

impl<T: Send + 'static, F: Form<Item = T>> Scan<F> {
    pub fn new(api: Arc<Api>, listing: Listing, reads_archive: bool, most: usize, form: F) -> Self {
        let (range, first_page, permit) = Default::default();
        Self { api, listing, reads_archive, left: most, form, range, first_page, buckets_at_once: 1, permit }
    }

    pub async fn whole(mut self) -> Result<Vec<T>, ApiError> {
        let mut jobs = Vec::new();
        while let Some(piece) = self.next_piece().await? {
            jobs.extend(piece);
        }
        Ok(jobs)
    }

    pub fn pieces(self) -> impl Stream<Item = Result<Vec<T>, ApiError>> + Send {
        stream::try_unfold(self, |mut scan| async move {
            let piece = scan.next_piece().await?;
            // Release the permit, since a client that stops reading must not block other listings.
            scan.permit = None;
            Ok(piece.map(|piece| (piece, scan)))
        })
    }

    /// Returns the next jobs, possibly none, or `None` at the end of the listing.
    async fn next_piece(&mut self) -> Result<Option<Vec<T>>, ApiError> {
        let mut range = match self.range.take() {
            _ if self.left == 0 => return Ok(None),
            None => self.read_range(FIRST_RANGE_JOBS).await?,
            Some(begun) if !begun.buckets.is_empty() => begun,
            Some(IdRange { end: None, .. }) => return Ok(None),
            Some(IdRange { end, .. }) => {
                self.listing.after = end;
                self.acquire_permit().await;
                self.read_range(if self.reads_archive { LATER_RANGE_JOBS } else { MEMORY_RANGE_JOBS }).await?
            }
        };
        let mut jobs = self.read_buckets(&mut range).await?;
        let is_newest_first = self.listing.is_newest_first;
        let is_due = |id| range.buckets.front().is_none_or(|&next| precedes(bucket_of(id), next, is_newest_first));
        let due = range.in_memory.partition_point(|&(id, _)| is_due(id));
        let in_memory = range.in_memory.drain(..due);
        let mut jobs: Vec<T> = if jobs.is_empty() {
            in_memory.map(|(_, job)| job).collect()
        } else {
            jobs.extend(in_memory);
            if is_newest_first { jobs.into_values().rev().collect() } else { jobs.into_values().collect() }
        };
        jobs.truncate(self.left);
        (self.left, self.range) = (self.left - jobs.len(), Some(range));
        Ok(Some(jobs))
    }

    async fn acquire_permit(&mut self) {
        if self.permit.is_none() {
            self.permit = self.api.long_readers.clone().acquire_owned().await.ok();
        }
    }

    async fn read_range(&mut self, size: usize) -> Result<IdRange<T>, ApiError> {
        let (listing, form, size) = (self.listing.clone(), self.form.clone(), size.min(self.left));
        let reads_archive = self.reads_archive;
        let read = self.api.engine.read(move |committed| {
            let in_memory = form.of_memory(committed, &listing, size);
            let end = in_memory.back().filter(|_| in_memory.len() == size).map(|&(id, _)| id);
            let absent = view::absent_jobs(committed.scheduler.state(), &listing, end).filter(|_| reads_archive);
            Ok((in_memory, end, absent.map(|ids| ids.map(bucket_of).collect::<BTreeSet<u64>>())))
        });
        let (in_memory, end, named_buckets) = read.await?;
        let mut buckets = VecDeque::new();
        if self.reads_archive {
            let Listing { after, is_newest_first, .. } = self.listing;
            let (lowest, highest) = if is_newest_first { (end, after) } else { (after, end) };
            let within = lowest.map_or(0, bucket_of)..=highest.map_or(FIRST_EVENT_BUCKET - 1, bucket_of);
            let filled = match named_buckets {
                Some(named) => named,
                None => {
                    self.acquire_permit().await;
                    self.api.nats.buckets().await?
                }
            };
            let filled = filled.into_iter().filter(|bucket| within.contains(bucket));
            buckets = if is_newest_first { filled.rev().collect() } else { filled.collect() };
        }
        Ok(IdRange { in_memory, buckets, end })
    }

    /// Returns the matching jobs in the range's next few buckets.
    async fn read_buckets(&mut self, range: &mut IdRange<T>) -> Result<BTreeMap<JobId, T>, ApiError> {
        let buckets: Vec<u64> = range.buckets.drain(..self.buckets_at_once.min(range.buckets.len())).collect();
        if !buckets.is_empty() {
            self.acquire_permit().await;
            self.buckets_at_once = MAX_BUCKETS_AT_ONCE.min(2 * self.buckets_at_once);
            // A job is archived after it has finished, so earlier pages have none that is wanted.
            if let (Some(since), None, None) = (self.listing.since, &self.listing.ids, self.first_page) {
                let earliest = Time(since.0.saturating_sub(MAX_CLOCK_SKEW_MS));
                self.first_page = Some(self.api.nats.first_page_since(earliest).await?);
            }
        }
        let (nats, first_page) = (&self.api.nats, self.first_page.unwrap_or(1));
        let pages = try_join_all(buckets.into_iter().map(|bucket| nats.pages_from(bucket, first_page))).await?;
        let is_past_end = |id| range.end.is_some_and(|end| precedes(end, id, self.listing.is_newest_first));
        let jobs = pages.iter().flat_map(|pages| archive::read_pages(pages).into_values());
        let wanted = jobs.filter(|detail| self.listing.includes(&detail.job) && !is_past_end(detail.job.id));
        Ok(wanted.map(|detail| (detail.job.id, self.form.of_archive(detail))).collect())
    }
}

fn precedes<T: Ord>(one: T, other: T, is_newest_first: bool) -> bool {
    if is_newest_first { one > other } else { one < other }
}
