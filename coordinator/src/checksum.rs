//! Stored values end in a checksum, which detects damage. Every later format must keep the same checksum, or an older
//! neap would take a newer value for a damaged one, and skip it.

use std::ops::RangeInclusive;

use bytes::Bytes;
use neap_protocol::codec::{self, DecodeError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The last field of a stored struct. It is encoded as a full 32-bit integer, whose four bytes [`encode`] overwrites.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Checksum(u32);

impl Default for Checksum {
    fn default() -> Self {
        Self(u32::MAX)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("its checksum is wrong")]
    Damaged,
    /// The bytes are intact, but in a format that this build does not read.
    #[error("{0}")]
    Unsupported(String),
}

pub fn encode(value: &impl Serialize) -> Bytes {
    let mut bytes = codec::encode(value);
    let (body, checksum) = bytes.split_last_chunk_mut().expect("it ends in a checksum");
    *checksum = crc32fast::hash(body).to_be_bytes();
    bytes.into()
}

/// Verifies the checksum and decodes the value, whose `format` field must be in `readable`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], readable: RangeInclusive<u32>) -> Result<T, Unreadable> {
    let is_whole = bytes
        .split_last_chunk()
        .is_some_and(|(body, sum)| !body.is_empty() && crc32fast::hash(body).to_be_bytes() == *sum);
    if !is_whole {
        return Err(Unreadable::Damaged);
    }
    Ok(codec::decode_formats(bytes, readable)?)
}

/// For bytes whose checksum is right.
impl From<DecodeError> for Unreadable {
    fn from(error: DecodeError) -> Self {
        Self::Unsupported(match error {
            DecodeError::Malformed(_) => format!("{error}; a newer neap must have written it, so upgrade neap"),
            DecodeError::Newer { .. } | DecodeError::Unreleased { .. } => error.to_string(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Value {
        format: u32,
        text: String,
        checksum: Checksum,
    }

    #[test]
    fn no_flipped_bit_and_no_cut_passes() {
        let whole = encode(&Value { format: 1, text: "some text".into(), checksum: Checksum::default() });
        assert_eq!(decode::<Value>(&whole, 1..=1).unwrap().text, "some text");
        for bit in 0..8 * whole.len() {
            let mut flipped = whole.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            for bytes in [&flipped, &whole[..bit / 8]] {
                assert!(matches!(decode::<Value>(bytes, 1..=1), Err(Unreadable::Damaged)), "bit {bit}");
            }
        }
    }
}
