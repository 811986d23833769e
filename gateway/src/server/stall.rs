//! A client's socket, and giving up on a client that has stopped sending, or reading.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

/// A read that fills hyper's 8 KiB buffer doubles it. A long prompt would then cost that for its whole reply.
const LONGEST_READ: u64 = (8 << 10) - 1;

/// A timer that runs only while something is pending.
pub struct Stall {
    pub patience: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Stall {
    pub fn new(patience: Duration) -> Self {
        Self { patience, timer: None }
    }

    /// Passes `polled` on, or gives `None` once it has been pending for too long.
    pub fn watch<T>(&mut self, context: &mut Context<'_>, polled: Poll<T>) -> Poll<Option<T>> {
        if polled.is_ready() {
            self.timer = None;
            return polled.map(Some);
        }
        self.timer.get_or_insert_with(|| Box::pin(sleep(self.patience))).as_mut().poll(context).map(|()| None)
    }
}

pub struct ClientStream {
    stream: Take<TcpStream>,
    stall: Stall,
}

impl ClientStream {
    pub fn new(stream: TcpStream, patience: Duration) -> Self {
        Self { stream: stream.take(0), stall: Stall::new(patience) }
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream.set_limit(LONGEST_READ);
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let polled = Pin::new(self.stream.get_mut()).poll_write(context, bytes);
        self.stall.watch(context, polled).map(|written| written.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into())))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.get_mut()).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.get_mut()).poll_shutdown(context)
    }
}
