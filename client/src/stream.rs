//! Reading a long reply as it arrives: as bytes, as lines, or as the items of a JSON array.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{Error, Result};

/// The start of a reply is buffered up to this size and time. Most lists fit, and so can be retried and aligned whole.
const MAX_BUFFERED_BYTES: usize = 4 << 20;
const MAX_BUFFERING_TIME: Duration = Duration::from_secs(10);
/// It is long because a filter may scan much of the archive before it finds another job.
const PIECE_TIMEOUT: Duration = Duration::from_secs(600);

/// How much of a reply is read before the request counts as answered, and is no longer retried.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Buffering {
    Whole,
    Start,
}

/// The body of a reply, some of which may not have arrived yet.
pub struct Body {
    pub(crate) buffered: Bytes,
    rest: Option<Incoming>,
}

impl Body {
    pub(crate) async fn read(mut rest: Incoming, buffering: Buffering) -> hyper::Result<Self> {
        if buffering == Buffering::Whole {
            return Ok(Self { buffered: rest.collect().await?.to_bytes(), rest: None });
        }
        let (mut start, deadline) = (Vec::new(), Instant::now() + MAX_BUFFERING_TIME);
        while start.len() < MAX_BUFFERED_BYTES
            && let Ok(frame) = timeout_at(deadline, rest.frame()).await
        {
            match frame.transpose()? {
                Some(frame) => start.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None => return Ok(Self { buffered: start.into(), rest: None }),
            }
        }
        Ok(Self { buffered: start.into(), rest: Some(rest) })
    }

    pub async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        if !self.buffered.is_empty() {
            return Ok(Some(std::mem::take(&mut self.buffered)));
        }
        let Some(rest) = &mut self.rest else { return Ok(None) };
        let frame = async { anyhow::Ok(timeout(PIECE_TIMEOUT, rest.frame()).await?.transpose()?) };
        let frame = frame.await.map_err(|error| {
            let remedy = "check the coordinator and NATS, and try again";
            Error::Unreachable(format!("the coordinator's answer broke off before its end ({error}); {remedy}"))
        })?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

/// Reads a body as lines of text.
pub struct Lines {
    body: Body,
    unread: Vec<u8>,
}

impl Lines {
    pub fn new(body: Body) -> Self {
        Self { body, unread: Vec::new() }
    }

    /// Returns one or more whole lines, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<String>> {
        while let Some(piece) = self.body.next_piece().await? {
            self.unread.extend_from_slice(&piece);
            if let Some(end) = self.unread.iter().rposition(|&byte| byte == b'\n') {
                let rest = self.unread.split_off(end + 1);
                return String::from_utf8(std::mem::replace(&mut self.unread, rest))
                    .map(Some)
                    .map_err(Error::bad_reply);
            }
        }
        if self.unread.is_empty() { Ok(None) } else { Err(Error::bad_reply("its last line has no end")) }
    }
}

/// Reads a body as the objects of a JSON array.
pub struct Items {
    body: Body,
    array: ArrayParser,
}

impl Items {
    pub fn new(body: Body) -> Self {
        Self { body, array: ArrayParser::default() }
    }

    /// Returns the next objects, possibly none, or `None` at the end.
    pub async fn next_batch<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>> {
        let Some(piece) = self.body.next_piece().await? else {
            return if self.array.has_ended() { Ok(None) } else { Err(Error::bad_reply("its list has no end")) };
        };
        self.array.feed(&piece).map(Some)
    }
}

#[derive(Default)]
struct ArrayParser {
    /// The bytes from the `[` or `,` before the first object that is not yet whole.
    unread: Vec<u8>,
}

impl ArrayParser {
    /// Returns the objects that this piece completes.
    fn feed<T: DeserializeOwned>(&mut self, piece: &[u8]) -> Result<Vec<T>> {
        self.unread.extend_from_slice(piece);
        let (mut items, mut rest) = (Vec::new(), &self.unread[..]);
        while let [b'[' | b',', after @ ..] = rest.trim_ascii_start()
            && !after.trim_ascii_start().starts_with(b"]")
        {
            // A skipped number that is cut off after one of these characters would be a syntax error.
            let cut = after.iter().rev().take(2).take_while(|byte| b"-+.eE".contains(byte)).count();
            let mut values = serde_json::Deserializer::from_slice(&after[..after.len() - cut]).into_iter();
            match values.next() {
                Some(Ok(item)) => items.push(item),
                Some(Err(error)) if !error.is_eof() => return Err(Error::bad_reply(error)),
                _ => break,
            }
            rest = &after[values.byte_offset()..];
        }
        self.unread = rest.to_vec();
        Ok(items)
    }

    fn has_ended(&self) -> bool {
        let rest = self.unread.trim_ascii();
        rest.strip_prefix(b"[").unwrap_or(rest).trim_ascii_start() == b"]"
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::ArrayParser;

    #[test]
    fn an_array_reads_the_same_wherever_it_is_cut_and_never_ends_early() {
        for whole in [json!([]), json!([{"name": "é],[\"", "id": -1.5e30}, {"holds": [{}, null, true]}, {}])] {
            let text = whole.to_string();
            for size in 1..=text.len() {
                let (mut array, mut items) = (ArrayParser::default(), Vec::<Value>::new());
                for piece in text.as_bytes().chunks(size) {
                    assert!(!array.has_ended());
                    items.extend(array.feed(piece).unwrap_or_else(|error| panic!("{size}: {error}")));
                }
                assert!(array.has_ended());
                assert_eq!(Value::from(items), whole);
            }
        }
    }

    #[test]
    fn an_empty_list_may_have_white_space_in_it() {
        for (text, has_ended) in [("[]", true), (" [\r\n ]\n", true), ("[ ", false)] {
            let mut array = ArrayParser::default();
            assert!(array.feed::<serde_json::Value>(text.as_bytes()).unwrap().is_empty());
            assert_eq!(array.has_ended(), has_ended, "{text:?}");
        }
    }

    #[test]
    fn a_cut_may_fall_in_a_number_that_is_skipped() {
        let (mut array, text) = (ArrayParser::default(), br#"[{"new":-1.5e-3},{"new":1E+2}]"#);
        let counts = text.chunks(1).map(|byte| array.feed::<serde::de::IgnoredAny>(byte).unwrap().len());
        assert_eq!(counts.sum::<usize>(), 2);
        assert!(array.has_ended());
    }
}
