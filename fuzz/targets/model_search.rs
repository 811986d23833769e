//! The gateway finds a body's model wherever the body is cut, and finds every `..` in a path.
#![no_main]

use std::borrow::Cow;

use encoding_rs::Encoding;
use memchr::memmem;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};

include!(concat!(env!("OUT_DIR"), "/gateway.rs"));

#[derive(Debug, PartialEq)]
enum Refusal {
    NoModel,
    Malformed(String),
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    if let Ok(Some(model)) = model_in_json(body, true) {
        for end in 0..=body.len() {
            assert!(model_in_json(&body[..end], false).unwrap().is_none_or(|early| early == model), "cut at {end}");
        }
    }
    if let Ok(serde_json::Value::Object(object)) = serde_json::from_slice(body) {
        assert!(object.contains_key("model") || model_in_json(body, true) == Err(Refusal::NoModel));
    }
    if model_in_form(&body[..body.len() / 2], false).unwrap().is_some() {
        assert!(model_in_form(body, true).unwrap().is_some());
    }
    let path = String::from_utf8_lossy(body);
    if path.split(['/', '\\']).any(|segment| segment == "..") {
        assert!(
            has_parent_segment(&path) && has_parent_segment(&utf8_percent_encode(&path, NON_ALPHANUMERIC).to_string())
        );
    }
});
