//! A task's output as frames: a byte for the stream, a little-endian 32-bit length, then that many bytes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

pub const HEADER_LENGTH: usize = 5;
pub const LONGEST_PAYLOAD: usize = 64 << 10;

pub fn frame(stream: Stream, payload: &[u8]) -> Vec<u8> {
    [&[stream as u8][..], &(payload.len() as u32).to_le_bytes(), payload].concat()
}

/// The whole frames at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (Stream, &[u8])> {
    std::iter::from_fn(move || {
        let (&[stream, length @ ..], rest) = bytes.split_first_chunk::<HEADER_LENGTH>()?;
        let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(length) as usize)?;
        bytes = rest;
        Some((if stream == Stream::Stderr as u8 { Stream::Stderr } else { Stream::Stdout }, payload))
    })
}
