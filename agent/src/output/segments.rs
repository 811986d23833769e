//! Reads output on disk: frames in segment files, each named by the offset at which it starts.
//!
//! Offsets with no segment are output that was dropped. An empty segment marks the end of such a gap.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use neap_protocol::output::{HEADER_LENGTH, frames};
use neap_protocol::wire::OutputChunk;
use neap_spec::text::OsText;

pub const MAX_SEGMENT_SIZE: u64 = 1 << 20;
/// Half of a NATS message.
const MAX_CHUNK_SIZE: u64 = 512 << 10;

/// The next whole frames at or after `offset`, which is 0 or an earlier chunk's `next_offset`.
pub fn read(folder: &Path, offset: u64) -> io::Result<OutputChunk> {
    // List the segments before reading: one that has a successor is complete, so its end is not mistaken for a gap.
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
        file.take(MAX_CHUNK_SIZE).read_to_end(&mut bytes)?;
        bytes.truncate(frames(&bytes).map(|(_, payload)| HEADER_LENGTH + payload.len()).sum());
        if !bytes.is_empty() || from > offset {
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
pub fn tail_offset(folder: &Path, tail: u64) -> io::Result<u64> {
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

pub fn segment_starts(folder: &Path) -> io::Result<Vec<u64>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let mut starts: Vec<u64> = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    starts.sort_unstable();
    Ok(starts)
}
