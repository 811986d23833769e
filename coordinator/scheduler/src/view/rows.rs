//! Jobs as rows. What depends only on a job's request is worked out once for all the jobs that share it.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use neap_protocol::api::{EndView, Hold, JobRow, REQUESTS_COMPARED, RequestView, RunView, SharedRequest};
use neap_spec::ids::JobId;
use neap_spec::job::{JobSpec, Terms};
use neap_spec::states::JobState;

use super::ending::{Ending, ending, latest_tasks, nodes_of};
use super::jobs::{hold_reasons, why_never};
use super::listing::{Listing, candidates};
use crate::priority::{self, FairShares};
use crate::state::{Job, Phase, State};

/// The first job that was seen with some request.
struct Kind<'a> {
    job: &'a Job,
    shared: Arc<SharedRequest>,
    /// These two are for the jobs that have joined the queue.
    holds: OnceCell<Vec<Hold>>,
    lacks_nodes: OnceCell<bool>,
}

/// Returns the first `most` jobs of a listing that does not fold arrays.
pub fn job_rows(
    state: &State,
    fair_shares: &FairShares,
    listing: &Listing,
    most: usize,
) -> Vec<(Arc<SharedRequest>, JobRow)> {
    let (shares, first) = (fair_shares.current(state), OnceCell::new());
    let mut kinds: Vec<Kind> = Vec::new();
    let mut rows = Vec::with_capacity(if listing.ids.is_some() { 0 } else { most.min(state.jobs().len()) });
    for job in candidates(state, listing).take(most) {
        let at = kinds.iter().rev().take(REQUESTS_COMPARED).position(|kind| is_alike(state, kind.job, job));
        if at.is_none() {
            let shared = shared_request(state, job).into();
            kinds.push(Kind { job, shared, holds: OnceCell::new(), lacks_nodes: OnceCell::new() });
        }
        let kind = &kinds[kinds.len() - 1 - at.unwrap_or(0)];
        let mut row = plain_row(state, job);
        if matches!(job.phase, Phase::Waiting | Phase::Gated) {
            // A job gains no age at its gate.
            let time = if job.phase == Phase::Gated { job.waiting_since() } else { state.now() };
            row.priority = priority::priority_terms(state, time, job, &shares).total() as i64;
        }
        if job.phase == Phase::Waiting {
            row.lacks_nodes = *kind.lacks_nodes.get_or_init(|| why_never(state, job).is_some());
        }
        match (row.state, &job.phase) {
            (JobState::Held, Phase::Waiting) => row.holds = kind.holds.get_or_init(|| hold_reasons(state, job)).clone(),
            (JobState::Held, _) => row.holds = hold_reasons(state, job),
            (JobState::Queued, _) => {
                let first = *first.get_or_init(|| first_in_queue(state, &shares));
                row.is_next = first == Some(job.id) || state.has_reservation(job.id);
            }
            _ => {}
        }
        rows.push((kind.shared.clone(), row));
    }
    rows
}

fn plain_row(state: &State, job: &Job) -> JobRow {
    let mut row = JobRow::new(job.id, job.spec.name.to_string(), state.job_state(job), job.submitted_at.wall);
    (row.element, row.attempt) = (job.spec.element, job.attempt);
    if !job.is_finished() {
        let of_array = job.spec.element.iter().flat_map(|element| &state.jobs()[&element.array].gate.awaits);
        row.awaits = of_array.chain(&job.gate.awaits).copied().collect();
    }
    let tasks = latest_tasks(state, job);
    if !tasks.is_empty() || job.attempt > 0 && (job.is_finished() || job.phase == Phase::Started) {
        row.run = Some(Box::new(RunView {
            started_ms: job.started_at.map(|moment| moment.wall.0),
            nodes: nodes_of(state, &tasks),
            gpus: tasks.iter().map(|task| u64::from(task.resources.slots().count())).sum(),
            cores: tasks.iter().map(|task| task.size().cores).sum(),
            memory_bytes: tasks.iter().map(|task| task.size().memory).sum(),
        }));
    }
    row.end = job.finished_at.map(|moment| {
        let Ending { reason, exit_code, exit_signal, cancelled_by } = ending(job, &tasks);
        Box::new(EndView { finished_ms: moment.wall.0, reason, exit_code, exit_signal, cancelled_by })
    });
    row
}

fn shared_request(state: &State, job: &Job) -> SharedRequest {
    let origin = &state.array_or_self(job).spec;
    SharedRequest {
        user: job.association().user.to_string(),
        bank: job.association().bank.to_string(),
        kind: job.spec.work.kind(),
        request: RequestView { after: Vec::new(), ..RequestView::new(&job.spec, origin) },
        array_limit: origin.array.as_ref().and_then(|array| array.at_once),
    }
}

/// Whether [`shared_request`] is the same for two jobs.
fn is_alike(state: &State, one: &Job, other: &Job) -> bool {
    // Every field is named, so that the compiler asks about a new one.
    let JobSpec { association, element, terms, name: _, program: _ } = &one.spec;
    let Terms {
        shape,
        work,
        grace,
        lease,
        queue,
        nice,
        retries,
        timing,
        sizing,
        comment: _,
        notify: _,
        serving: _,
        after: _,
        array: _,
        defaults: _,
    } = &**terms;
    let spec = &other.spec;
    let has_like_origin = || {
        let [one, other] = [one, other].map(|job| &state.array_or_self(job).spec);
        (&one.comment, &one.notify, &one.program.warning, one.program.options.run_on)
            == (&other.comment, &other.notify, &other.program.warning, other.program.options.run_on)
    };
    (association, work, shape, queue) == (&spec.association, &spec.work, &spec.shape, &spec.queue)
        && (grace, lease, nice, retries) == (&spec.grace, &spec.lease, &spec.nice, &spec.retries)
        && (timing, sizing) == (&spec.timing, &spec.sizing)
        && element.map(|each| each.array) == spec.element.map(|each| each.array)
        && (element.is_some() || has_like_origin())
}

/// The queued job that a round tries first.
fn first_in_queue(state: &State, shares: &FairShares) -> Option<JobId> {
    let classes = state.index().waiting.iter().flat_map(|owner| state.accounts()[owner].classes.values());
    let heads = classes.flat_map(|class| class.queued.subclasses()).filter_map(BTreeSet::first);
    let jobs = heads.map(|position| &state.jobs()[&position.job]);
    jobs.max_by_key(|job| (std::cmp::Reverse(job.tier()), priority::rank(state, job, shares))).map(|job| job.id)
}
