//! Moves bytes between a step's client and the pipes or terminals of its processes.

use std::fs::File;
use std::io;
use std::sync::Arc;

use neap_protocol::output::Stream;
use neap_protocol::step::stream::Event;
use neap_spec::text::OsText;
use rustix::buffer::spare_capacity;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};

/// The size of a pipe.
const READ_LENGTH: usize = 64 << 10;
/// How many pieces of input may wait for one process, before it holds up the others.
const INPUT_BACKLOG: usize = 64;
const CTRL_D: u8 = 4;

/// Sends a process's output. Once `all_gone` closes, it sends only what is in the pipe, which a stranger may hold open.
pub async fn copy_output(
    rank: u32,
    (stream, pipe): (Stream, File),
    events: mpsc::Sender<Event>,
    mut all_gone: watch::Receiver<()>,
) {
    let Ok(pipe) = pipe::Receiver::from_file_unchecked(pipe) else { return };
    loop {
        let is_last_pass = tokio::select! {
            Ok(()) = pipe.readable() => false,
            _ = all_gone.changed() => true,
        };
        let mut bytes = Vec::with_capacity(READ_LENGTH);
        let mut read = || Ok(rustix::io::read(&pipe, spare_capacity(&mut bytes))?);
        match if is_last_pass { read() } else { pipe.try_io(read) } {
            Ok(1..) => drop(events.send(Event::Output { rank, stream, bytes: OsText(bytes) }).await),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_last_pass => {}
            _ => return,
        }
    }
}

/// Gives each piece of input to every process in `inputs`. Each is its pipe, and whether that is a terminal.
pub async fn share_input(
    inputs: Vec<(File, bool)>,
    mut pieces: mpsc::UnboundedReceiver<Vec<u8>>,
    events: mpsc::Sender<Event>,
    mut all_gone: watch::Receiver<()>,
) {
    let start_feeding = |(input, is_terminal)| {
        let (backlog, pieces) = mpsc::channel(INPUT_BACKLOG);
        tokio::spawn(feed(input, is_terminal, pieces));
        backlog
    };
    let mut backlogs: Vec<_> = inputs.into_iter().map(start_feeding).collect();
    let share = async {
        while let Some(piece) = pieces.recv().await.map(Arc::new) {
            for backlog in &backlogs {
                let _ = backlog.send(piece.clone()).await;
            }
            backlogs.retain(|backlog| !backlog.is_closed());
            let _ = events.send(Event::InputTaken).await;
        }
    };
    tokio::select! {
        () = share => {}
        _ = all_gone.changed() => {}
    }
}

async fn feed(input: File, is_terminal: bool, mut pieces: mpsc::Receiver<Arc<Vec<u8>>>) -> io::Result<()> {
    let input = pipe::Sender::from_file_unchecked(input)?;
    let mut ends_a_line = true;
    while let Some(piece) = pieces.recv().await {
        write_all(&input, &piece).await?;
        ends_a_line = piece.ends_with(b"\n");
    }
    // A terminal's input ends with Ctrl-D. After a partial line, the first one only flushes that line.
    write_all(&input, &[CTRL_D; 2][..if is_terminal { 2 - usize::from(ends_a_line) } else { 0 }]).await
}

async fn write_all(input: &pipe::Sender, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        // A terminal whose process has gone is always ready, and never has room.
        if input.ready(Interest::WRITABLE).await?.is_write_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        match input.try_write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
