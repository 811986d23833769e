//! Lists of jobs: from memory, and for finished jobs from the archive too.

mod forms;
mod ids;
mod scan;

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Query, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use forms::{Form, Rows, Views};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use neap_protocol::api::{JOB_HEADINGS, JobBatch, JobFilter, JobView};
use neap_scheduler::Listing;
use neap_spec::ids::JobId;
use neap_spec::job::JobKind;
use neap_spec::states::JobState;
use neap_spec::units::Time;
use scan::Scan;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Caller;
use super::body::{Json, Streamed, Text};
use super::cluster::parse_time;
use super::error::ApiError;
use super::openapi::{Operation, Output};
use super::paging::{Paged, to_read};
use super::{Api, Shared};

/// Every word is compared with every job.
const MAX_SEARCH_WORDS: usize = 16;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListQuery {
    /// Include finished jobs. A finished `state` implies this.
    all: bool,
    /// Include finished jobs, but only those that are not yet archived.
    recent: bool,
    /// Only these jobs, like `4,7,9_3`. An array stands for its elements too.
    id: Option<String>,
    /// Include finished jobs, but only those that finished at this RFC 3339 time or later.
    since: Option<String>,
    /// Users, separated by commas. `bank`, `state` and `name` take lists in the same way.
    user: Option<String>,
    bank: Option<String>,
    state: Option<String>,
    /// Job names, where `*` matches any text.
    name: Option<String>,
    /// Up to 16 words, separated by spaces. Each must be in the job's name, user or bank, in any letter case.
    search: Option<String>,
    kind: Option<JobKind>,
    /// Only this array's elements.
    array: Option<JobId>,
    /// List each array as one job, instead of its elements.
    fold: bool,
    newest_first: bool,
    limit: Option<NonZeroUsize>,
    /// The last id on the previous page.
    after: Option<JobId>,
    /// For rows only: add each job's command, paths and steps.
    particulars: bool,
}

pub enum Jobs {
    Page(Paged<JobView>),
    All(Streamed<Json>),
}

impl IntoResponse for Jobs {
    fn into_response(self) -> Response {
        match self {
            Self::Page(page) => page.into_response(),
            Self::All(all) => all.into_response(),
        }
    }
}

impl Output for Jobs {
    fn describe(operation: &mut Operation) {
        Paged::<JobView>::describe(operation);
    }
}

pub async fn list(State(api): Shared, Query(query): Query<ListQuery>, uri: Uri) -> Result<Jobs, ApiError> {
    let limit = query.limit;
    let scan = scan(api, query, to_read(limit), Views(|job: JobView| job)).await?;
    if limit.is_some() {
        return Ok(Jobs::Page(Paged::new(scan.whole().await?, limit, &uri, |job| job.id.to_string())));
    }
    let write = |job: &JobView, json: &mut Vec<u8>| serde_json::to_writer(json, job).expect("a job is JSON");
    Ok(Jobs::All(json_array(scan.pieces(), write).await?))
}

pub struct Batches(Streamed<Json>);

impl IntoResponse for Batches {
    fn into_response(self) -> Response {
        self.0.into_response()
    }
}

impl Output for Batches {
    fn describe(operation: &mut Operation) {
        operation.gives_json::<Vec<JobBatch>>("200");
    }
}

pub async fn rows(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Query(query): Query<ListQuery>,
) -> Result<Batches, ApiError> {
    if query.fold {
        return Err(ApiError::invalid("an array has no row, only its elements do; leave out `fold`"));
    }
    let most = query.limit.map_or(usize::MAX, NonZeroUsize::get);
    let form = Rows { particulars_for: query.particulars.then_some(caller) };
    let pieces = scan(api, query, most, form).await?.pieces();
    let batches = pieces.map_ok(|rows| (!rows.is_empty()).then(|| JobBatch::from_iter(rows)));
    Ok(Batches(json_array(batches, JobBatch::write_json).await?))
}

async fn json_array<T: 'static, Items: IntoIterator<Item = T>>(
    pieces: impl Stream<Item = Result<Items, ApiError>> + Send + 'static,
    write: fn(&T, &mut Vec<u8>),
) -> Result<Streamed<Json>, ApiError> {
    let mut separator = "";
    let items = pieces.map_ok(move |jobs| {
        let mut json = Vec::new();
        for job in jobs {
            json.extend(std::mem::replace(&mut separator, ",").bytes());
            write(&job, &mut json);
        }
        Bytes::from(json)
    });
    let [open, close] = ["[", "]"].map(|bracket| stream::iter([Ok(bracket.into())]));
    Streamed::new(open.chain(items).chain(close)).await
}

pub async fn table(State(api): Shared, Query(query): Query<ListQuery>) -> Result<Streamed<Text>, ApiError> {
    let (most, now) = (query.limit.map_or(usize::MAX, NonZeroUsize::get), Time::now());
    let lines = scan(api, query, most, Views(move |job: JobView| job.table_line(now) + "\n")).await?.pieces();
    let headings = stream::iter([Ok(JOB_HEADINGS.join("\t") + "\n")]);
    Streamed::new(headings.chain(lines.map_ok(|lines| lines.concat())).map_ok(Bytes::from)).await
}

/// Starts a scan of at most `most` matching jobs.
async fn scan<F: Form>(api: Arc<Api>, query: ListQuery, most: usize, form: F) -> Result<Scan<F>, ApiError> {
    let split = |list: Option<String>| list.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect();
    let [user, bank, state, name]: [Vec<String>; 4] = [query.user, query.bank, query.state, query.name].map(split);
    let state: Vec<JobState> =
        state.iter().map(|word| word.parse()).collect::<Result<_, _>>().map_err(ApiError::invalid)?;
    // The archive keeps whole seconds.
    let since = parse_time("since", query.since)?.map(|since| Time(since.0 / 1000 * 1000));
    let search: Vec<_> = query.search.iter().flat_map(|text| text.split_whitespace()).map(str::to_lowercase).collect();
    if search.len() > MAX_SEARCH_WORDS {
        return Err(ApiError::invalid(format!("a search may have {MAX_SEARCH_WORDS} words; give fewer")));
    }
    let mut listing = Listing {
        with_finished: query.all || query.recent || since.is_some() || state.iter().any(|state| state.is_finished()),
        filter: JobFilter { user, bank, state, name, kind: query.kind, array: query.array, ..JobFilter::default() },
        is_folded: query.fold && query.array.is_none(),
        is_newest_first: query.newest_first,
        after: query.after,
        ids: None,
        since,
        search,
    };
    listing.filter.check().map_err(ApiError::invalid)?;
    let reads_archive = listing.with_finished && !query.recent;
    if let Some(list) = &query.id {
        listing.ids = Some(ids::resolve(&api, list, reads_archive).await?);
    }
    Ok(Scan::new(api, listing, reads_archive, most, form))
}
