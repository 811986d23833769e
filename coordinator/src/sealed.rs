//! Stored values end in a checksum, which detects damage. Every later format must keep the same checksum, or an older
//! neap would take a newer value for a damaged one, and skip it.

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
    #[error("{0}")]
    Newer(String),
}

pub fn seal(value: &impl Serialize) -> Bytes {
    let mut bytes = codec::encode(value);
    let (body, checksum) = bytes.split_last_chunk_mut().expect("it ends in a checksum");
    *checksum = crc32fast::hash(body).to_be_bytes();
    bytes.into()
}

/// Verifies the checksum and decodes the value, whose `format` field may be at most `known`.
pub fn unseal<T: DeserializeOwned>(bytes: &[u8], known: u32) -> Result<T, Unreadable> {
    let is_whole = bytes
        .split_last_chunk()
        .is_some_and(|(body, sum)| !body.is_empty() && crc32fast::hash(body).to_be_bytes() == *sum);
    if !is_whole {
        return Err(Unreadable::Damaged);
    }
    codec::decode_format(bytes, known).map_err(|error| match error {
        DecodeError::Newer { .. } => Unreadable::Newer(error.to_string()),
        DecodeError::Malformed(_) => from_the_future(error),
    })
}

/// The error for bytes that pass their checksum but cannot be decoded, which only a newer neap can have written.
pub fn from_the_future(error: DecodeError) -> Unreadable {
    Unreadable::Newer(format!("{error}; a newer neap must have written it, so upgrade neap"))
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
        let whole = seal(&Value { format: 1, text: "some text".into(), checksum: Checksum::default() });
        assert_eq!(unseal::<Value>(&whole, 1).unwrap().text, "some text");
        for bit in 0..8 * whole.len() {
            let mut flipped = whole.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            for bytes in [&flipped, &whole[..bit / 8]] {
                assert!(matches!(unseal::<Value>(bytes, 1), Err(Unreadable::Damaged)), "bit {bit}");
            }
        }
    }
}
