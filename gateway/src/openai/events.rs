//! Splits a stream of bytes into server-sent events, so that a client never gets half of one.

use bytes::{Bytes, BytesMut};
use memchr::memchr_iter;

/// An event may carry an image, or a whole response.
const MAX_EVENT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Events {
    buffer: BytesMut,
    searched: usize,
}

impl Events {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next event with the blank line that ends it, or a piece of one that is too large to wait for.
    pub fn pop(&mut self) -> Option<Bytes> {
        let ends_blank_line = |&at: &usize| self.buffer[..at].ends_with(b"\n") || self.buffer[..at].ends_with(b"\n\r");
        let found =
            memchr_iter(b'\n', &self.buffer[self.searched..]).map(|at| self.searched + at).find(ends_blank_line);
        let end = found.map(|at| at + 1).or(Some(self.buffer.len()).filter(|&length| length > MAX_EVENT_BYTES));
        self.searched = if end.is_some() { 0 } else { self.buffer.len() };
        Some(self.buffer.split_to(end?).freeze())
    }

    /// What follows the last event. Some servers leave out the final blank line.
    pub fn rest(&mut self) -> Option<Bytes> {
        Some(std::mem::take(self).buffer.freeze()).filter(|rest| !rest.is_empty())
    }
}

/// The data of an event that has one line of it.
pub fn data_of(event: &[u8]) -> Option<&[u8]> {
    let mut lines = event.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
    lines.next().filter(|_| lines.next().is_none()).map(<[u8]>::trim_ascii)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_come_out_whole_wherever_the_stream_is_split() {
        let wanted = ["data: 1\n\n", ": ping\r\n\r\n", "event: e\r\ndata:2\r\n\r\n", "data: 3\ndata: 4\n\n"];
        let stream = wanted.concat() + "data: 5";
        for size in 1..stream.len() {
            let (mut events, mut found) = (Events::default(), Vec::new());
            for piece in stream.as_bytes().chunks(size) {
                events.extend(piece);
                found.extend(std::iter::from_fn(|| events.pop()));
            }
            assert_eq!(found, wanted);
            assert_eq!(events.rest().unwrap(), "data: 5");
        }
        assert_eq!(wanted.map(|event| data_of(event.as_bytes())), [Some(&b"1"[..]), None, Some(b"2"), None]);
    }
}
