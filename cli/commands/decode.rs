//! `decode`: MessagePack to JSON.

use anyhow::{Context, Result};
use neap_files::text_file::SizeLimit;
use rmpv::Value as Packed;
use serde_json::{Value, json};

use crate::{files, print};

const MESSAGES: SizeLimit =
    SizeLimit { kind: "what is decoded at once", bytes: 512 << 20, remedy: "give it fewer messages" };

pub fn run() -> Result<()> {
    let bytes = MESSAGES.read_bytes(files::standard_input()?, "standard input")?;
    let (mut rest, mut values) = (&bytes[..], Vec::new());
    let advice = "standard input is not MessagePack; give it the body of a neap message";
    // Plain text is valid MessagePack too, as a run of small numbers. Every neap message is a map.
    while !rest.is_empty() {
        let value = rmpv::decode::read_value_with_max_depth(&mut rest, 256).ok().context(advice)?;
        anyhow::ensure!(!value.is_number() || rest.is_empty(), advice);
        values.push(to_json(value));
    }
    values.iter().try_for_each(print::json)
}

fn to_json(value: Packed) -> Value {
    match value {
        Packed::Nil => Value::Null,
        Packed::Boolean(truth) => truth.into(),
        Packed::Integer(number) => number.as_u64().map_or_else(|| number.as_i64().into(), Value::from),
        Packed::F32(number) => number.into(),
        Packed::F64(number) => number.into(),
        Packed::String(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        Packed::Binary(bytes) => bytes.into(),
        Packed::Array(items) => items.into_iter().map(to_json).collect(),
        Packed::Map(pairs) => {
            let name = |key: Packed| key.as_str().map_or_else(|| key.to_string(), str::to_owned);
            Value::Object(pairs.into_iter().map(|(key, value)| (name(key), to_json(value))).collect())
        }
        Packed::Ext(kind, bytes) => json!({ "type": kind, "bytes": bytes }),
    }
}
