//! `/v1/`: every model under one base URL, as OpenAI's clients expect.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use encoding_rs::Encoding;
use http_body_util::BodyExt;
use hyper::http::request::Parts;
use hyper::{Response, header};
use memchr::memmem;
use serde::Deserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::bodies::{Reply, Upload, json_reply};
use super::refusal::Refusal;
use crate::Gateway;
use crate::secrets::Token;
use crate::table::Model;

/// The `openai` client puts `model` after the messages, images and all, so this much of a body may be buffered.
const MAX_LOOKAHEAD: usize = 32 << 20;
pub const MAX_TOTAL_LOOKAHEAD: usize = 256 << 20;
/// Buffers up to this size do not count towards the total, so that large requests never crowd out small ones.
const UNCOUNTED_LOOKAHEAD: usize = 64 << 10;

pub fn describe(model: &Model) -> Value {
    json!({"id": model.name, "object": "model", "created": model.created, "owned_by": model.owner})
}

/// Lists the models that the token may use. A wrong token passes if every model is public, as clients must send one.
pub async fn list(gateway: &Gateway, token: &Token) -> Result<Response<Reply>, Refusal> {
    let all = gateway.wait_for_routes(|| gateway.table.all()).await?;
    let shown: Vec<Value> = all.iter().filter(|each| token.may_use(each)).map(|each| describe(each)).collect();
    let may_be_wrong_token = shown.is_empty() || matches!(token, Token::Other(_)) && shown.len() < all.len();
    if may_be_wrong_token && !is_known(gateway, token, &all) {
        return Err(Refusal::BadToken);
    }
    Ok(json_reply(&json!({"object": "list", "data": shown})))
}

fn is_known(gateway: &Gateway, token: &Token, models: &[Arc<Model>]) -> bool {
    match token {
        Token::Missing => false,
        Token::Global => true,
        Token::Other(hashes) => {
            hashes.iter().any(|hash| gateway.table.is_known_token(hash))
                || models.iter().any(|each| token.has_full_access(each))
        }
    }
}

/// Reads the body as far as its `model`, and leaves what it has read at the start of `upload`.
pub async fn find_model(
    gateway: &Gateway,
    token: &Token,
    head: &Parts,
    upload: &mut Upload,
) -> Result<Arc<Model>, Refusal> {
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    if let Some((_, name)) = query.find(|(key, _)| key == "model") {
        return gateway.authorize(&name, token).await;
    }
    let all = match token {
        Token::Global => Vec::new(),
        _ => gateway.wait_for_routes(|| gateway.table.all()).await?,
    };
    let has_token = is_known(gateway, token, &all);
    if !has_token && !all.iter().any(|each| each.is_public()) {
        return Err(Refusal::BadToken);
    }
    let kind = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.as_bytes().get(.."multipart/".len()));
    let search =
        if kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart/")) { model_in_form } else { model_in_json };
    let (mut lookahead, mut searched, timeout) = (Lookahead::default(), 0, gateway.config.client_timeout);
    // One deadline for the whole search, or a byte now and then would keep a share of the lookahead for ever.
    let deadline = Instant::now() + timeout;
    loop {
        let frame =
            timeout_at(deadline, upload.frame()).await.map_err(|_| Refusal::ModelTooSlow(timeout))?.transpose()?;
        let is_last = frame.is_none();
        lookahead.extend(gateway, has_token, &frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default())?;
        let length = lookahead.bytes.len();
        // Each search starts from the beginning, so searching only when the length has doubled keeps the total linear.
        if is_last || length >= 2 * searched || length > MAX_LOOKAHEAD {
            searched = length;
            if let Some(name) = search(&lookahead.bytes, is_last)? {
                upload.start = Bytes::from_owner(lookahead);
                return gateway.authorize(&name, token).await;
            }
        }
        if is_last || length > MAX_LOOKAHEAD {
            return Err(if is_last { Refusal::NoModel } else { Refusal::ModelTooLate(MAX_LOOKAHEAD as u64) });
        }
    }
}

/// The start of a body, which keeps its share of [`MAX_TOTAL_LOOKAHEAD`] until it has been sent on.
#[derive(Default)]
struct Lookahead {
    bytes: Vec<u8>,
    share: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Lookahead {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Lookahead {
    fn extend(&mut self, gateway: &Gateway, has_token: bool, more: &[u8]) -> Result<(), Refusal> {
        if self.bytes.len() + more.len() > UNCOUNTED_LOOKAHEAD {
            // Half is reserved for callers with a token.
            if !has_token && gateway.lookahead.available_permits() < MAX_TOTAL_LOOKAHEAD / 2 {
                return Err(Refusal::LookaheadFull);
            }
            let share = gateway
                .lookahead
                .clone()
                .try_acquire_many_owned(more.len() as u32)
                .map_err(|_| Refusal::LookaheadFull)?;
            match &mut self.share {
                Some(earlier) => earlier.merge(share),
                none => *none = Some(share),
            }
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

/// Returns `None` if more of the body is needed.
fn model_in_json(start: &[u8], is_complete: bool) -> Result<Option<String>, Refusal> {
    let mut found = None;
    let text = &start[Encoding::for_bom(start).map_or(0, |(_, length)| length)..];
    // A number that is cut off after one of these characters would be a syntax error.
    let cut = text.iter().rev().take(2).take_while(|byte| !is_complete && b"-+.eE".contains(byte)).count();
    let text = &text[..text.len() - cut];
    match serde_json::Deserializer::from_slice(text).deserialize_map(ModelVisitor(&mut found)) {
        _ if found.is_some() => Ok(found),
        Ok(()) => Err(Refusal::NoModel),
        Err(error) if error.is_eof() && (!is_complete || text.is_empty()) => Ok(None),
        // This may be the start of a byte order mark.
        Err(_) if !is_complete && start.len() < 3 => Ok(None),
        Err(error) => Err(Refusal::Malformed(error.to_string().chars().take(200).collect())),
    }
}

/// Stops at the top-level `model`, since the rest of the body may not have arrived.
struct ModelVisitor<'a>(&'a mut Option<String>);

impl<'de> Visitor<'de> for ModelVisitor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<Cow<str>>()? {
            if key == "model" {
                *self.0 = Some(object.next_value()?);
                return Err(de::Error::custom("found"));
            }
            object.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

/// Transcriptions and image edits come as forms.
fn model_in_form(start: &[u8], _is_complete: bool) -> Result<Option<String>, Refusal> {
    let value = || {
        let part = [&b"; name=\"model\"\r\n"[..], b"; name=model\r\n"]
            .into_iter()
            .find_map(|name| memmem::find(start, name))?;
        let value = &start[part..][memmem::find(&start[part..], b"\r\n\r\n")? + 4..];
        Some(String::from_utf8_lossy(&value[..memmem::find(value, b"\r\n--")?]).into_owned())
    };
    Ok(value())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asserts that every prefix of the body gives the right model or none.
    fn assert_finds(search: fn(&[u8], bool) -> Result<Option<String>, Refusal>, body: &str) {
        for end in 0..body.len() {
            let found = search(&body.as_bytes()[..end], false).unwrap_or_else(|error| panic!("at {end}: {error}"));
            assert!(found.is_none_or(|name| name == "m"), "at {end}");
        }
        assert_eq!(search(body.as_bytes(), true).unwrap().unwrap(), "m");
    }

    #[test]
    fn only_the_objects_own_model_counts() {
        assert_finds(model_in_json, r#"{"messages": [{"model": "x", "text": "\"model\": \"é\u00e9"}], "model": "m"}"#);
        assert_finds(model_in_json, r#"{"t": -1.5e-3, "n": null, "b": true, "mod\u0065l": "m"}"#);
        assert_finds(model_in_json, "\u{feff} {\"model\":\"m\", \"rest\": [");
        for body in ["{}", "[]", "{\"model\": 7}", "model=m", "{\"a\": "] {
            assert!(model_in_json(body.as_bytes(), true).is_err(), "{body}");
        }
    }

    #[test]
    fn a_form_names_its_model_in_a_field() {
        let file = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"model\"\r\n\r\nx\r\n";
        assert_finds(
            model_in_form,
            &format!("{file}--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nm\r\n--b--"),
        );
    }
}
