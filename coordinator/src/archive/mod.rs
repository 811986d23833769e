//! Finished jobs, and the record of who did what, once they have left memory. They are kept in pages until NATS
//! expires them: jobs on shelves by their ids, and acts by their days.

mod recipes;
mod sweep;

use std::collections::BTreeMap;

use bytes::Bytes;
use neap_protocol::api::JobDetail;
use neap_protocol::codec;
use neap_scheduler::{Act, Recipe};
use neap_spec::ids::JobId;
use neap_spec::text::OsText;
use neap_spec::units::Time;
pub use recipes::find_recipe;
use serde::{Deserialize, Serialize};
pub use sweep::sweep_forever;

use crate::checksum::{self, Checksum, Unreadable};

/// In format 1, recipes have every default filled in, and all their variables.
const FORMAT: u32 = 2;
const JOBS_PER_BUCKET: u64 = 256;
/// A job with more is split, so that it fits in a message beside the longest command.
const TASKS_PER_RECORD: usize = 128;
const MAX_PAGE_BYTES: usize = 256 << 10;
/// Far above any shelf of jobs.
pub const FIRST_EVENT_BUCKET: u64 = 1 << 56;

type Environment = Option<Vec<(OsText, OsText)>>;

#[derive(Default, Serialize, Deserialize)]
struct Page {
    format: u32,
    #[serde(rename = "shelf")]
    bucket: u64,
    jobs: Vec<JobDetail>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    acts: Vec<Act>,
    /// Each with its place in `environments`, which one user's jobs mostly share.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    recipes: Vec<(Recipe, usize)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    environments: Vec<Environment>,
    /// The key of the page in the stream of variables that has them whole, for as long as that is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    variables: Option<String>,
    checksum: Checksum,
}

pub fn bucket_of(job: JobId) -> u64 {
    job.0 / JOBS_PER_BUCKET
}

pub fn bucket_of_events(at: Time) -> u64 {
    FIRST_EVENT_BUCKET + at.0 / 86_400_000
}

pub fn bucket_of_page(page: &[u8]) -> Result<u64, Unreadable> {
    checksum::decode::<Page>(page, 1..=FORMAT).map(|page| page.bucket)
}

fn read(page: &Bytes) -> Result<Page, Unreadable> {
    checksum::decode(page, 1..=FORMAT)
        .inspect_err(|problem| tracing::warn!("passed over a page of the archive: {problem}"))
}

/// An act may be on several pages.
pub fn read_events(pages: &[Bytes]) -> impl Iterator<Item = Act> {
    pages.iter().flat_map(read).flat_map(|page| page.acts)
}

/// A job is shelved before it is retired, so it may be on several pages. The last is right.
pub fn read_pages(pages: &[Bytes]) -> BTreeMap<JobId, JobDetail> {
    let mut jobs: BTreeMap<JobId, JobDetail> = BTreeMap::new();
    for record in pages.iter().flat_map(read).flat_map(|page| page.jobs) {
        match jobs.get_mut(&record.job.id).filter(|_| record.command.is_none()) {
            Some(begun) => {
                begun.tasks.extend(record.tasks);
                begun.unsuccessful = record.unsuccessful.or(begun.unsuccessful.take());
            }
            None => drop(jobs.insert(record.job.id, record)),
        }
    }
    jobs
}

fn write_pages(mut jobs: Vec<JobDetail>) -> Vec<(u64, Bytes)> {
    jobs.sort_by_key(|detail| detail.job.id);
    let (mut pages, mut size) = (Vec::<Page>::new(), 0);
    for record in jobs.into_iter().flat_map(records) {
        let (bucket, length) = (bucket_of(record.job.id), codec::encode(&record).len());
        size += length;
        match pages.last_mut().filter(|page| page.bucket == bucket && size <= MAX_PAGE_BYTES) {
            Some(page) => page.jobs.push(record),
            None => {
                pages.push(Page { format: FORMAT, bucket, jobs: vec![record], ..Page::default() });
                size = length;
            }
        }
    }
    pages.iter().map(|page| (page.bucket, checksum::encode(page))).collect()
}

/// Only the first has the command. An element's is empty, since its array has it.
fn records(mut first: JobDetail) -> Vec<JobDetail> {
    if first.job.element.is_some() {
        (first.command, first.directory, first.output) = (Some(Vec::new()), None, None);
    }
    let rest = first.tasks.split_off(first.tasks.len().min(TASKS_PER_RECORD));
    let job = first.job.clone();
    let more = |tasks: &[_]| JobDetail { tasks: tasks.to_vec(), ..job.clone().into() };
    // It can be most of a message by itself.
    let unsuccessful = first.unsuccessful.take().map(|indices| JobDetail { unsuccessful: Some(indices), ..more(&[]) });
    std::iter::once(first).chain(rest.chunks(TASKS_PER_RECORD).map(more)).chain(unsuccessful).collect()
}
