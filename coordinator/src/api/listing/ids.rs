//! Turns the jobs that a listing names into ranges of ids, so that only their part of the archive is read.

use std::collections::BTreeMap;

use neap_scheduler::{IdRanges, Refusal};
use neap_spec::array::{Array, Element};
use neap_spec::ids::JobId;

use crate::api::Api;
use crate::api::error::ApiError;
use crate::archive::{self, bucket_of};

const MAX_IDS: usize = 1000;

/// Reads a list like `4,7,9_3`. An array brings its elements, and an id that no job has brings nothing.
pub async fn resolve(api: &Api, list: &str, reads_archive: bool) -> Result<IdRanges, ApiError> {
    let named = parse(list)?;
    let ids: Vec<JobId> = named.keys().copied().collect();
    let found = api.engine.read_state(move |state| {
        let find = |id: JobId| (id, state.find_job(&id.to_string()).map(|id| state.spec(id).array.clone()));
        Ok(ids.into_iter().map(find).collect::<Vec<_>>())
    });
    let (mut ranges, mut bucket) = (Vec::new(), None);
    for (id, found) in found.await? {
        let array: Option<Array> = match found {
            Ok(array) => array.as_deref().cloned(),
            Err(Refusal::Retired(_)) if reads_archive => {
                // The ids are in order, so each bucket is read once.
                if bucket.as_ref().is_none_or(|(number, _)| *number != bucket_of(id)) {
                    let _permit = api.long_readers.acquire().await;
                    bucket = Some((bucket_of(id), archive::read_pages(&api.nats.pages_in(bucket_of(id)).await?)));
                }
                let Some(detail) = bucket.as_ref().and_then(|(_, jobs)| jobs.get(&id)) else { continue };
                detail.job.array.as_ref().and_then(|array| array.indices.parse().ok())
            }
            Err(_) => continue,
        };
        for index in &named[&id] {
            ranges.extend(match (index, &array) {
                (None, None) => Some(id..=id),
                (None, Some(array)) => Some(id..=JobId(id.0 + u64::from(array.indices.count()))),
                (Some(index), Some(array)) => {
                    array.indices.job_of(Element { array: id, index: *index }).map(|id| id..=id)
                }
                (Some(_), None) => None,
            });
        }
    }
    Ok(IdRanges::new(ranges))
}

/// Returns the indices that are asked of each job, with `None` for the whole job.
fn parse(list: &str) -> Result<BTreeMap<JobId, Vec<Option<u32>>>, ApiError> {
    if list.split(',').count() > MAX_IDS {
        return Err(ApiError::invalid(format!("`id` may list {MAX_IDS} jobs; ask for them in several requests")));
    }
    let mut named: BTreeMap<JobId, Vec<Option<u32>>> = BTreeMap::new();
    for item in list.split(',') {
        let (id, index) = match (Element::parse(item), item.parse()) {
            (Some(Element { array, index }), _) => (array, Some(index)),
            (None, Ok(id)) => (JobId(id), None),
            _ => return Err(ApiError::invalid(format!("\"{item:.40}\" is not a job's id; write `id` like 4,7,9_3"))),
        };
        named.entry(id).or_default().push(index);
    }
    Ok(named)
}
