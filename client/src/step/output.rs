//! Writes the output of a step's processes, on a thread of its own, so that signals are handled while it is blocked.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use neap_protocol::output::Stream;
use tokio::sync::{mpsc, oneshot};

/// A line is written unfinished once it is this long.
const MAX_LINE_LENGTH: usize = 1 << 20;

/// By rank, the files that take a process's output and its errors, in place of the client's own.
pub type Files = BTreeMap<u32, [Option<Arc<File>>; 2]>;

pub enum Piece {
    Output {
        rank: u32,
        stream: Stream,
        bytes: Vec<u8>,
    },
    /// A process has ended: its unfinished lines are written, and then the note.
    End {
        rank: u32,
        note: Option<String>,
    },
}

pub struct Writer {
    sinks: [Box<dyn Write + Send>; 2],
    files: Files,
    label: Option<Box<dyn Fn(u32) -> String + Send>>,
    is_by_lines: bool,
    /// The unfinished line of each process and sink.
    held: BTreeMap<(u32, usize), Vec<u8>>,
}

impl Writer {
    pub fn new(files: Files, label: Option<Box<dyn Fn(u32) -> String + Send>>, keeps_lines_whole: bool) -> Self {
        let sinks: [Box<dyn Write + Send>; 2] = [Box::new(io::stdout()), Box::new(io::stderr())];
        Self { sinks, files, is_by_lines: keeps_lines_whole || label.is_some(), label, held: BTreeMap::new() }
    }

    /// The result comes once every sender is gone, or at the first error.
    pub fn start(mut self) -> (mpsc::Sender<Piece>, oneshot::Receiver<io::Result<()>>) {
        let ((sender, mut pieces), (finished, result)) = (mpsc::channel(16), oneshot::channel());
        std::thread::spawn(move || {
            let written = std::iter::from_fn(|| pieces.blocking_recv()).try_for_each(|piece| self.take(piece));
            let _ = finished.send(written.and_then(|()| self.finish_lines(|_| true)));
        });
        (sender, result)
    }

    fn take(&mut self, piece: Piece) -> io::Result<()> {
        match piece {
            Piece::Output { rank, stream, mut bytes } => {
                let sink = usize::from(stream == Stream::Stderr);
                if self.is_by_lines {
                    // `\r` ends a line too, for progress bars.
                    let end = bytes.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).map_or(0, |last| last + 1);
                    let held = self.held.entry((rank, sink)).or_default();
                    if end == 0 && held.len() < MAX_LINE_LENGTH {
                        held.extend(bytes);
                        return Ok(());
                    }
                    let rest = if end == 0 { Vec::new() } else { bytes.split_off(end) };
                    bytes.splice(..0, std::mem::replace(held, rest));
                }
                self.write(rank, sink, &bytes)
            }
            Piece::End { rank, note } => {
                self.finish_lines(|each| each == rank)?;
                note.map_or(Ok(()), |note| self.sinks[1].write_all(format!("{note}\n").as_bytes()))
            }
        }
    }

    fn finish_lines(&mut self, is_wanted: impl Fn(u32) -> bool) -> io::Result<()> {
        let held = self.held.iter_mut().filter(|((rank, _), line)| is_wanted(*rank) && !line.is_empty());
        let lines: Vec<_> = held.map(|(&key, line)| (key, std::mem::take(line))).collect();
        for ((rank, sink), mut line) in lines {
            // Otherwise the next label would be in the middle of a line.
            line.extend(self.label.is_some().then_some(b'\n'));
            self.write(rank, sink, &line)?;
        }
        Ok(())
    }

    fn write(&mut self, rank: u32, sink: usize, bytes: &[u8]) -> io::Result<()> {
        let sink: &mut dyn Write = match self.files.get_mut(&rank).and_then(|files| files[sink].as_mut()) {
            Some(file) => file,
            None => &mut self.sinks[sink],
        };
        match self.label.as_ref().map(|label| label(rank)) {
            None => sink.write_all(bytes)?,
            Some(label) => {
                let lines = bytes.split_inclusive(|&byte| byte == b'\n');
                sink.write_all(&Vec::from_iter(lines.flat_map(|line| [label.as_bytes(), line])).concat())?;
            }
        }
        sink.flush()
    }
}
