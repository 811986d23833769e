//! The client's end of a session's stream, which carries a forwarded connection or SSH.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use neap_protocol::session::{MAX_SILENCE, MAX_STREAM_PIECE, Segment};
use neap_service::frames;
use neap_spec::text::OsText;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{sleep, timeout};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);

/// Sends the session's input. The coordinator hangs up unless one of its methods is running.
pub struct RelayInput(WriteHalf<TokioIo<Upgraded>>);

pub struct RelayOutput(ReadHalf<TokioIo<Upgraded>>);

pub(crate) fn split(connection: Upgraded) -> (RelayInput, RelayOutput) {
    let (reader, writer) = tokio::io::split(TokioIo::new(connection));
    (RelayInput(writer), RelayOutput(reader))
}

impl RelayInput {
    /// Sends all of `source`, and then ends the input.
    pub async fn send_all(&mut self, mut source: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; MAX_STREAM_PIECE];
        loop {
            let segment = match timeout(HEARTBEAT_INTERVAL, source.read(&mut buffer)).await.ok().transpose()? {
                None => Segment::Alive,
                Some(0) => return frames::write(&mut self.0, &Segment::End).await,
                Some(length) => Segment::Bytes(OsText(buffer[..length].to_vec())),
            };
            frames::write(&mut self.0, &segment).await?;
        }
    }

    /// Keeps the session open once its input has ended. A failure shows in the output.
    pub async fn keep_alive(&mut self) -> Infallible {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            let _ = frames::write(&mut self.0, &Segment::Alive).await;
        }
    }
}

impl RelayOutput {
    /// Returns `None` only at the true end of the output. A stream that breaks off is an error.
    pub async fn next_piece(&mut self) -> io::Result<Option<Vec<u8>>> {
        let broken = |error| io::Error::other(format!("the connection to the coordinator broke ({error})"));
        loop {
            // The coordinator waits as long for a node, and then says so.
            let segment = timeout(2 * MAX_SILENCE, frames::read(&mut self.0)).await.map_err(io::Error::from);
            match segment.flatten().map_err(broken)? {
                Segment::Bytes(bytes) => return Ok(Some(bytes.0)),
                Segment::Alive => {}
                Segment::End => return Ok(None),
                Segment::Failed(problem) => return Err(io::Error::other(problem)),
            }
        }
    }

    pub async fn copy_to(&mut self, mut sink: impl AsyncWrite + Unpin) -> io::Result<()> {
        while let Some(bytes) = self.next_piece().await? {
            sink.write_all(&bytes).await?;
            sink.flush().await?;
        }
        sink.shutdown().await
    }
}
