//! Output on disk: frames in segment files, each named by the offset at which it starts.
//!
//! At the cap, the first segment and the newest ones stay: how a run began, and how it ended.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use neap_common::output::{HEADER_LENGTH, LONGEST_PAYLOAD, Stream, frame, frames};
use neap_common::text::OsText;
use neap_common::wire::OutputChunk;

const SEGMENTS: usize = 8;
const SMALLEST_SEGMENT: u64 = 1 << 10;
/// Half of a NATS message.
const LONGEST_CHUNK: u64 = 512 << 10;

pub struct Writer {
    folder: PathBuf,
    segment_size: u64,
    /// Where each kept segment starts.
    starts: VecDeque<u64>,
    /// The open segment, and where it starts.
    current: Option<(File, u64)>,
    offset: u64,
}

impl Writer {
    pub fn new(folder: PathBuf, cap: u64) -> Self {
        let segment_size = (cap / SEGMENTS as u64).max(SMALLEST_SEGMENT);
        Self { folder, segment_size, starts: VecDeque::new(), current: None, offset: 0 }
    }

    /// What cannot be written is skipped, and readers are told of the gap: a full disk must not block the job.
    pub fn write(&mut self, stream: Stream, bytes: &[u8]) {
        for payload in bytes.chunks(LONGEST_PAYLOAD.min(self.segment_size as usize / 4)) {
            let frame = frame(stream, payload);
            if self.append(&frame).is_err() {
                self.current = None;
            }
            self.offset += frame.len() as u64;
        }
    }

    fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        let fits = |&(_, start): &(File, u64)| self.offset - start + frame.len() as u64 <= self.segment_size;
        let (file, start) = match self.current.take().filter(fits) {
            Some(current) => current,
            None => (self.begin_segment()?, self.offset),
        };
        if let Err(error) = file.write_all_at(frame, self.offset - start) {
            // Or a run of failures would push out the segments that do hold something.
            if start == self.offset {
                self.starts.pop_back();
                fs::remove_file(self.folder.join(start.to_string()))?;
            }
            return Err(error);
        }
        self.current = Some((file, start));
        Ok(())
    }

    fn begin_segment(&mut self) -> io::Result<File> {
        if self.starts.len() == SEGMENTS
            && let Some(second) = self.starts.remove(1)
        {
            fs::remove_file(self.folder.join(second.to_string()))?;
        }
        let file = File::create(self.folder.join(self.offset.to_string()))?;
        self.starts.push_back(self.offset);
        Ok(file)
    }
}

/// The next whole frames at or after `offset`, which is 0 or an earlier chunk's `next_offset`.
pub fn read(folder: &Path, offset: u64) -> io::Result<OutputChunk> {
    // Listed before any is read: a segment that has a successor is complete, so no gap is imagined.
    let starts = segment_starts(folder)?;
    let first = starts.partition_point(|&start| start <= offset).saturating_sub(1);
    for &start in &starts[first..] {
        let mut file = match File::open(folder.join(start.to_string())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        let from = offset.max(start);
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start((from - start).min(file.metadata()?.len())))?;
        file.take(LONGEST_CHUNK).read_to_end(&mut bytes)?;
        bytes.truncate(frames(&bytes).map(|(_, payload)| HEADER_LENGTH + payload.len()).sum());
        if !bytes.is_empty() {
            let next_offset = from + bytes.len() as u64;
            return Ok(OutputChunk {
                frames: OsText(bytes),
                dropped: from - offset,
                next_offset,
                ..Default::default()
            });
        }
    }
    Ok(OutputChunk { next_offset: offset, ..OutputChunk::default() })
}

/// The start of the last frame that has at least `tail` bytes after it.
pub fn near_the_end(folder: &Path, tail: u64) -> io::Result<u64> {
    let starts = segment_starts(folder)?;
    let Some(last) = starts.last() else { return Ok(0) };
    let target = (last + fs::metadata(folder.join(last.to_string()))?.len()).saturating_sub(tail);
    let mut offset = starts[starts.partition_point(|&start| start <= target).saturating_sub(1)];
    loop {
        let chunk = read(folder, offset)?;
        if chunk.frames.0.is_empty() || chunk.dropped > 0 {
            return Ok(offset);
        }
        for length in frames(&chunk.frames.0).map(|(_, payload)| (HEADER_LENGTH + payload.len()) as u64) {
            if offset + length > target {
                return Ok(offset);
            }
            offset += length;
        }
    }
}

fn segment_starts(folder: &Path) -> io::Result<Vec<u64>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let mut starts: Vec<u64> = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    starts.sort_unstable();
    Ok(starts)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text, with `~` for each gap.
    fn read_all(folder: &Path) -> String {
        let (mut text, mut offset) = (String::new(), 0);
        loop {
            let chunk = read(folder, offset).unwrap();
            if chunk.next_offset == offset {
                return text;
            }
            text.extend((chunk.dropped > 0).then_some('~'));
            text.extend(frames(&chunk.frames.0).map(|(_, payload)| std::str::from_utf8(payload).unwrap()));
            offset = chunk.next_offset;
        }
    }

    fn written(lines: u32, cap: u64) -> (tempfile::TempDir, String) {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(folder.path().to_owned(), cap);
        let lines: Vec<String> = (0..lines).map(|number| format!("line {number}\n")).collect();
        lines.iter().for_each(|line| writer.write(Stream::Stdout, line.as_bytes()));
        (folder, lines.concat())
    }

    #[test]
    fn output_under_the_cap_is_whole() {
        let (folder, text) = written(1000, 16 << 10);
        assert_eq!(read_all(folder.path()), text);
    }

    #[test]
    fn the_tail_starts_at_a_frame() {
        let (folder, _) = written(10_000, 16 << 10);
        let chunk = read(folder.path(), near_the_end(folder.path(), 20).unwrap()).unwrap();
        let lines: Vec<&[u8]> = frames(&chunk.frames.0).map(|(_, payload)| payload).collect();
        assert_eq!(lines, [b"line 9998\n", b"line 9999\n"]);
        assert_eq!(near_the_end(folder.path(), u64::MAX).unwrap(), 0);
    }

    #[test]
    fn output_over_the_cap_keeps_its_start_and_its_end() {
        let (folder, text) = written(10_000, 16 << 10);
        let kept = read_all(folder.path());
        let (start, end) = kept.split_once('~').unwrap();
        assert!(start.len() > 1000 && text.starts_with(start) && end.len() > 8000 && text.ends_with(end));
        let on_disk: u64 =
            fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(on_disk <= 16 << 10, "{on_disk}");
    }
}
