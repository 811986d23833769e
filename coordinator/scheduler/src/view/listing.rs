//! Lists and counts of jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use neap_protocol::api::{JobDetail, JobFilter, JobView};
use neap_spec::ids::JobId;
use neap_spec::states::JobState;
use neap_spec::units::Time;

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
    pub ids: Option<IdRanges>,
    /// Leave out the jobs that finished before this time.
    pub since: Option<Time>,
    /// Words in lower case. Each must be in the job's name, user or bank.
    pub search: Vec<String>,
}

/// Ranges of ids that are in order and do not overlap.
#[derive(Clone, Debug)]
pub struct IdRanges(Arc<[RangeInclusive<JobId>]>);

impl IdRanges {
    pub fn new(mut ranges: Vec<RangeInclusive<JobId>>) -> Self {
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            if overlaps {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            overlaps
        });
        Self(ranges.into())
    }

    fn contains(&self, id: JobId) -> bool {
        self.0.get(self.0.partition_point(|range| *range.end() < id)).is_some_and(|range| range.contains(&id))
    }
}

impl Listing {
    fn shows_form(&self, is_array: bool, is_element: bool) -> bool {
        if self.is_folded { !is_element } else { !is_array }
    }

    fn finds(&self, user: &str, bank: &str, name: &str) -> bool {
        self.search.is_empty() || {
            let text = [user, bank, name].join(" ").to_lowercase();
            self.search.iter().all(|word| text.contains(word))
        }
    }

    /// The ids that come after the page before.
    fn rest(&self) -> (Bound<JobId>, Bound<JobId>) {
        let after = self.after.map_or(Unbounded, Excluded);
        if self.is_newest_first { (Unbounded, after) } else { (after, Unbounded) }
    }

    /// Whether a job from the archive belongs in the list.
    pub fn includes(&self, job: &JobView) -> bool {
        let finished = || job.finished_at.as_deref().and_then(Time::from_rfc3339);
        self.shows_form(job.array.is_some(), job.element.is_some())
            && self.rest().contains(&job.id)
            && self.ids.as_ref().is_none_or(|ids| ids.contains(job.id))
            && self.since.is_none_or(|since| finished() >= Some(since))
            && self.filter.matches(job)
            && self.finds(&job.user, &job.bank, &job.name)
    }
}

pub fn list_jobs<'a>(state: &'a State, listing: &'a Listing) -> impl Iterator<Item = JobView> {
    candidates(state, listing).map(|job| job_view(state, job.id)).filter(|job| listing.filter.matches(job))
}

/// The jobs that a listing names by id and that are not in memory, or `None` if it names none. In a listing
/// that goes upwards, it looks no further than `last`.
pub fn absent_jobs<'a>(
    state: &'a State,
    listing: &'a Listing,
    last: Option<JobId>,
) -> Option<impl Iterator<Item = JobId>> {
    let ids = listing.ids.as_ref()?.0.iter().flat_map(|range| range.start().0..=range.end().0).map(JobId);
    let ids = ids.take_while(move |&id| listing.is_newest_first || last.is_none_or(|last| id <= last));
    Some(ids.filter(|&id| listing.rest().contains(&id) && !state.has_job(id)))
}

/// The jobs of a listing. An array's state is not checked, since that takes its view.
pub(super) fn candidates<'a>(state: &'a State, listing: &'a Listing) -> impl Iterator<Item = &'a Job> {
    let range = listing.rest();
    let mut jobs: Box<dyn DoubleEndedIterator<Item = &Job>> = match (&listing.ids, listing.with_finished) {
        (Some(ids), with_finished) => {
            let named = ids.0.iter().flat_map(|ids| state.jobs().range(ids.clone())).map(|(_, job)| &**job);
            Box::new(named.filter(move |job| range.contains(&job.id) && (with_finished || !job.is_finished())))
        }
        (None, true) => Box::new(state.jobs().range(range).map(|(_, job)| &**job)),
        (None, false) => Box::new(state.index().unfinished.range(range).map(|id| &*state.jobs()[id])),
    };
    let is_wanted = move |job: &&Job| {
        listing.shows_form(job.elements.is_some(), job.spec.element.is_some())
            && listing.filter.array.is_none_or(|array| job.spec.element.is_some_and(|own| own.array == array))
            && listing.since.zip(job.finished_at).is_none_or(|(since, finished)| finished.wall >= since)
            && (listing.filter.id.is_empty() || listing.filter.id.contains(&job.id))
            && listing.filter.kind.is_none_or(|kind| kind == job.spec.work.kind())
            && listing.filter.admits(&job.association().user, &job.association().bank, &job.spec.name)
            && (listing.filter.state.is_empty()
                || job.elements.is_some()
                || listing.filter.state.contains(&state.job_state(job)))
            && listing.finds(&job.association().user, &job.association().bank, &job.spec.name)
    };
    let in_order = std::iter::from_fn(move || if listing.is_newest_first { jobs.next_back() } else { jobs.next() });
    in_order.filter(is_wanted)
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
    for (shown, is_held) in [(JobState::Held, true), (JobState::Queued, false)] {
        let sets = state.index().waiting.iter().flat_map(|each| state.accounts()[each].waiting(is_held));
        *counts.entry(shown).or_default() += sets.map(|jobs| jobs.len() as u64).sum::<u64>();
    }
    counts
}

/// How long the oldest queued job has waited.
pub fn longest_wait(state: &State) -> Duration {
    let classes = state.index().waiting.iter().flat_map(|each| state.accounts()[each].classes.values());
    // An expedited job is ahead of older ones.
    let firsts = classes.flat_map(|class| class.queued.subclasses()).flat_map(|positions| {
        positions.iter().take(positions.iter().take_while(|each| each.is_expedited()).count() + 1)
    });
    let since = firsts.map(|first| state.jobs()[&first.job].waiting_since());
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
    let owners: BTreeSet<_> = keys.iter().map(|&(association, _)| association).collect();
    let deferred = owners.into_iter().flat_map(|association| state.accounts()[association].deferred_jobs());
    let classes =
        keys.into_iter().filter_map(|(association, demand)| state.accounts()[association].classes.get(&demand));
    let halves = classes.flat_map(|class| [(&class.held, true), (&class.queued, false)]);
    let sets = halves.flat_map(|(jobs, is_held)| jobs.subclasses().map(move |positions| (positions, is_held)));
    sets.chain(deferred).flat_map(|(positions, is_held)| positions.iter().map(move |each| (each.job, is_held)))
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
