//! MessagePack, for everything that is sent over NATS or stored.
//!
//! Fields and variants are encoded by name, so a field with a default can be added, and renaming either changes the format.

use std::io::{Read, Write};
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Far above what neap writes, and far below what would overflow the stack.
const MAX_DEPTH: usize = 64;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("neap's own types always encode")
}

/// Like [`encode`], for a writer that cannot fail.
pub fn encode_to(mut writer: impl Write, value: &impl Serialize) {
    rmp_serde::encode::write_named(&mut writer, value).expect("neap's own types always encode");
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is not the MessagePack that was expected: {0}")]
    Malformed(#[from] rmp_serde::decode::Error),
    #[error("it has format {found}, and this neap reads up to format {known}; upgrade neap")]
    Newer { found: u32, known: u32 },
    #[error(
        "it has format {found}, which only builds from before the first release wrote; this neap reads format {oldest} \
         and later, so go on with the build that wrote it, or start afresh"
    )]
    Unreleased { found: u32, oldest: u32 },
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes);
    deserializer.set_max_depth(MAX_DEPTH);
    Ok(T::deserialize(&mut deserializer)?)
}

pub fn decode_from<T: DeserializeOwned>(reader: impl Read) -> Result<T, DecodeError> {
    let mut deserializer = rmp_serde::Deserializer::new(reader);
    deserializer.set_max_depth(MAX_DEPTH);
    Ok(T::deserialize(&mut deserializer)?)
}

/// Decodes a value with a `format` field, and refuses one written in a format above `known`.
pub fn decode_format<T: DeserializeOwned>(bytes: &[u8], known: u32) -> Result<T, DecodeError> {
    decode_formats(bytes, 0..=known)
}

/// Decodes a value with a `format` field, and refuses one written in a format outside `readable`.
pub fn decode_formats<T: DeserializeOwned>(bytes: &[u8], readable: RangeInclusive<u32>) -> Result<T, DecodeError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    // neap writes it first, which saves a pass over the rest.
    let format = match bytes {
        [0x80..=0x8f, 0xa6, b'f', b'o', b'r', b'm', b'a', b't', format @ 0..=0x7f, ..] => (*format).into(),
        _ => decode::<Header>(bytes)?.format,
    };
    let (oldest, known) = readable.into_inner();
    match format {
        found if found < oldest => Err(DecodeError::Unreleased { found, oldest }),
        found if found > known => Err(DecodeError::Newer { found, known }),
        _ => decode(bytes),
    }
}
