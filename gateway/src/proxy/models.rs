//! Which model a request means, and the list of models. Under `/v1/` all share one base URL, as OpenAI's clients expect.

use std::sync::Arc;

use hyper::Response;
use hyper::body::Body;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::bodies::{Reply, Upload, json_reply};
use super::refusal::Refusal;
use super::{lookahead, responses};
use crate::Gateway;
use crate::secrets::Token;
use crate::table::{Missing, Model};

fn description(name: &str, model: &Model) -> Value {
    json!({"id": name, "object": "model", "created": model.created, "owned_by": model.owner})
}

pub fn describe(gateway: &Gateway, token: &Token, escaped_name: &str) -> Result<Response<Reply>, Refusal> {
    let name = percent_decode_str(escaped_name).decode_utf8_lossy();
    let model = authorize(&name, token, gateway.table.by_any_name(&name, token))?;
    Ok(json_reply(&description(&name, &model)))
}

/// Lists the models that the token may use. A wrong token passes if every model is public, as clients must send one.
pub fn list(gateway: &Gateway, token: &Token) -> Result<Response<Reply>, Refusal> {
    let table = &gateway.table;
    let open = table.open_to(token);
    let misses_some = || matches!(token, Token::Other(..)) && table.any(|model| !token.may_use(model));
    if !token.is_valid(table) && (open.is_empty() || misses_some()) {
        return Err(Refusal::BadToken);
    }
    let shown: Vec<Value> = open.iter().map(|(name, model)| description(name, model)).collect();
    Ok(json_reply(&json!({"object": "list", "data": shown})))
}

/// The model of a request under `/v1/`. What is read of the body stays at the start of `upload`.
pub async fn of_request(
    gateway: &Gateway,
    token: &Token,
    head: &Parts,
    upload: &mut Upload,
) -> Result<Arc<Model>, Refusal> {
    let table = &gateway.table;
    if let Some(job) = responses::job_in_path(head.uri.path()) {
        return authorize(&format!("job {job}"), token, table.by_job(job));
    }
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let name = match query.find(|(key, _)| key == "model") {
        Some((_, name)) => name.into_owned(),
        None if upload.is_end_stream() && responses::is_about_one(head.uri.path()) => {
            return Err(Refusal::UnknownResponse);
        }
        None => {
            let is_valid = token.is_valid(table);
            if !is_valid && !table.any(Model::is_public) {
                return Err(Refusal::BadToken);
            }
            lookahead::find_model(gateway, is_valid, &head.headers, upload).await?
        }
    };
    authorize(&name, token, table.by_any_name(&name, token))
}

pub fn authorize(name: &str, token: &Token, found: Result<Arc<Model>, Missing>) -> Result<Arc<Model>, Refusal> {
    match found {
        Ok(model) if token.may_use(&model) => Ok(model),
        Ok(_) => Err(Refusal::BadToken),
        Err(Missing::Ambiguous(jobs)) => Err(Refusal::AmbiguousModel(name.to_owned(), jobs)),
        Err(Missing::Unknown) => Err(Refusal::unknown_model(name)),
    }
}
