//! What `neap rerun` needs of archived jobs.
//!
//! The archive, and so every backup, has only the variables that a job chose. Those that it inherited hold people's
//! keys, so they go to a stream of their own, which NATS soon expires.

use bytes::Bytes;
use neap_protocol::codec;
use neap_scheduler::Recipe;
use neap_spec::ids::JobId;

use super::{Environment, FORMAT, MAX_PAGE_BYTES, Page, bucket_of, read};
use crate::checksum;
use crate::nats::Nats;
use crate::platform::{Platform, StorageError};

pub async fn find_recipe(nats: &Nats, job: JobId) -> Result<Option<Recipe>, StorageError> {
    let on_page = |page: Page| {
        let (recipe, place) = page.recipes.into_iter().find(|(recipe, _)| recipe.job == job)?;
        Some((recipe, page.environments.into_iter().nth(place)?, page.variables, place))
    };
    let pages: Vec<Bytes> = nats.pages_in(bucket_of(job)).await?;
    let Some((mut recipe, environment, key, place)) = pages.iter().flat_map(read).find_map(on_page) else {
        return Ok(None);
    };
    recipe.submission.environment = environment;
    if let Some(key) = key
        && let Some(Ok(page)) = nats.variables(&key).await?.as_ref().map(read)
        && let Some(whole @ Some(_)) = page.environments.into_iter().nth(place)
    {
        (recipe.submission.environment, recipe.has_forgotten) = (whole, false);
    }
    Ok(Some(recipe))
}

pub(super) async fn store_recipes(platform: &impl Platform, recipes: Vec<Recipe>) -> Result<(), StorageError> {
    for (mut page, environments) in paginate(recipes) {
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

/// Each page, with the whole of each of its environments where that has more.
fn paginate(mut recipes: Vec<Recipe>) -> Vec<(Page, Vec<Environment>)> {
    recipes.sort_by_key(|recipe| recipe.job);
    let (mut pages, mut size) = (Vec::<(Page, Vec<Environment>)>::new(), 0);
    for mut recipe in recipes {
        let (bucket, all) = (bucket_of(recipe.job), recipe.submission.environment.clone());
        let shared = codec::encode(&all).len();
        recipe.forget_inherited();
        let chosen = recipe.submission.environment.take();
        let (whole, own) = (if all == chosen { None } else { all }, codec::encode(&recipe).len());
        if pages.last().is_none_or(|(page, _)| page.bucket != bucket || size + own + shared > MAX_PAGE_BYTES) {
            pages.push((Page { format: FORMAT, bucket, ..Page::default() }, Vec::new()));
            size = 0;
        }
        let (page, wholes) = pages.last_mut().expect("there is one by now");
        let place = page.environments.iter().zip(&*wholes).position(|known| known == (&chosen, &whole));
        let place = place.unwrap_or_else(|| {
            size += shared;
            page.environments.push(chosen);
            wholes.push(whole);
            wholes.len() - 1
        });
        size += own;
        page.recipes.push((recipe, place));
    }
    pages
}
