//! A JSON object whose values stay as text, so that editing one field changes no other.

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter};

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Clone, Default)]
pub struct Object<'a>(Vec<(&'a str, Cow<'a, str>)>);

impl<'a> Object<'a> {
    /// Returns `None` for anything but an object whose keys have no escapes.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }

    pub fn fields(&self) -> impl DoubleEndedIterator<Item = (&'a str, &str)> {
        self.0.iter().map(|(key, value)| (*key, &**value))
    }

    /// The JSON of a field that is not null. Of a repeated key the last counts, as in most servers.
    pub fn raw(&self, key: &str) -> Option<&str> {
        self.fields().rfind(|(each, _)| *each == key).map(|(_, value)| value).filter(|&value| value != "null")
    }

    pub fn get<'s, T: Deserialize<'s>>(&'s self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?).ok()
    }

    pub fn is_true(&self, key: &str) -> bool {
        self.raw(key) == Some("true")
    }

    pub fn set(&mut self, key: &'a str, json: impl Into<Cow<'a, str>>) {
        match self.0.iter_mut().rfind(|(each, _)| *each == key) {
            Some((_, value)) => *value = json.into(),
            None => self.0.push((key, json.into())),
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(each, _)| *each != key);
    }
}

/// Whether a value is one that clients and servers write for "not used".
pub fn is_blank(json: &str) -> bool {
    matches!(json, "null" | "false" | "[]" | "{}" | "\"\"")
}

pub fn quote(text: &str) -> String {
    serde_json::to_string(text).expect("a string is JSON")
}

impl Display for Object<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str("{")?;
        for (at, (key, value)) in self.fields().enumerate() {
            [if at == 0 { "\"" } else { ",\"" }, key, "\":", value]
                .into_iter()
                .try_for_each(|part| out.write_str(part))?;
        }
        out.write_str("}")
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry::<&str, &RawValue>()? {
            // A long list of keys would make each lookup slow, and no request or chunk has one.
            if self.0.len() == 256 {
                return Err(serde::de::Error::custom("too many fields"));
            }
            self.0.push((key, value.get().into()));
        }
        Ok(self)
    }
}
