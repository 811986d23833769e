//! Lists of jobs: from memory, and for finished jobs from the archive too.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use axum::extract::{Query, State};
use axum::http::Uri;
use bytes::Bytes;
use neap_common::api::{JOB_HEADINGS, JobFilter, JobKind, JobState, JobView};
use neap_common::ids::JobId;
use neap_common::units::Time;
use neap_scheduler::Listing;
use schemars::JsonSchema;
use serde::Deserialize;

use super::body::{Raw, Text};
use super::error::ApiError;
use super::paging::{Paged, to_read};
use super::{Api, Shared};
use crate::archive;

const FIRST_PIECE: usize = 256;
const LATER_PIECES: usize = 4096;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListQuery {
    /// Finished jobs too. Asking for a finished `state` does the same.
    all: bool,
    /// Of finished jobs, only those that are not yet archived.
    recent: bool,
    /// Separated by commas, as are `bank`, `state` and `name`.
    user: Option<String>,
    bank: Option<String>,
    state: Option<String>,
    /// `*` stands for any text.
    name: Option<String>,
    kind: Option<JobKind>,
    /// Only this array's elements.
    array: Option<JobId>,
    /// Each array in place of its elements.
    fold: bool,
    newest_first: bool,
    limit: Option<NonZeroUsize>,
    /// The last id of the page before.
    after: Option<JobId>,
}

pub async fn list(State(api): Shared, Query(query): Query<ListQuery>, uri: Uri) -> Result<Paged<JobView>, ApiError> {
    let limit = query.limit;
    let jobs = find(&api, query, to_read(limit), |job| job).await?;
    Ok(Paged::new(jobs.into_iter().map(|(_, job)| job).collect(), limit, &uri, |job| job.id.to_string()))
}

pub async fn table(State(api): Shared, Query(query): Query<ListQuery>) -> Result<Raw<Text>, ApiError> {
    let (most, now) = (query.limit.map_or(usize::MAX, NonZeroUsize::get), Time::now());
    let mut text = JOB_HEADINGS.join("\t") + "\n";
    for (_, line) in find(&api, query, most, move |job| job.table_line(now)).await?.into_iter().take(most) {
        text.extend([&line, "\n"]);
    }
    Ok(Raw::new(text))
}

/// At least the first `most`, if there are as many, each in the form that `show` gives it.
async fn find<T: Send + 'static>(
    api: &Api,
    query: ListQuery,
    most: usize,
    show: impl Fn(JobView) -> T + Copy + Send + 'static,
) -> Result<Vec<(JobId, T)>, ApiError> {
    let split = |list: Option<String>| list.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect();
    let [user, bank, state, name]: [Vec<String>; 4] = [query.user, query.bank, query.state, query.name].map(split);
    let state: Vec<JobState> =
        state.iter().map(|word| word.parse()).collect::<Result<_, _>>().map_err(ApiError::invalid)?;
    let listing = Listing {
        with_finished: query.all || query.recent || state.iter().any(|state| state.is_finished()),
        filter: JobFilter { user, bank, state, name, kind: query.kind, array: query.array },
        is_folded: query.fold && query.array.is_none(),
        is_newest_first: query.newest_first,
        after: query.after,
    };
    listing.filter.check().map_err(ApiError::invalid)?;
    let (jobs, last) = in_memory(api, listing.clone(), most, show).await?;
    if !listing.with_finished || query.recent {
        return Ok(jobs);
    }
    // Read second, so that a job which leaves memory meanwhile is in both, not in neither.
    let old = archived(api, &listing, most, last).await?.into_iter().map(|(id, job)| (id, show(job)));
    let all = old.chain(jobs).collect::<BTreeMap<_, _>>().into_iter();
    Ok(if listing.is_newest_first { all.rev().collect() } else { all.collect() })
}

/// With the last id that was given out. The engine stands still for each piece, so long listings take turns.
async fn in_memory<T: Send + 'static>(
    api: &Api,
    mut listing: Listing,
    most: usize,
    show: impl Fn(JobView) -> T + Copy + Send + 'static,
) -> Result<(Vec<(JobId, T)>, JobId), ApiError> {
    let (mut jobs, mut turn) = (Vec::new(), None);
    loop {
        let (asked, size) =
            (listing.clone(), (most - jobs.len()).min(if turn.is_some() { LATER_PIECES } else { FIRST_PIECE }));
        let read = api.engine.read(move |stored| {
            let state = stored.scheduler.state();
            Ok((
                state.list_jobs(&asked).take(size).map(|job| (job.id, show(job))).collect::<Vec<_>>(),
                state.last_job(),
            ))
        });
        let (piece, last) = read.await?;
        let is_last = piece.len() < size;
        jobs.extend(piece);
        if is_last || jobs.len() == most {
            return Ok((jobs, last));
        }
        listing.after = jobs.last().map(|&(id, _)| id);
        if turn.is_none() {
            turn = Some(api.long_readers.acquire().await);
        }
    }
}

/// At least the first `most`, if there are as many.
async fn archived(
    api: &Api,
    listing: &Listing,
    most: usize,
    last: JobId,
) -> Result<BTreeMap<JobId, JobView>, ApiError> {
    let _turn = api.long_readers.acquire().await;
    let wanted = |pages: Vec<Bytes>| {
        let jobs = archive::read_pages(&pages).into_iter().map(|(id, detail)| (id, detail.job));
        jobs.filter(|(_, job)| listing.includes(job))
    };
    if most == usize::MAX {
        return Ok(wanted(api.nats.all_pages().await?).collect());
    }
    let (mut found, end) = (BTreeMap::new(), archive::shelf_of(last));
    let start = listing.after.map(|after| archive::shelf_of(after).min(end));
    let mut shelves = if listing.is_newest_first { 0..=start.unwrap_or(end) } else { start.unwrap_or(0)..=end };
    while found.len() < most
        && let Some(shelf) = if listing.is_newest_first { shelves.next_back() } else { shelves.next() }
    {
        found.extend(wanted(api.nats.pages_on(shelf).await?));
    }
    Ok(found)
}
