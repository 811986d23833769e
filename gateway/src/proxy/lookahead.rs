//! Reads a request's body ahead: as far as its `model`, or all of it, so that it can be sent again.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use encoding_rs::Encoding;
use http_body_util::BodyExt;
use hyper::body::Body;
use hyper::{HeaderMap, header};
use memchr::memmem;
use serde::Deserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::bodies::Upload;
use super::refusal::Refusal;
use crate::Gateway;

/// The `openai` client puts `model` after the messages, images and all, so this much of a body may be buffered.
const MAX_LOOKAHEAD: usize = 32 << 20;
/// Buffers up to this size do not count towards a total, so that large requests never crowd out small ones.
const UNCOUNTED_LOOKAHEAD: usize = 64 << 10;

/// The bytes that all requests together may buffer. Long replies must not keep new requests from finding their model.
pub struct Budgets {
    searched: Budget,
    kept: Budget,
}

struct Budget {
    total: usize,
    left: Arc<Semaphore>,
}

impl Default for Budgets {
    fn default() -> Self {
        let budget = |total| Budget { total, left: Arc::new(Semaphore::new(total)) };
        Self { searched: budget(256 << 20), kept: budget(512 << 20) }
    }
}

/// Reads the body as far as its `model`, and leaves what it has read at the start of `upload`.
pub async fn find_model(
    gateway: &Gateway,
    has_token: bool,
    headers: &HeaderMap,
    upload: &mut Upload,
) -> Result<String, Refusal> {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|value| value.as_bytes().get(.."multipart/".len()));
    let search =
        if kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart/")) { model_in_form } else { model_in_json };
    let (mut lookahead, mut searched, timeout) = (Lookahead::default(), 0, gateway.config.client_timeout);
    // One deadline for the whole search, or a byte now and then would keep a share of the lookahead for ever.
    let deadline = Instant::now() + timeout;
    loop {
        let frame =
            timeout_at(deadline, upload.frame()).await.map_err(|_| Refusal::ModelTooSlow(timeout))?.transpose()?;
        let is_last = frame.is_none();
        let data = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
        if !lookahead.extend(&gateway.budgets.searched, has_token, &data) {
            return Err(Refusal::LookaheadFull);
        }
        let length = lookahead.bytes.len();
        // Each search starts from the beginning, so searching only when the length has doubled keeps the total linear.
        if is_last || length >= 2 * searched || length > MAX_LOOKAHEAD {
            searched = length;
            if let Some(name) = search(&lookahead.bytes, is_last)? {
                upload.start = Bytes::from_owner(lookahead);
                return Ok(name);
            }
        }
        if is_last || length > MAX_LOOKAHEAD {
            return Err(if is_last { Refusal::NoModel } else { Refusal::ModelTooLate(MAX_LOOKAHEAD as u64) });
        }
    }
}

/// Reads the whole body. If it is too large or too slow, returns `None` and leaves `upload` to be sent as it comes.
pub async fn read_whole(gateway: &Gateway, has_token: bool, upload: &mut Upload) -> Result<Option<Bytes>, Refusal> {
    let (mut lookahead, deadline) = (Lookahead::default(), Instant::now() + gateway.config.client_timeout);
    let expected = upload.size_hint().lower();
    if expected > MAX_LOOKAHEAD as u64 {
        return Ok(None);
    }
    lookahead.bytes.reserve_exact(UNCOUNTED_LOOKAHEAD.min(expected as usize));
    while let Ok(frame) = timeout_at(deadline, upload.frame()).await {
        let Some(frame) = frame.transpose()? else {
            lookahead.bytes.shrink_to_fit();
            return Ok(Some(Bytes::from_owner(lookahead)));
        };
        let data = frame.into_data().unwrap_or_default();
        if !lookahead.extend(&gateway.budgets.kept, has_token, &data) || lookahead.bytes.len() > MAX_LOOKAHEAD {
            break;
        }
    }
    upload.start = Bytes::from_owner(lookahead);
    Ok(None)
}

/// The start of a body, which keeps its share of a budget until it is dropped.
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
    /// Returns whether the budget covers the bytes, which are added in any case.
    fn extend(&mut self, budget: &Budget, has_token: bool, more: &[u8]) -> bool {
        self.bytes.extend_from_slice(more);
        if self.bytes.len() <= UNCOUNTED_LOOKAHEAD {
            return true;
        }
        // Half is reserved for callers with a token.
        let may_take = has_token || budget.left.available_permits() >= budget.total / 2;
        let share = may_take.then(|| budget.left.clone().try_acquire_many_owned(more.len() as u32).ok()).flatten();
        let Some(share) = share else { return false };
        match &mut self.share {
            Some(earlier) => earlier.merge(share),
            none => *none = Some(share),
        }
        true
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
