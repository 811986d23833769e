//! Writes a task's output. At the cap, or on a full disk, the middle is dropped, and the start and end are kept.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use neap_protocol::output::{HEADER_LENGTH, MAX_PAYLOAD_LENGTH, SUBMITTER, Stream, frame};
use neap_spec::exit::LostOutput;

use super::segments::MAX_SEGMENT_SIZE;
use super::{readers, reserve};

/// One part in this many of the cap is kept for the start of the output.
const HEAD_SHARE: u64 = 8;
const MIN_SEGMENT_SIZE: u64 = 1 << 10;
/// The output that a stopping task may write beyond the cap: more than its pipes hold, or a checkpoint prints.
const MAX_OVERRUN: u64 = 8 << 20;

struct Segment {
    start: u64,
    length: u64,
    /// The length without the frames' headers.
    payload: u64,
}

#[derive(Default)]
pub struct Writer {
    folder: PathBuf,
    reserve: PathBuf,
    segment_size: u64,
    max_segments: usize,
    /// The extra segments allowed while a reader is behind.
    overrun: usize,
    segments: Vec<Segment>,
    /// The last segment's file, while it has room.
    current: Option<File>,
    offset: u64,
    /// Frames that wait for a reader to catch up.
    waiting: VecDeque<Vec<u8>>,
    spares_taken: usize,
    lost: LostOutput,
}

impl Writer {
    pub fn new(folder: PathBuf, reserve: PathBuf, cap: u64, is_attached: bool) -> Self {
        if is_attached {
            readers::note(&folder, SUBMITTER, 0);
        }
        let segment_size = (cap / HEAD_SHARE).clamp(MIN_SEGMENT_SIZE, MAX_SEGMENT_SIZE);
        let max_segments = (cap / segment_size).max(HEAD_SHARE) as usize;
        Self { folder, reserve, segment_size, max_segments, ..Self::default() }
    }

    pub fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let payloads = bytes.chunks(MAX_PAYLOAD_LENGTH.min(self.segment_size as usize / 4));
        self.waiting.extend(payloads.map(|payload| frame(stream, payload)));
        self.catch_up();
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Lets the output exceed the cap for a while, so that a stopping task does not spend its grace waiting for a
    /// reader.
    pub fn allow_overrun(&mut self) {
        self.overrun = (MAX_OVERRUN / self.segment_size) as usize;
    }

    /// Writes the waiting frames. Returns whether none is left waiting.
    pub fn catch_up(&mut self) -> bool {
        while let Some(frame) = self.waiting.pop_front() {
            // A write that fails may succeed in a new segment, with room from the reserve.
            match self.append(&frame).or_else(|_| self.append(&frame)) {
                Ok(true) => {}
                Ok(false) => {
                    self.waiting.push_front(frame);
                    return false;
                }
                Err(_) => self.lost.disk_full += (frame.len() - HEADER_LENGTH) as u64,
            }
            self.offset += frame.len() as u64;
        }
        true
    }

    pub fn finish(&mut self) -> LostOutput {
        for frame in std::mem::take(&mut self.waiting) {
            self.lost.over_cap += (frame.len() - HEADER_LENGTH) as u64;
            self.offset += frame.len() as u64;
        }
        // Errors are ignored here: the job's result counts the loss even without the gap's marker.
        if let Some((file, last)) = self.current.take().zip(self.segments.last()).filter(|_| self.spares_taken > 0) {
            let _ = file.set_len(last.length);
        }
        if self.segments.last().map_or(0, |last| last.start + last.length) < self.offset {
            let _ = File::create(self.path(self.offset));
        }
        self.lost
    }

    fn path(&self, start: u64) -> PathBuf {
        self.folder.join(start.to_string())
    }

    /// Appends a frame, or returns `false` if it must wait for a reader.
    fn append(&mut self, frame: &[u8]) -> io::Result<bool> {
        let fits = self.segments.last().is_some_and(|last| last.length + frame.len() as u64 <= self.segment_size);
        let file = match self.current.take().filter(|_| fits) {
            Some(file) => file,
            None => match self.begin_segment()? {
                Some(file) => file,
                None => return Ok(false),
            },
        };
        let Some(last) = self.segments.last_mut() else { return Err(io::ErrorKind::NotFound.into()) };
        if let Err(error) = file.write_all_at(frame, last.length) {
            // Remove an empty segment, or repeated failures would push out those that have output.
            if last.length == 0 {
                self.segments.pop();
                fs::remove_file(self.path(self.offset))?;
            }
            return Err(error);
        }
        last.length += frame.len() as u64;
        last.payload += (frame.len() - HEADER_LENGTH) as u64;
        self.current = Some(file);
        Ok(true)
    }

    /// Opens a new segment, or returns `None` if it must wait for a reader.
    fn begin_segment(&mut self) -> io::Result<Option<File>> {
        if self.segments.len() >= self.max_segments {
            match self.drop_middle()? {
                Some(bytes) => self.lost.over_cap += bytes,
                None if self.segments.len() >= self.max_segments + self.overrun => return Ok(None),
                None => {}
            }
        }
        let (path, is_low_on_space) = (self.path(self.offset), reserve::is_low_on_space(&self.folder));
        if is_low_on_space && reserve::take_spare(&self.reserve, self.spares_taken, &path) {
            self.spares_taken += 1;
        } else if is_low_on_space && self.segments.len() > 1 {
            match self.drop_middle()? {
                Some(bytes) => self.lost.disk_full += bytes,
                None if self.overrun == 0 => return Ok(None),
                None => {}
            }
        }
        let file = File::options().create(true).write(true).truncate(false).open(path)?;
        if is_low_on_space {
            // Claim the space before whatever is filling the disk does. If that fails, the writes report it.
            let _ = reserve::preallocate(&file, self.segment_size);
        }
        self.segments.push(Segment { start: self.offset, length: 0, payload: 0 });
        Ok(Some(file))
    }

    /// Removes a middle segment, and returns how much output it had. Returns `None` if a reader has yet to read it.
    fn drop_middle(&mut self) -> io::Result<Option<u64>> {
        let at = (self.max_segments / HEAD_SHARE as usize).min(self.segments.len() / 2);
        let Segment { start, length, payload } = self.segments[at];
        if readers::is_any_before(&self.folder, start + length) {
            return Ok(None);
        }
        self.segments.remove(at);
        match fs::remove_file(self.path(start)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(Some(payload)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use neap_protocol::output::frames;

    use super::super::segments::{read, tail_offset};
    use super::*;

    /// The text, with `~` for each gap, and the offset after it.
    fn read_from(folder: &Path, mut offset: u64) -> (String, u64) {
        let mut text = String::new();
        loop {
            let chunk = read(folder, offset).unwrap();
            if chunk.next_offset == offset {
                return (text, offset);
            }
            text.extend((chunk.dropped > 0).then_some('~'));
            text.extend(frames(&chunk.frames.0).map(|(_, payload)| std::str::from_utf8(payload).unwrap()));
            offset = chunk.next_offset;
        }
    }

    fn written(lines: u32, is_attached: bool) -> (tempfile::TempDir, Writer, String) {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(folder.path().to_owned(), folder.path().join("none"), 16 << 10, is_attached);
        let lines: Vec<String> = (0..lines).map(|number| format!("line {number}\n")).collect();
        lines.iter().for_each(|line| writer.write(Stream::Stdout, line.as_bytes()));
        (folder, writer, lines.concat())
    }

    #[test]
    fn output_under_the_cap_is_whole() {
        let (folder, mut writer, text) = written(1000, false);
        assert_eq!((writer.finish(), read_from(folder.path(), 0).0), (LostOutput::default(), text));
    }

    #[test]
    fn the_tail_starts_at_a_frame() {
        let (folder, ..) = written(10_000, false);
        assert_eq!(read_from(folder.path(), tail_offset(folder.path(), 20).unwrap()).0, "line 9998\nline 9999\n");
        assert_eq!(tail_offset(folder.path(), u64::MAX).unwrap(), 0);
    }

    #[test]
    fn output_over_the_cap_keeps_its_start_and_its_end_and_counts_the_rest() {
        let (folder, mut writer, text) = written(10_000, false);
        let (kept, _) = read_from(folder.path(), 0);
        let (start, end) = kept.split_once('~').unwrap();
        assert!(start.len() > 1000 && text.starts_with(start) && end.len() > 8000 && text.ends_with(end));
        assert_eq!(writer.finish().over_cap as usize, text.len() - start.len() - end.len());
        let on_disk: u64 =
            fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(on_disk <= 16 << 10, "{on_disk}");
    }

    #[test]
    fn nothing_is_dropped_before_an_attached_reader_has_had_it() {
        let (folder, mut writer, text) = written(10_000, true);
        assert!(writer.is_waiting());
        let (mut seen, mut offset) = (String::new(), 0);
        while seen.len() < text.len() {
            let (more, next) = read_from(folder.path(), offset);
            assert!(!more.is_empty(), "the writer has not gone on");
            (seen, offset) = (seen + &more, next);
            readers::note(folder.path(), SUBMITTER, offset);
            writer.catch_up();
        }
        assert!(seen == text);
    }

    #[test]
    fn a_reader_is_told_of_a_loss_at_the_very_end() {
        let (folder, mut writer, _) = written(10_000, true);
        assert!(writer.finish().over_cap > 0);
        assert!(read_from(folder.path(), 0).0.ends_with('~'));
    }
}
