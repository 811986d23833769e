//! Frames of output are read whole and in order, wherever the bytes are cut.
#![no_main]

use neap_protocol::output::{frame, frames};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read: Vec<_> = frames(bytes).collect();
    let written: Vec<u8> = read.iter().flat_map(|&(stream, payload)| frame(stream, payload)).collect();
    assert!(written.len() <= bytes.len());
    assert_eq!(frames(&written).collect::<Vec<_>>(), read);
    assert!(read.starts_with(&frames(&bytes[..bytes.len() / 2]).collect::<Vec<_>>()));
});
