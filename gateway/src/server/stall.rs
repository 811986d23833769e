//! Times out a client that has stopped sending or reading.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

/// A read that fills hyper's 8 KiB buffer doubles it. After a long prompt, it would stay large for the whole reply.
const MAX_READ_BYTES: u64 = (8 << 10) - 1;

/// A timer that runs only while something is pending.
pub struct StallTimer {
    pub timeout: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl StallTimer {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, timer: None }
    }

    /// Passes `polled` on, or gives `None` once it has been pending for too long.
    pub fn watch<T>(&mut self, context: &mut Context<'_>, polled: Poll<T>) -> Poll<Option<T>> {
        if polled.is_ready() {
            self.timer = None;
            return polled.map(Some);
        }
        self.timer.get_or_insert_with(|| Box::pin(sleep(self.timeout))).as_mut().poll(context).map(|()| None)
    }
}

pub struct ClientStream {
    stream: Take<TcpStream>,
    stall: StallTimer,
}

impl ClientStream {
    pub fn new(stream: TcpStream, timeout: Duration) -> Self {
        Self { stream: stream.take(0), stall: StallTimer::new(timeout) }
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream.set_limit(MAX_READ_BYTES);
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
