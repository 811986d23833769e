//! Lists and counts of jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use neap_protocol::api::{JobDetail, JobFilter, JobView};
use neap_spec::ids::JobId;
use neap_spec::states::JobState;

use super::jobs::{job_detail, job_view};
use crate::state::{Event, Job, Phase, State};

/// The most finished jobs that stay in memory, even within the retention time.
const MAX_FINISHED_JOBS: usize = 2000;

/// Which jobs to list, and in what order.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub filter: JobFilter,
    pub with_finished: bool,
    /// Whether to list each array in place of its elements.
    pub is_folded: bool,
    pub is_newest_first: bool,
    /// The last job of the page before.
    pub after: Option<JobId>,
}

impl Listing {
    fn shows_form(&self, is_array: bool, is_element: bool) -> bool {
        if self.is_folded { !is_element } else { !is_array }
    }

    /// Whether a job from the archive belongs in the list.
    pub fn includes(&self, job: &JobView) -> bool {
        let is_later = |after| if self.is_newest_first { job.id < after } else { job.id > after };
        self.shows_form(job.array.is_some(), job.element.is_some())
            && self.after.is_none_or(is_later)
            && self.filter.matches(job)
    }
}

pub fn list_jobs<'a>(state: &'a State, listing: &'a Listing) -> impl Iterator<Item = JobView> {
    let after = listing.after.map_or(Unbounded, Excluded);
    let range = if listing.is_newest_first { (Unbounded, after) } else { (after, Unbounded) };
    let mut jobs: Box<dyn DoubleEndedIterator<Item = &Job>> = match listing.with_finished {
        true => Box::new(state.jobs().range(range).map(|(_, job)| &**job)),
        false => Box::new(state.index().unfinished.range(range).map(|id| &*state.jobs()[id])),
    };
    let is_wanted = move |job: &&Job| {
        listing.shows_form(job.elements.is_some(), job.spec.element.is_some())
            && listing.filter.array.is_none_or(|array| job.spec.element.is_some_and(|own| own.array == array))
            && listing.filter.kind.is_none_or(|kind| kind == job.spec.work.kind())
            && listing.filter.admits(&job.association().user, &job.association().bank, &job.spec.name)
            && (listing.filter.state.is_empty()
                || job.elements.is_some()
                || listing.filter.state.contains(&state.job_state(job)))
    };
    let in_order = std::iter::from_fn(move || if listing.is_newest_first { jobs.next_back() } else { jobs.next() });
    in_order.filter(is_wanted).map(|job| job_view(state, job.id)).filter(|job| listing.filter.matches(job))
}

/// All jobs, with arrays' elements in place of the arrays.
pub fn job_views(state: &State, with_finished: bool) -> Vec<JobView> {
    list_jobs(state, &Listing { with_finished, ..Listing::default() }).collect()
}

/// The number of jobs in each unfinished state, including states with none.
pub fn count_jobs(state: &State) -> BTreeMap<JobState, u64> {
    let mut counts: BTreeMap<_, _> =
        JobState::ALL.into_iter().filter(|state| !state.is_finished()).map(|state| (state, 0)).collect();
    let jobs = state.index().unfinished.iter().map(|id| &state.jobs()[id]);
    for job in jobs.filter(|job| !matches!(job.phase, Phase::Array | Phase::Waiting)) {
        *counts.entry(state.job_state(job)).or_default() += 1;
    }
    for class in state.index().waiting.iter().flat_map(|each| state.accounts()[each].classes.values()) {
        for (state, positions) in [(JobState::Held, &class.held), (JobState::Queued, &class.queued)] {
            *counts.entry(state).or_default() += positions.count();
        }
    }
    counts
}

/// How long the oldest queued job has waited.
pub fn longest_wait(state: &State) -> Duration {
    let classes = state.index().waiting.iter().flat_map(|each| state.accounts()[each].classes.values());
    let since = classes.filter_map(|class| class.queued.first()).map(|first| state.jobs()[&first.job].waiting_since());
    since.min().map_or(Duration::ZERO, |since| state.now().since(since))
}

/// The jobs that these events may have held or released, and whether each is held now. Such events mark no job as
/// changed.
pub fn jobs_held_or_released_by(state: &State, events: &[Event]) -> impl Iterator<Item = (JobId, bool)> {
    let jobs = events.iter().filter_map(|event| match event {
        Event::Held { like } | Event::HeldBehind { from: like } | Event::Released { like, .. } => {
            state.jobs().get(like)
        }
        _ => None,
    });
    let keys: BTreeSet<_> = jobs.map(|job| (job.association(), job.demand())).collect();
    let classes =
        keys.into_iter().filter_map(|(association, demand)| state.accounts()[association].classes.get(&demand));
    let halves = classes.flat_map(|class| [(&class.held, true), (&class.queued, false)]);
    halves
        .flat_map(|(positions, is_held)| positions.subclasses().flatten().map(move |position| (position.job, is_held)))
}

/// The job to report a change under: the array for an element that has yet to start, and otherwise the job itself.
pub fn representative(state: &State, id: JobId) -> Option<JobId> {
    let job = state.jobs().get(&id)?;
    let is_unstarted = job.attempt == 0 && matches!(job.phase, Phase::Gated | Phase::Waiting);
    Some(job.spec.element.filter(|_| is_unstarted).map_or(id, |element| element.array))
}

/// The finished jobs that are due to leave memory, oldest first.
pub fn jobs_to_retire(state: &State, retention: Duration) -> impl Iterator<Item = JobDetail> {
    let too_many = state.index().finished.len().saturating_sub(MAX_FINISHED_JOBS);
    let finished = state.index().finished.iter().enumerate();
    let due = finished.take_while(move |&(older, &(at, _))| older < too_many || at + retention <= state.now());
    due.map(|(_, &(_, job))| job_detail(state, job))
}
