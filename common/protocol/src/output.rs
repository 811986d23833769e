//! A task's output as frames: a byte for the stream, a little-endian 32-bit length, then that many bytes.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

pub const HEADER_LENGTH: usize = 5;
pub const MAX_PAYLOAD_LENGTH: usize = 64 << 10;

pub fn frame(stream: Stream, payload: &[u8]) -> Vec<u8> {
    [&[stream as u8][..], &(payload.len() as u32).to_le_bytes(), payload].concat()
}

/// Returns the complete frames at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (Stream, &[u8])> {
    std::iter::from_fn(move || {
        let (&[stream, length @ ..], rest) = bytes.split_first_chunk::<HEADER_LENGTH>()?;
        let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(length) as usize)?;
        bytes = rest;
        Some((if stream == Stream::Stderr as u8 { Stream::Stderr } else { Stream::Stdout }, payload))
    })
}

/// The reader's name that `neap run` uses. Each task of an attached job waits for this reader from its start.
pub const SUBMITTER: &str = "run";

/// How long a task waits for a reader that has stopped polling. It waits longer for its submitter than for others.
pub fn reader_timeout(reader: &str) -> Duration {
    Duration::from_secs(if reader == SUBMITTER { 600 } else { 60 })
}

/// Checks a reader's name, which becomes part of a file's name.
pub fn is_reader_name(name: &str) -> bool {
    (1..=32).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
