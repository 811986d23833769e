//! Which model a request means, and the list of models. Under `/v1/` all share one base URL, as OpenAI's clients expect.

use std::sync::Arc;
use std::time::Duration;

use hyper::Response;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::bodies::{Reply, Upload, json_reply};
use super::refusal::Refusal;
use super::{lookahead, responses};
use crate::Gateway;
use crate::secrets::Token;
use crate::table::{Missing, Model};

/// How long a request waits for the routes of a gateway that has just started.
const ROUTES_TIMEOUT: Duration = Duration::from_secs(5);

fn description(name: &str, model: &Model) -> Value {
    json!({"id": name, "object": "model", "created": model.created, "owned_by": model.owner})
}

pub async fn describe(gateway: &Gateway, token: &Token, escaped_name: &str) -> Result<Response<Reply>, Refusal> {
    let name = percent_decode_str(escaped_name).decode_utf8_lossy();
    let model = authorize(&name, token, || gateway.table.by_any_name(&name, token)).await?;
    Ok(json_reply(&description(&name, &model)))
}

/// Lists the models that the token may use. A wrong token passes if every model is public, as clients must send one.
pub async fn list(gateway: &Gateway, token: &Token) -> Result<Response<Reply>, Refusal> {
    let all = wait_for_routes(|| gateway.table.all()).await?;
    let open = all.iter().filter(|each| token.may_use(each)).count();
    let may_be_wrong_token = open == 0 || matches!(token, Token::Other(_)) && open < all.len();
    if may_be_wrong_token && !is_known(gateway, token) {
        return Err(Refusal::BadToken);
    }
    let shown: Vec<Value> = gateway.table.open_to(token).iter().map(|(name, model)| description(name, model)).collect();
    Ok(json_reply(&json!({"object": "list", "data": shown})))
}

pub fn is_known(gateway: &Gateway, token: &Token) -> bool {
    matches!(token, Token::Global)
        || token.hashes().iter().any(|hash| gateway.table.is_known_token(hash))
        || !token.hashes().is_empty() && gateway.table.all().iter().flatten().any(|each| token.is_owners(each))
}

/// The model of a request under `/v1/`. What is read of the body stays at the start of `upload`.
pub async fn of_request(
    gateway: &Gateway,
    token: &Token,
    head: &Parts,
    upload: &mut Upload,
) -> Result<Arc<Model>, Refusal> {
    if let Some(job) = responses::job_in_path(head.uri.path()) {
        return authorize(&format!("job {job}"), token, || gateway.table.by_job(job)).await;
    }
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let name = match query.find(|(key, _)| key == "model") {
        Some((_, name)) => name.into_owned(),
        None => {
            if !is_known(gateway, token) {
                let all = wait_for_routes(|| gateway.table.all()).await?;
                if !is_known(gateway, token) && !all.iter().any(|each| token.may_use(each)) {
                    return Err(Refusal::BadToken);
                }
            }
            lookahead::find_model(gateway, is_known(gateway, token), &head.headers, upload).await?
        }
    };
    authorize(&name, token, || gateway.table.by_any_name(&name, token)).await
}

pub async fn authorize(
    name: &str,
    token: &Token,
    find: impl Fn() -> Result<Arc<Model>, Missing>,
) -> Result<Arc<Model>, Refusal> {
    match wait_for_routes(|| Some(find()).filter(|found| !matches!(found, Err(Missing::NoRoutesYet)))).await? {
        Ok(model) if token.may_use(&model) => Ok(model),
        Ok(_) => Err(Refusal::BadToken),
        Err(Missing::Ambiguous(jobs)) => Err(Refusal::AmbiguousModel(name.to_owned(), jobs)),
        Err(_) => Err(Refusal::unknown_model(name)),
    }
}

async fn wait_for_routes<T>(lookup: impl Fn() -> Option<T>) -> Result<T, Refusal> {
    let mut since = None;
    loop {
        match lookup() {
            Some(found) => return Ok(found),
            None if since.get_or_insert_with(Instant::now).elapsed() > ROUTES_TIMEOUT => return Err(Refusal::NoRoutes),
            None => Box::pin(sleep(Duration::from_millis(20))).await,
        }
    }
}
