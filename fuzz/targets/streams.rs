//! A JSON list, framed messages and a reply's counts of tokens are read the same wherever the bytes are cut.
#![no_main]

use neap_fuzz::openai::{TokenMeter, Tokens};
use neap_protocol::session::Segment;
use neap_service::frames;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};

include!(concat!(env!("OUT_DIR"), "/lists.rs"));

type Result<T> = std::result::Result<T, Error>;

struct Error;

impl Error {
    fn bad_reply(_: serde_json::Error) -> Self {
        Self
    }
}

fn list<T: DeserializeOwned>(bytes: &[u8], piece: usize) -> Option<Vec<T>> {
    let (mut parser, mut items) = (ArrayParser::default(), Vec::new());
    for piece in bytes.chunks(piece) {
        items.extend(parser.feed(piece).ok()?);
    }
    parser.has_ended().then_some(items)
}

fn segments(bytes: &[u8], piece: usize) -> Option<Vec<Vec<u8>>> {
    let (mut unread, mut segments) = (Vec::new(), Vec::new());
    for piece in bytes.chunks(piece) {
        unread.extend(piece);
        while let Some(segment) = frames::take::<Segment>(&mut unread).ok()? {
            segments.push(frames::encode(&segment));
        }
    }
    Some(segments)
}

fn tokens(bytes: &[u8], piece: usize) -> Tokens {
    let mut meter = TokenMeter::default();
    bytes.chunks(piece).for_each(|piece| meter.read(piece));
    meter.most
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (cut, whole) = (list(bytes, 7), list(bytes, usize::MAX));
    if let Ok(items) = serde_json::from_slice::<Vec<Map<String, Value>>>(bytes) {
        assert_eq!((cut.as_ref(), whole.as_ref()), (Some(&items), Some(&items)));
        // A field that the client does not know is skipped by other code.
        assert_eq!(list::<IgnoredAny>(bytes, 1).map(|skipped| skipped.len()), Some(items.len()));
    }
    assert_eq!(segments(bytes, bytes.len() / 2 + 1), segments(bytes, usize::MAX));
    let (cut, whole) = (tokens(bytes, 7), tokens(bytes, usize::MAX));
    if bytes.len() < 4096 && serde_json::from_slice::<Value>(bytes).is_ok() {
        assert_eq!(cut, whole);
    }
});
