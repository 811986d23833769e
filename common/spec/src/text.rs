//! Text that comes from users, and phrases for messages to them.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An argument, path or variable, byte for byte. It is encoded as a string if it is UTF-8, and as bytes if not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OsText(pub Vec<u8>);

impl OsText {
    pub fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(&self.0)
    }

    pub fn lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }
}

impl From<OsString> for OsText {
    fn from(text: OsString) -> Self {
        Self(text.into_vec())
    }
}

impl From<&str> for OsText {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match std::str::from_utf8(&self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.serialize_bytes(&self.0),
        }
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrBytes)
    }
}

impl JsonSchema for OsText {
    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "A string, or bytes where it is not UTF-8.",
            "anyOf": [{ "type": "string" }, { "type": "array", "items": { "type": "integer", "minimum": 0, "maximum": 255 } }]
        })
    }
}

struct TextOrBytes;

impl<'de> de::Visitor<'de> for TextOrBytes {
    type Value = OsText;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string or an array of bytes")
    }

    fn visit_str<E>(self, text: &str) -> Result<OsText, E> {
        Ok(text.into())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<OsText, E> {
        Ok(OsText(bytes.to_vec()))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<OsText, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(OsText)
    }
}

/// Spells out control characters, so that a terminal shows them and does not obey them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for each in text.chars() {
        if each.is_control() { shown.extend(each.escape_default()) } else { shown.push(each) }
    }
    shown
}

/// JSON escapes only some control characters. This escapes the rest, which can only be within strings.
pub fn printable_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for each in json.chars() {
        match each {
            '\x7f'..='\u{9f}' => shown.push_str(&format!("\\u{:04x}", u32::from(each))),
            _ => shown.push(each),
        }
    }
    shown
}

/// `1 GPU`, `2 GPUs`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `a`, `a and b`, or `a, b and c`.
pub fn listed<'a>(items: impl Iterator<Item = &'a str>) -> String {
    match &items.collect::<Vec<_>>()[..] {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        alone => alone.concat(),
    }
}

/// Advice for a word that is not in `known`: the closest match, or else the whole list.
pub fn suggest(word: &str, known: &[&str]) -> String {
    match closest(word, known) {
        Some(closest) => format!("did you mean `{closest}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

pub fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let distances = known.iter().map(|&each| (strsim::damerau_levenshtein(&word.to_lowercase(), each), each));
    distances.min().filter(|&(distance, _)| distance <= 2).map(|(_, closest)| closest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_utf8_survive_both_encodings() {
        let texts = vec![OsText(b"caf\xe9".to_vec()), OsText::from("café"), OsText::default()];
        let json = serde_json::to_string(&texts).unwrap();
        assert_eq!(json, r#"[[99,97,102,233],"café",""]"#);
        assert_eq!(serde_json::from_str::<Vec<OsText>>(&json).unwrap(), texts);
        assert_eq!(rmp_serde::from_slice::<Vec<OsText>>(&rmp_serde::to_vec(&texts).unwrap()).unwrap(), texts);
    }

    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(printable("é\x1b[2J\n"), "é\\u{1b}[2J\\n");
        assert_eq!(printable_json("\"é\u{9b}2J\x7f\""), r#""é\u009b2J\u007f""#);
    }
}
