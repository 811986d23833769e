//! Finds where the last lines of a task's output start, without reading all of it.

use std::collections::VecDeque;

use anyhow::{Context as _, Result};
use neap_client::{Client, Method};
use neap_protocol::api::output_header;
use neap_protocol::output::{HEADER_LENGTH, Stream, frames};

const FIRST_WINDOW: u64 = 64 << 10;

/// A place in a task's output: the offset of a frame, and a number of bytes into its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub offset: u64,
    pub skip: usize,
}

/// `route` is the task's output route, with a query that more can be added to.
pub async fn find(client: &Client, route: &str, lines: usize, only: Option<Stream>) -> Result<Place> {
    let mut window = FIRST_WINDOW;
    loop {
        let mut starts = LineStarts { lines, only, places: VecDeque::new(), is_in_a_line: false };
        let (mut position, mut read) = (format!("tail={window}"), 0);
        let end = loop {
            let reply = client.request(Method::GET, &format!("{route}&{position}"), Vec::new()).await?;
            let number = |name| {
                let number = reply.headers().get(name).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
                number.context("the coordinator's answer has no offset")
            };
            let (next, length) = (number(output_header::NEXT_OFFSET)?, reply.body().len() as u64);
            starts.feed(next.saturating_sub(length), reply.body());
            read += length;
            // A task may write faster than this reads.
            if length == 0 && number(output_header::DROPPED)? == 0 || read / 4 > window {
                break next;
            }
            position = format!("offset={next}");
        };
        // The window may have begun in the middle of a line, so its first line does not count.
        if lines == 0 || starts.places.len() > lines {
            return Ok(starts.places.get(1).copied().unwrap_or(Place { offset: end, skip: 0 }));
        } else if window >= end {
            return Ok(Place::default());
        }
        window = window.saturating_mul(8);
    }
}

/// The starts of the last `lines` lines, and of the one before them.
struct LineStarts {
    lines: usize,
    only: Option<Stream>,
    places: VecDeque<Place>,
    is_in_a_line: bool,
}

impl LineStarts {
    fn feed(&mut self, mut offset: u64, bytes: &[u8]) {
        for (stream, payload) in frames(bytes) {
            let mut skip = 0;
            let is_wanted = self.only.is_none_or(|only| only == stream);
            for line in payload.split_inclusive(|&byte| byte == b'\n').filter(|_| is_wanted) {
                if !std::mem::replace(&mut self.is_in_a_line, !line.ends_with(b"\n")) {
                    if self.places.len() > self.lines {
                        self.places.pop_front();
                    }
                    self.places.push_back(Place { offset, skip });
                }
                skip += line.len();
            }
            offset += (HEADER_LENGTH + payload.len()) as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use neap_protocol::output::frame;

    use super::*;

    #[test]
    fn a_line_may_span_frames_and_need_not_end() {
        let parts = [(Stream::Stdout, "a\nb"), (Stream::Stderr, "x\n"), (Stream::Stdout, "c\nd")];
        let mut starts =
            LineStarts { lines: 1, only: Some(Stream::Stdout), places: VecDeque::new(), is_in_a_line: false };
        starts.feed(100, &parts.map(|(stream, text)| frame(stream, text.as_bytes())).concat());
        assert_eq!(starts.places, [Place { offset: 100, skip: 2 }, Place { offset: 115, skip: 2 }]);
    }
}
