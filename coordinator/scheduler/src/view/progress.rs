//! How far an array has come, and what has happened to a job.

use neap_protocol::api::{ArrayView, HistoryEntry, JobView};
use neap_spec::states::Milestone;

use crate::state::Job;

pub fn array_view(job: &Job) -> Option<ArrayView> {
    let (array, elements) = job.spec.array.as_ref().zip(job.elements.as_ref())?;
    let live = &elements.live;
    Some(ArrayView {
        indices: array.to_string(),
        size: array.indices.count(),
        waiting: (live.awaiting.len() + live.gated.len() + live.waiting.len()) as u32,
        running: live.placed.len() as u32,
        paused: live.paused.len() as u32,
        succeeded: elements.succeeded,
        failed: elements.failed,
        cancelled: elements.unsuccessful.len() as u32 - elements.failed,
    })
}

pub fn history(job: &Job, view: &JobView) -> Vec<HistoryEntry> {
    let submitted = (job.submitted_at.wall, Milestone::Submitted, None);
    let ended = job.final_milestone().map(|(at, milestone)| (at, milestone, view.message.clone()));
    let all = [submitted].into_iter().chain(job.timeline.milestones.iter().cloned()).chain(ended);
    all.map(|(at, event, detail)| HistoryEntry { at: at.rfc3339(), event, detail }).collect()
}
