//! Finished jobs that have left memory. They are kept in pages, on shelves by their ids, until NATS expires them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use neap_common::api::JobDetail;
use neap_common::codec;
use neap_common::ids::JobId;
use serde::{Deserialize, Serialize};

use crate::engine::Handle;
use crate::platform::Platform;
use crate::sealed::{Checksum, Unreadable, seal, unseal};

const FORMAT: u32 = 1;
const JOBS_PER_SHELF: u64 = 256;
const JOBS_PER_SWEEP: usize = 512;
/// A job with more is split, so that it fits in a message beside the longest command.
const TASKS_PER_RECORD: usize = 128;
const FULL_PAGE: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Page {
    format: u32,
    shelf: u64,
    jobs: Vec<JobDetail>,
    checksum: Checksum,
}

pub fn shelf_of(job: JobId) -> u64 {
    job.0 / JOBS_PER_SHELF
}

pub fn shelf_of_page(page: &[u8]) -> Result<u64, Unreadable> {
    unseal::<Page>(page, FORMAT).map(|page| page.shelf)
}

/// A job is shelved before it is retired, so it may be on several pages. The last is right.
pub fn read_pages(pages: &[Bytes]) -> BTreeMap<JobId, JobDetail> {
    let read = |page: &Bytes| {
        unseal::<Page>(page, FORMAT)
            .inspect_err(|problem| tracing::warn!("passed over a page of the archive: {problem}"))
    };
    let mut jobs: BTreeMap<JobId, JobDetail> = BTreeMap::new();
    for record in pages.iter().flat_map(read).flat_map(|page| page.jobs) {
        match jobs.get_mut(&record.job.id).filter(|_| record.command.is_none()) {
            Some(begun) => begun.tasks.extend(record.tasks),
            None => drop(jobs.insert(record.job.id, record)),
        }
    }
    jobs
}

fn write_pages(mut jobs: Vec<JobDetail>) -> Vec<(u64, Bytes)> {
    jobs.sort_by_key(|detail| detail.job.id);
    let (mut pages, mut size) = (Vec::<Page>::new(), 0);
    for record in jobs.into_iter().flat_map(records) {
        let (shelf, length) = (shelf_of(record.job.id), codec::encode(&record).len());
        size += length;
        match pages.last_mut().filter(|page| page.shelf == shelf && size <= FULL_PAGE) {
            Some(page) => page.jobs.push(record),
            None => {
                pages.push(Page { format: FORMAT, shelf, jobs: vec![record], checksum: Checksum::default() });
                size = length;
            }
        }
    }
    pages.iter().map(|page| (page.shelf, seal(page))).collect()
}

/// Only the first has the command.
fn records(mut first: JobDetail) -> Vec<JobDetail> {
    let rest = first.tasks.split_off(first.tasks.len().min(TASKS_PER_RECORD));
    let job = first.job.clone();
    let more = |tasks: &[_]| JobDetail {
        job: job.clone(),
        command: None,
        directory: None,
        trial_command: None,
        tasks: tasks.to_vec(),
    };
    std::iter::once(first).chain(rest.chunks(TASKS_PER_RECORD).map(more)).collect()
}

/// It runs beside the engine's loop, so that trouble with the archive holds up no decision.
pub async fn keep_sweeping(platform: impl Platform, engine: Handle, after: Duration) -> Infallible {
    loop {
        if sweep(&platform, &engine, after).await != Some(JOBS_PER_SWEEP) {
            tokio::time::sleep((after / 4).clamp(Duration::from_millis(250), Duration::from_secs(10))).await;
        }
    }
}

async fn sweep(platform: &impl Platform, engine: &Handle, after: Duration) -> Option<usize> {
    let due = engine.read(move |stored| {
        let state = stored.scheduler.state();
        // Waiting until the oldest is overdue makes for fewer and fuller pages.
        let is_worth_it = state.jobs_to_retire(after + after / 4).next().is_some();
        Ok(state.jobs_to_retire(after).take(if is_worth_it { JOBS_PER_SWEEP } else { 0 }).collect())
    });
    let due: Vec<JobDetail> = due.await.ok().filter(|due: &Vec<_>| !due.is_empty())?;
    let ids: Vec<JobId> = due.iter().map(|detail| detail.job.id).collect();
    for (shelf, page) in write_pages(due) {
        let shelved = platform.shelve(shelf, page).await;
        shelved
            .inspect_err(|trouble| tracing::warn!("cannot archive finished jobs ({trouble}); they stay in memory"))
            .ok()?;
    }
    let count = ids.len();
    let retire = move |scheduler: &mut neap_scheduler::Scheduler, _: &_| {
        scheduler.retire(ids);
        Ok(())
    };
    engine.change(retire, move |_, ()| Ok(count)).await.ok()
}
