//! The archive: finished jobs and audit events that have left memory, kept until NATS expires them.
//!
//! A page is one NATS message, and a bucket is the pages under one subject. Jobs are bucketed by id, and events by day.

mod records;
mod requests;
mod sweep;

use std::collections::BTreeMap;

use bytes::Bytes;
use neap_protocol::api::JobDetail;
use neap_protocol::codec;
use neap_scheduler::{AuditEvent, StoredRequest};
use neap_spec::ids::JobId;
use neap_spec::text::OsText;
use neap_spec::units::Time;
use records::{JobRecord, Record};
pub use requests::find_request;
use serde::{Deserialize, Serialize};
pub use sweep::sweep_forever;

use crate::checksum::{self, Checksum, Unreadable};

/// In format 1, requests have every default filled in, and all their variables.
const FORMAT: u32 = 2;
const JOBS_PER_BUCKET: u64 = 256;
/// A job with more tasks is split, so that it fits in a message beside the longest command.
const TASKS_PER_RECORD: usize = 128;
const STEPS_PER_RECORD: usize = 200;
const MAX_PAGE_BYTES: usize = 256 << 10;
/// Far above any bucket of jobs.
pub const FIRST_EVENT_BUCKET: u64 = 1 << 56;

type Environment = Option<Vec<(OsText, OsText)>>;

#[derive(Default, Serialize, Deserialize)]
struct Page {
    format: u32,
    #[serde(rename = "shelf")]
    bucket: u64,
    jobs: Vec<JobRecord>,
    #[serde(rename = "acts", default, skip_serializing_if = "Vec::is_empty")]
    events: Vec<AuditEvent>,
    /// Each request with the index of its entry in `environments`, which one user's jobs mostly share.
    #[serde(rename = "recipes", default, skip_serializing_if = "Vec::is_empty")]
    requests: Vec<(StoredRequest, usize)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    environments: Vec<Environment>,
    /// The key of the page in the stream of variables that has the full environments, until that page expires.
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

/// Returns the audit events on these pages. An event may appear more than once.
pub fn read_events(pages: &[Bytes]) -> impl Iterator<Item = AuditEvent> {
    pages.iter().flat_map(read).flat_map(|page| page.events)
}

/// Returns the jobs on these pages. A job may have been written more than once, and its last copy counts.
pub fn read_pages(pages: &[Bytes]) -> BTreeMap<JobId, JobDetail> {
    let mut jobs: BTreeMap<JobId, JobDetail> = BTreeMap::new();
    for record in pages.iter().flat_map(read).flat_map(|page| page.jobs).map(Record::into_view) {
        match jobs.get_mut(&record.job.id).filter(|_| record.command.is_none()) {
            Some(begun) => {
                begun.tasks.extend(record.tasks);
                begun.steps.extend(record.steps);
                begun.unsuccessful = record.unsuccessful.or(begun.unsuccessful.take());
            }
            None => drop(jobs.insert(record.job.id, record)),
        }
    }
    for detail in jobs.values_mut() {
        detail.job.nodes = detail.last_ranks().iter().map(|task| task.node.clone()).collect();
    }
    jobs
}

fn write_pages(mut jobs: Vec<JobDetail>) -> Vec<(u64, Bytes)> {
    jobs.sort_by_key(|detail| detail.job.id);
    let (mut pages, mut size) = (Vec::<Page>::new(), 0);
    for record in jobs.into_iter().flat_map(split_job) {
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

/// Splits a job into records that each fit in a message. Only the first has a command, which marks it as the first.
fn split_job(detail: JobDetail) -> Vec<JobRecord> {
    let mut first = JobRecord::from_view(detail);
    // An element's command and paths are stored once, with its array.
    if first.job.element.is_some() {
        (first.command, first.directory, first.output, first.error) = (Some(Vec::new()), None, None, None);
    }
    let (rest, job) = (first.tasks.split_off(first.tasks.len().min(TASKS_PER_RECORD)), first.job.clone());
    let continuation = |tasks: &[_], unsuccessful| {
        let (command, directory, output, error, history, sizes, steps) = Default::default();
        JobRecord {
            job: job.clone(),
            tasks: tasks.to_vec(),
            unsuccessful,
            command,
            directory,
            image: None,
            image_digest: None,
            efficiency: None,
            output,
            error,
            history,
            sizes,
            steps,
        }
    };
    // This list alone can fill most of a message.
    let unsuccessful = first.unsuccessful.take().map(|indices| continuation(&[], Some(indices)));
    let more_tasks = rest.chunks(TASKS_PER_RECORD).map(|tasks| continuation(tasks, None));
    let steps = std::mem::take(&mut first.steps);
    let steps =
        steps.chunks(STEPS_PER_RECORD).map(|steps| JobRecord { steps: steps.to_vec(), ..continuation(&[], None) });
    std::iter::once(first).chain(more_tasks).chain(steps).chain(unsuccessful).collect()
}
