//! The requests of archived jobs, for `neap rerun`.
//!
//! The archive, and so every backup, has only the variables that a job chose. Those that it inherited hold people's
//! keys, so they go to a stream of their own, which NATS soon expires.

use bytes::Bytes;
use neap_protocol::codec;
use neap_scheduler::StoredRequest;
use neap_spec::ids::JobId;

use super::{Environment, FORMAT, MAX_PAGE_BYTES, Page, bucket_of, read};
use crate::checksum;
use crate::nats::Nats;
use crate::platform::{Platform, StorageError};

pub async fn find_request(nats: &Nats, job: JobId) -> Result<Option<StoredRequest>, StorageError> {
    let on_page = |page: Page| {
        let (stored, index) = page.requests.into_iter().find(|(stored, _)| stored.job == job)?;
        Some((stored, page.environments.into_iter().nth(index)?, page.variables, index))
    };
    let pages: Vec<Bytes> = nats.pages_in(bucket_of(job)).await?;
    let Some((mut stored, environment, key, index)) = pages.iter().flat_map(read).find_map(on_page) else {
        return Ok(None);
    };
    stored.request.environment = environment;
    if let Some(key) = key
        && let Some(Ok(page)) = nats.variables(&key).await?.as_ref().map(read)
        && let Some(full @ Some(_)) = page.environments.into_iter().nth(index)
    {
        (stored.request.environment, stored.has_forgotten) = (full, false);
    }
    Ok(Some(stored))
}

pub(super) async fn store_requests(platform: &impl Platform, requests: Vec<StoredRequest>) -> Result<(), StorageError> {
    for (mut page, environments) in paginate(requests) {
        if environments.iter().any(Option::is_some) {
            let key = page.variables.insert(platform.random_id());
            platform
                .store_variables(key, checksum::encode(&Page { format: FORMAT, environments, ..Page::default() }))
                .await?;
        }
        platform.append_page(page.bucket, checksum::encode(&page)).await?;
    }
    Ok(())
}

/// Packs requests into pages. Beside each page are its full environments, for those that had inherited variables.
fn paginate(mut requests: Vec<StoredRequest>) -> Vec<(Page, Vec<Environment>)> {
    requests.sort_by_key(|stored| stored.job);
    let (mut pages, mut size) = (Vec::<(Page, Vec<Environment>)>::new(), 0);
    for mut stored in requests {
        let (bucket, all) = (bucket_of(stored.job), stored.request.environment.clone());
        let shared = codec::encode(&all).len();
        stored.forget_inherited();
        let chosen = stored.request.environment.take();
        let (full, own) = (if all == chosen { None } else { all }, codec::encode(&stored).len());
        if pages.last().is_none_or(|(page, _)| page.bucket != bucket || size + own + shared > MAX_PAGE_BYTES) {
            pages.push((Page { format: FORMAT, bucket, ..Page::default() }, Vec::new()));
            size = 0;
        }
        let (page, full_environments) = pages.last_mut().expect("there is one by now");
        let index = page.environments.iter().zip(&*full_environments).position(|known| known == (&chosen, &full));
        let index = index.unwrap_or_else(|| {
            size += shared;
            page.environments.push(chosen);
            full_environments.push(full);
            full_environments.len() - 1
        });
        size += own;
        page.requests.push((stored, index));
    }
    pages
}
