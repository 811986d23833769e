//! Moves finished jobs and audit events from memory to the archive.

use std::convert::Infallible;
use std::time::Duration;

use neap_scheduler::{AuditEvent, view};
use neap_spec::ids::JobId;

use super::requests::store_requests;
use super::{FORMAT, Page, bucket_of_events, write_pages};
use crate::checksum;
use crate::engine::Handle;
use crate::platform::Platform;

const JOBS_PER_SWEEP: usize = 512;
const EVENTS_PER_PAGE: usize = 256;

/// Runs beside the engine's loop, so that a failing archive never delays a decision.
pub async fn sweep_forever(platform: impl Platform, engine: Handle, after: Duration) -> Infallible {
    loop {
        let has_more_events = sweep_events(&platform, &engine, after).await == Some(EVENTS_PER_PAGE);
        if sweep_jobs(&platform, &engine, after).await != Some(JOBS_PER_SWEEP) && !has_more_events {
            tokio::time::sleep((after / 4).clamp(Duration::from_millis(250), Duration::from_secs(10))).await;
        }
    }
}

async fn sweep_jobs(platform: &impl Platform, engine: &Handle, after: Duration) -> Option<usize> {
    let due = engine.read_state(move |state| {
        // Wait until the oldest job is overdue, which gives fewer and fuller pages.
        let is_overdue = view::jobs_to_retire(state, after + after / 4).next().is_some();
        let due: Vec<_> =
            view::jobs_to_retire(state, after).take(if is_overdue { JOBS_PER_SWEEP } else { 0 }).collect();
        let submissions = due.iter().filter(|detail| detail.job.element.is_none());
        Ok((submissions.map(|detail| neap_scheduler::stored_request(state, detail.job.id)).collect(), due))
    });
    let (requests, due) = due.await.ok().filter(|(_, due)| !due.is_empty())?;
    let copies: Vec<(JobId, u64)> = due.iter().map(|detail| (detail.job.id, detail.job.revision)).collect();
    let store = async {
        for (bucket, page) in write_pages(due) {
            platform.append_page(bucket, page).await?;
        }
        store_requests(platform, requests).await
    };
    let stored = store.await;
    stored.inspect_err(|error| tracing::warn!("cannot archive finished jobs ({error}); they stay in memory")).ok()?;
    let count = copies.len();
    let retire = move |scheduler: &mut neap_scheduler::Scheduler, _: &_| {
        // A job that has been queued again meanwhile is archived once more.
        let unchanged = copies.into_iter().filter(|&(job, revision)| scheduler.state().revision(job) == Some(revision));
        scheduler.retire(unchanged.map(|(job, _)| job).collect());
        Ok(())
    };
    engine.change(retire, move |_, ()| Ok(count)).await.ok()
}

/// Archives one page of audit events, once it is full or its oldest event is older than `after`.
async fn sweep_events(platform: &impl Platform, engine: &Handle, after: Duration) -> Option<usize> {
    let due = engine.read_state(move |state| {
        let unarchived = &state.access().audit_events;
        let is_due =
            |oldest: &&AuditEvent| unarchived.len() >= EVENTS_PER_PAGE || oldest.at + after <= state.wall_time();
        Ok(unarchived.front().filter(is_due).map(|oldest| {
            let bucket = bucket_of_events(oldest.at);
            let events =
                unarchived.iter().take(EVENTS_PER_PAGE).take_while(|event| bucket_of_events(event.at) == bucket);
            Page { format: FORMAT, bucket, events: events.cloned().collect(), ..Page::default() }
        }))
    });
    let page = due.await.ok()??;
    let (count, last) = (page.events.len(), page.events.last()?.number);
    let stored = platform.append_page(page.bucket, checksum::encode(&page)).await;
    stored.inspect_err(|error| tracing::warn!("cannot archive events ({error}); they stay in memory")).ok()?;
    let retire = move |scheduler: &mut neap_scheduler::Scheduler, _: &_| {
        scheduler.retire_audit_events(last);
        Ok(())
    };
    engine.change(retire, move |_, ()| Ok(count)).await.ok()
}
